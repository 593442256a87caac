/* Opens and reads local, remote and segmented files, and replaces a file atomically. */
#include "io/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "io/base/basics.h"
#include "io/base/bytes.h"
#include "io/segments.h"

static Status file_create(const char *path, File **out) {
    File *file = malloc(sizeof *file);
    char *copy = strdup(path);
    if (!file || !copy) {
        free(file);
        free(copy);
        return FAIL_NO_MEMORY();
    }
    *file = (File){.path = copy, .fd = -1, .direct_fd = -1};
    *out = file;
    return STATUS_OK;
}

static int64_t modified_ns(const struct stat *info) {
    return (int64_t)((uint64_t)info->st_mtim.tv_sec * 1000000000 + (uint64_t)info->st_mtim.tv_nsec);
}

static Status open_regular(File *file) {
    struct stat info;
    /* Without O_NONBLOCK, opening a FIFO would hang before it could be refused. */
    file->fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file->fd < 0 && (errno == ENOENT || errno == ENOTDIR))
        return FAIL(STATUS_NOT_FOUND, "%s: no such file", file->path);
    if (file->fd < 0 || fstat(file->fd, &info) != 0 || fcntl(file->fd, F_SETFL, 0) != 0)
        return FAIL_SYSTEM(errno, "%s: cannot open", file->path);
    if (!S_ISREG(info.st_mode))
        return FAIL(STATUS_INVALID, "%s: not a regular file", file->path);
    file->size = (uint64_t)info.st_size;
    file->modified_ns = modified_ns(&info);
    file->disk = disk_queue_of("", info.st_dev);
    return STATUS_OK;
}

Status file_open(const char *path, File **file) {
    *file = NULL;
    TRY(file_create(path, file));
    Status status = open_regular(*file);
    if (status != STATUS_OK) {
        file_close(*file);
        *file = NULL;
    }
    return status;
}

Status file_open_remote(const char *name, uint64_t size, const RemoteFileOps *ops, void *state, File **file) {
    TRY(file_create(name, file));
    (*file)->size = size;
    (*file)->remote = ops;
    (*file)->remote_state = state;
    return STATUS_OK;
}

Status file_open_segmented(const char *name, SegmentMap *map, File **file) {
    TRY(file_create(name, file));
    (*file)->size = map->size;
    (*file)->modified_ns = map->copies.each[0].file->modified_ns;
    (*file)->segments = map;
    map->users++;
    return STATUS_OK;
}

void file_close(File *file) {
    if (!file)
        return;
    segments_release(file->segments);
    if (file->remote)
        file->remote->close(file);
    if (file->fd >= 0)
        close(file->fd);
    if (file->direct_fd >= 0)
        close(file->direct_fd);
    free(file->path);
    free(file);
}

Status file_fail_truncated(const File *file, uint64_t needed) {
    return FAIL(STATUS_DAMAGED, "%s: the file is truncated: it ends before byte %" PRIu64 "; fetch it again",
                file->path, needed);
}

const char *failed_download(const char *head, uint64_t size) {
    const char *text = head + strspn(head, " \t\r\n");
    if (size == 0)
        return "it is empty; fetch it again";
    if (span_starts(span_of(text), span_of("version https://git-lfs")))
        return "it is a Git LFS pointer; fetch the real file with 'git lfs pull'";
    if (strncasecmp(text, "<!doctype", strlen("<!doctype")) == 0 ||
        strncasecmp(text, "<html", strlen("<html")) == 0)
        return "it is an HTML page, as a failed download leaves; fetch it again";
    return NULL;
}

bool file_has_changed(const File *file) {
    struct stat info;
    return file->fd >= 0 && fstat(file->fd, &info) == 0 &&
           ((uint64_t)info.st_size != file->size || modified_ns(&info) != file->modified_ns);
}

Status file_fail_changed(const File *file) {
    return FAIL(STATUS_DAMAGED,
                "%s: the file was changed or truncated while in use; start again once it is whole",
                file->path);
}

/* Calls pread, and tries again after the temporary failures that network file systems have. */
static ssize_t read_patiently(int fd, void *data, size_t size, uint64_t offset) {
    for (int tries = 1;; tries++) {
        ssize_t count = pread(fd, data, size, (off_t)offset);
        if (count >= 0 || (errno != EINTR && errno != EAGAIN) || tries == MAX_READ_TRIES)
            return count;
    }
}

Status file_read(const File *file, uint64_t offset, void *data, size_t size) {
    if (offset > file->size || size > file->size - offset)
        return file_fail_truncated(file, offset + size);
    if (file->remote)
        return file->remote->read(file, offset, data, size);
    if (file->segments)
        return segments_read(file->segments, offset, data, size);
    for (size_t done = 0; done < size;) {
        ssize_t count = read_patiently(file->fd, (char *)data + done, size - done, offset + done);
        if (count > 0)
            done += (size_t)count;
        else if (count == 0)
            return file_fail_truncated(file, offset + size);
        else
            return FAIL_SYSTEM(errno, "%s: cannot read at byte %" PRIu64, file->path, offset + done);
    }
    return STATUS_OK;
}

Status file_read_aligned(const File *file, uint64_t offset, void *data, size_t size) {
    if (file->direct && read_patiently(file->direct_fd, data, size, offset) == (ssize_t)size)
        return STATUS_OK;
    return file_read(file, offset, data, size);
}

/* Refuses what a failed download leaves, and UTF-16. An empty file passes, since some callers accept one. */
static Status check_text(const File *file, const char *text) {
    const char *finding = file->size > 0 ? failed_download(text, file->size) : NULL;
    /* Only the first two characters are judged, since some small files go on with binary data. */
    if (file->size >= 4 && utf16_encoding((Span){text, 4}))
        finding = "it is UTF-16; save it as UTF-8";
    return finding ? FAIL(STATUS_DAMAGED, "%s: %s", file->path, finding) : STATUS_OK;
}

Status file_read_all(const File *file, uint64_t limit, char **text) {
    *text = NULL;
    if (file->size > limit)
        return FAIL(STATUS_DAMAGED, "%s: larger than the %" PRIu64 " bytes allowed for such a file",
                    file->path, limit);
    char *data = malloc(file->size + 1);
    if (!data)
        return FAIL_NO_MEMORY();
    data[file->size] = '\0';
    Status status = file_read(file, 0, data, file->size);
    if (status == STATUS_OK)
        status = check_text(file, data);
    if (status != STATUS_OK) {
        free(data);
        return status;
    }
    *text = data;
    return STATUS_OK;
}

/* Tells whether a direct read of one block gives the same bytes as an ordinary read. A file system that lets
 * a file be opened with O_DIRECT may still fail to read it that way. */
static bool direct_read_agrees(const File *file, int direct_fd, uint64_t offset) {
    _Alignas(DIRECT_ALIGNMENT) char direct[DIRECT_ALIGNMENT];
    char buffered[DIRECT_ALIGNMENT];
    size_t size = min_u64(DIRECT_ALIGNMENT, file->size - offset);
    return read_patiently(direct_fd, direct, sizeof direct, offset) == (ssize_t)size &&
           file_read(file, offset, buffered, size) == STATUS_OK && memcmp(direct, buffered, size) == 0;
}

static bool enable_direct_in_copies(Copies *copies) {
    bool all = true;
    for (uint32_t i = 0; i < copies->count; i++)
        if (!file_enable_direct(copies->each[i].file))
            all = false;
    return all;
}

bool file_enable_direct(File *file) {
    if (file->segments) {
        file->direct = enable_direct_in_copies(&file->segments->copies);
        return file->direct;
    }
    if (file->direct_fd >= 0 || file->remote || file->size == 0)
        return file->direct;
    /* Read-ahead would fill the page cache with experts that nobody asked for. */
    posix_fadvise(file->fd, 0, 0, POSIX_FADV_RANDOM);
    int fd = open(file->path, O_RDONLY | O_CLOEXEC | O_DIRECT);
    if (fd < 0)
        return false;
    /* The path was opened a second time, and may have been given to another file in between. */
    struct stat first;
    struct stat second;
    uint64_t last_block = (file->size - 1) / DIRECT_ALIGNMENT;
    bool same_file = fstat(file->fd, &first) == 0 && fstat(fd, &second) == 0 &&
                     first.st_dev == second.st_dev && first.st_ino == second.st_ino;
    if (same_file && direct_read_agrees(file, fd, 0) &&
        direct_read_agrees(file, fd, last_block / 2 * DIRECT_ALIGNMENT) &&
        direct_read_agrees(file, fd, last_block * DIRECT_ALIGNMENT)) {
        file->direct_fd = fd;
        file->direct = true;
        return true;
    }
    close(fd);
    return false;
}

Status file_replace(const char *path, const void *data, size_t size) {
    char temporary[PATH_MAX];
    if (snprintf(temporary, sizeof temporary, "%s.%d.tmp", path, (int)gettid()) >= (int)sizeof temporary)
        return FAIL_SYSTEM(ENAMETOOLONG, "%s", path);
    FILE *stream = fopen(temporary, "wbe");
    if (!stream)
        return FAIL_SYSTEM(errno, "%s: cannot write", path);
    bool written = fwrite(data, 1, size, stream) == size && fflush(stream) == 0 && fsync(fileno(stream)) == 0;
    int cause = errno;
    if (fclose(stream) == 0 && written && rename(temporary, path) == 0)
        return STATUS_OK;
    if (written)
        cause = errno;
    unlink(temporary);
    return FAIL_SYSTEM(cause, "%s: cannot write", path);
}
