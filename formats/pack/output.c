#include "formats/pack/output.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "io/base/report.h"

#define PARTIAL_ENDING ".partial"

/* The unit of st_blocks. */
enum { STAT_BLOCK_BYTES = 512 };

static bool is_same_file(int fd, const struct stat *other) {
    struct stat info;
    return fstat(fd, &info) == 0 && info.st_dev == other->st_dev && info.st_ino == other->st_ino;
}

static bool belongs_to_source(const ModelSource *source, const struct stat *info) {
    for (size_t i = 0; i < source->file_count; i++) {
        const File *file = source->files[i];
        if (is_same_file(file->segments ? file->segments->copies.each[0].file->fd : file->fd, info))
            return true;
    }
    return false;
}

/* Only a pack or an empty file may be overwritten, and never one that is being packed. */
static Status check_replaceable(const char *path, const ModelSource *source) {
    struct stat info;
    if (stat(path, &info) != 0)
        return STATUS_OK;
    if (!S_ISREG(info.st_mode))
        return FAIL(STATUS_INVALID, "%s: not a regular file; name a file for the pack", path);
    if (belongs_to_source(source, &info))
        return FAIL(STATUS_INVALID, "%s: this is the source, which is never changed; choose another name",
                    path);
    File *file;
    char magic[PACK_MAGIC_BYTES] = "";
    TRY(file_open(path, &file));
    Status status = file_read(file, 0, magic, min_u64(file->size, sizeof magic));
    if (status == STATUS_OK && file->size > 0 && memcmp(magic, PACK_MAGIC, sizeof magic) != 0 &&
        memcmp(magic, PACK_UNFINISHED_MAGIC, sizeof magic) != 0)
        status = FAIL(STATUS_INVALID,
                      "%s: this is not a pack, and will not be overwritten; remove it or choose another name",
                      path);
    file_close(file);
    return status;
}

/* Tells whether the path leads to a partial file that this output has open. */
static bool is_taken(const PackOutput *output, const char *path) {
    struct stat info;
    if (stat(path, &info) != 0)
        return false;
    for (uint32_t i = 0; i < output->count; i++)
        if (is_same_file(output->copies[i].file.fd, &info))
            return true;
    return false;
}

static Status lock_partial(int fd, const OutputCopy *copy, struct stat *info) {
    /* Only EWOULDBLOCK counts as a failure, since some network file systems have no locks. */
    bool held_by_other = flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    /* A process that has just released the lock may have renamed the file since it was opened here. */
    if (held_by_other || stat(copy->partial, info) != 0 || !is_same_file(fd, info))
        return FAIL(STATUS_IO, "%s: another process is writing this pack; wait for it to end", copy->path);
    return STATUS_OK;
}

static Status open_copy(PackOutput *output, const char *path, const ModelSource *source) {
    OutputCopy *copy = &output->copies[output->count];
    copy->path = path;
    if (!path || *path == '\0')
        return FAIL(STATUS_INVALID, "the pack's path is empty");
    if (snprintf(copy->partial, sizeof copy->partial, "%s" PARTIAL_ENDING, path) >= (int)sizeof copy->partial)
        return FAIL_SYSTEM(ENAMETOOLONG, "%s", path);
    if (is_taken(output, path) || is_taken(output, copy->partial))
        return FAIL(STATUS_INVALID, "%s: named twice; a mirror needs a path of its own", path);
    TRY(check_replaceable(path, source));
    TRY(check_replaceable(copy->partial, source));
    int fd = open(copy->partial, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (fd < 0)
        return FAIL_SYSTEM(errno, "%s: cannot write", copy->partial);
    struct stat info;
    Status status = lock_partial(fd, copy, &info);
    if (status != STATUS_OK) {
        close(fd);
        return status;
    }
    copy->file = (File){.path = copy->partial, .size = (uint64_t)info.st_size, .fd = fd, .direct_fd = -1};
    output->count++;
    return STATUS_OK;
}

Status pack_output_open(PackOutput *output, const char *const *paths, size_t count,
                        const ModelSource *source) {
    output->count = 0;
    for (size_t i = 0; i < count; i++)
        TRY(open_copy(output, paths[i], source));
    return STATUS_OK;
}

/* Returns the disk space that the copies on this one's file system still need, if each grows to `size`. */
static uint64_t bytes_to_come(const PackOutput *output, const OutputCopy *copy, uint64_t size) {
    struct stat ours;
    if (fstat(copy->file.fd, &ours) != 0)
        return 0;
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < output->count; i++) {
        struct stat other;
        if (fstat(output->copies[i].file.fd, &other) == 0 && other.st_dev == ours.st_dev)
            bytes += subtract(size, (uint64_t)other.st_blocks * STAT_BLOCK_BYTES);
    }
    return bytes;
}

Status pack_output_reserve(PackOutput *output, uint64_t least, uint64_t most) {
    for (const OutputCopy *copy = output->copies; copy < output->copies + output->count; copy++) {
        uint64_t spare;
        if (!disk_free_bytes(copy->file.fd, &spare))
            continue;
        uint64_t wanted = bytes_to_come(output, copy, most);
        if (spare < bytes_to_come(output, copy, least))
            return FAIL(
                STATUS_IO,
                "%s: not enough free space: packing needs %s%s there, and %s is free; free some or choose "
                "another disk",
                copy->path, least < most ? "up to " : "", size_text(wanted).text, size_text(spare).text);
        if (spare < wanted)
            report_note("%s: only %s is free, so the %s to come must compress to fit", copy->path,
                        size_text(spare).text, size_text(wanted).text);
    }
    /* Where the size is known, it is allocated at once, so that records are contiguous on the disk too. A
     * failure is ignored, since it shows again when the bytes are written. */
    for (uint32_t i = 0; least == most && i < output->count; i++)
        fallocate(output->copies[i].file.fd, FALLOC_FL_KEEP_SIZE, 0, (off_t)most);
    return STATUS_OK;
}

static Status fail_writing(const OutputCopy *copy) {
    return FAIL_SYSTEM(errno, "%s: cannot write", copy->partial);
}

Status pack_output_write(PackOutput *output, uint64_t offset, const void *data, size_t size) {
    for (OutputCopy *copy = output->copies; copy < output->copies + output->count; copy++) {
        for (size_t done = 0; done < size;) {
            ssize_t count =
                pwrite(copy->file.fd, (const char *)data + done, size - done, (off_t)(offset + done));
            if (count >= 0)
                done += (size_t)count;
            else if (errno != EINTR)
                return fail_writing(copy);
        }
        copy->file.size = max_u64(copy->file.size, offset + size);
        /* This starts the write to the disk now, so that the next sync has little left to wait for. */
        sync_file_range(copy->file.fd, (off_t)offset, (off_t)size, SYNC_FILE_RANGE_WRITE);
    }
    return STATUS_OK;
}

Status pack_output_sync(PackOutput *output) {
    for (const OutputCopy *copy = output->copies; copy < output->copies + output->count; copy++) {
        if (fsync(copy->file.fd) != 0)
            return fail_writing(copy);
        posix_fadvise(copy->file.fd, 0, 0, POSIX_FADV_DONTNEED);
    }
    return STATUS_OK;
}

Status pack_output_truncate(PackOutput *output, uint64_t size) {
    for (OutputCopy *copy = output->copies; copy < output->copies + output->count; copy++) {
        if (ftruncate(copy->file.fd, (off_t)size) != 0)
            return fail_writing(copy);
        copy->file.size = size;
    }
    return STATUS_OK;
}

void pack_output_discard(PackOutput *output, uint64_t offset, uint64_t size) {
    for (const OutputCopy *copy = output->copies; copy < output->copies + output->count; copy++)
        fallocate(copy->file.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)size);
}

bool output_copy_holds(const OutputCopy *copy, const PackSegment *record, uint8_t *buffer) {
    size_t room = round_up(record->stored_length, PACK_BLOCK);
    bool sound = file_read(&copy->file, record->offset, buffer, room) == STATUS_OK &&
                 segment_checksum(buffer, record->stored_length) == record->checksum;
    for (size_t i = record->stored_length; sound && i < room; i++)
        sound = buffer[i] == 0;
    return sound;
}

bool pack_output_holds(const PackOutput *output, const PackSegment *record, uint8_t *buffer) {
    for (const OutputCopy *copy = output->copies; copy < output->copies + output->count; copy++)
        if (!output_copy_holds(copy, record, buffer))
            return false;
    return true;
}

/* Makes a rename durable. A failure is ignored: not every file system can sync a folder, and after a crash
 * the file is whole under one name or the other. */
static void sync_folder_of(const char *path) {
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    int fd = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd >= 0) {
        fsync(fd);
        close(fd);
    }
}

Status pack_output_commit(PackOutput *output) {
    TRY(pack_output_sync(output));
    /* The first copy goes last: once it exists, so do its mirrors. */
    while (output->count > 0) {
        const OutputCopy *copy = &output->copies[output->count - 1];
        if (rename(copy->partial, copy->path) != 0)
            return FAIL_SYSTEM(errno, "%s: cannot be renamed to %s", copy->partial, copy->path);
        sync_folder_of(copy->path);
        close(copy->file.fd);
        output->count--;
    }
    return STATUS_OK;
}

void pack_output_close(PackOutput *output, bool keep) {
    for (const OutputCopy *copy = output->copies; copy < output->copies + output->count; copy++) {
        if (!keep || lseek(copy->file.fd, 0, SEEK_END) == 0)
            unlink(copy->partial);
        close(copy->file.fd);
    }
    output->count = 0;
}
