#include "formats/hub/partial.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "formats/hub/ranges.h"
#include "formats/hub/sha256.h"
#include "formats/hub/store.h"
#include "io/base/basics.h"
#include "io/file.h"

/* Each range costs a round trip, but the larger they are, the longer the last one keeps one connection busy
 * alone. Within these limits a file has a range for every connection. */
#define MIN_RANGE_BYTES MIB
#define MAX_RANGE_BYTES (32 * MIB)

uint64_t partial_range_end(const PartialFile *partial, size_t range) {
    return min_u64((range + 1) * partial->range_bytes, partial->size);
}

uint64_t partial_range_position(const PartialFile *partial, size_t range) {
    return range * partial->range_bytes + partial->received[range];
}

uint64_t partial_received_bytes(const PartialFile *partial) {
    uint64_t bytes = 0;
    for (size_t range = 0; range < partial->range_count; range++)
        bytes += partial->received[range];
    return bytes;
}

uint64_t partial_prefix_bytes(const PartialFile *partial) {
    for (size_t range = 0; range < partial->range_count; range++)
        if (partial_range_position(partial, range) < partial_range_end(partial, range))
            return partial_range_position(partial, range);
    return partial->size;
}

/* Returns 0 for a file that is absent, or too long to be a part of this one. */
static uint64_t usable_length(const PartialFile *partial, const char *path) {
    struct stat info;
    if (stat(path, &info) != 0 || (uint64_t)info.st_size > partial->size)
        return 0;
    return (uint64_t)info.st_size;
}

/* Returns how many bytes of a range lie before `offset`. */
static uint64_t range_bytes_before(const PartialFile *partial, size_t range, uint64_t offset) {
    return subtract(min_u64(offset, partial_range_end(partial, range)), range * partial->range_bytes);
}

/* A record that is missing or does not fit counts as nothing received. */
static void read_record(PartialFile *partial) {
    File *record;
    if (file_open(partial->record_path, &record) != STATUS_OK)
        return;
    uint64_t range_bytes = 0;
    size_t table_bytes = partial->range_count * sizeof *partial->received;
    bool fits = file_read(record, 0, &range_bytes, sizeof range_bytes) == STATUS_OK &&
                range_bytes == partial->range_bytes &&
                file_read(record, sizeof range_bytes, partial->received, table_bytes) == STATUS_OK;
    file_close(record);
    uint64_t length = fits ? usable_length(partial, partial->content_path) : 0;
    for (size_t range = 0; range < partial->range_count; range++)
        partial->received[range] =
            min_u64(partial->received[range], range_bytes_before(partial, range, length));
}

Status partial_find(const Repository *repository, const RepositoryFile *file, PartialFile *partial) {
    uint64_t share = divide_up(file->size, MAX_CONNECTIONS);
    uint64_t range_bytes = min_u64(max_u64(share, MIN_RANGE_BYTES), MAX_RANGE_BYTES);
    *partial = (PartialFile){.fd = -1,
                             .size = file->size,
                             .range_bytes = range_bytes,
                             .range_count = divide_up(file->size, range_bytes)};
    TRY(store_path(repository, partial->blob, "blobs/%s", file->id));
    TRY(store_path(repository, partial->content_path, "blobs/%s.offload.incomplete", file->id));
    TRY(store_path(repository, partial->record_path, "blobs/%s.ranges.incomplete", file->id));
    TRY(store_path(repository, partial->prefix_path, "blobs/%s.incomplete", file->id));
    partial->received = calloc(partial->range_count + 1, sizeof *partial->received);
    if (!partial->received)
        return FAIL_NO_MEMORY();
    /* What an earlier run left is kept only if a checksum will vouch for it. */
    if (!is_hex_word(file->id, SHA256_HEX_DIGITS))
        return STATUS_OK;
    read_record(partial);
    uint64_t prefix = usable_length(partial, partial->prefix_path);
    partial->from_prefix = prefix > partial_received_bytes(partial);
    if (partial->from_prefix)
        for (size_t range = 0; range < partial->range_count; range++)
            partial->received[range] = range_bytes_before(partial, range, prefix);
    return STATUS_OK;
}

Status partial_open(PartialFile *partial) {
    if (partial->from_prefix) {
        unlink(partial->record_path);
        if (rename(partial->prefix_path, partial->content_path) != 0)
            return FAIL_SYSTEM(errno, "%s: cannot write", partial->content_path);
    }
    partial->fd = open(partial->content_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (partial->fd < 0)
        return FAIL_SYSTEM(errno, "%s: cannot write", partial->content_path);
    if (partial_received_bytes(partial) == 0)
        return partial_clear(partial);
    return partial_save(partial, partial->received);
}

void partial_release(PartialFile *partial) {
    if (partial->fd >= 0)
        close(partial->fd);
    free(partial->received);
}

Status partial_save(const PartialFile *partial, const uint64_t *received) {
    if (fdatasync(partial->fd) != 0)
        return FAIL_SYSTEM(errno, "%s: cannot write", partial->content_path);
    /* The record is overwritten in place, which needs no free space on a disk that has just filled up. Any
     * mixture of old and new counts is true, since they only grow. */
    int fd = open(partial->record_path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0)
        return FAIL_SYSTEM(errno, "%s: cannot write", partial->record_path);
    Status status = store_write_at(fd, partial->record_path, 0, &partial->range_bytes, sizeof(uint64_t));
    if (status == STATUS_OK)
        status = store_write_at(fd, partial->record_path, sizeof(uint64_t), received,
                                partial->range_count * sizeof *received);
    close(fd);
    return status;
}

Status partial_clear(PartialFile *partial) {
    memset(partial->received, 0, partial->range_count * sizeof *partial->received);
    if (ftruncate(partial->fd, 0) != 0)
        return FAIL_SYSTEM(errno, "%s: cannot write", partial->content_path);
    return partial_save(partial, partial->received);
}

void partial_remove(const PartialFile *partial) {
    unlink(partial->record_path);
    unlink(partial->content_path);
}

Status partial_commit(const PartialFile *partial) {
    if (fsync(partial->fd) != 0 || rename(partial->content_path, partial->blob) != 0)
        return FAIL_SYSTEM(errno, "%s: cannot write", partial->blob);
    unlink(partial->record_path);
    unlink(partial->prefix_path);
    return STATUS_OK;
}
