#include "runtime/packer/digests.h"

#include <string.h>

#include "io/base/basics.h"

enum { GAP_BYTES = 64 << 10 };

void digests_restore(DigestCheck *check, const DigestProgress *progress) {
    sha256_start(&check->hash);
    check->file_rank = progress->file_rank;
    check->hash.length = progress->length;
    if (progress->length > 0)
        memcpy(check->hash.state, progress->words, sizeof progress->words);
    memcpy(check->hash.pending, progress->pending, sizeof progress->pending);
}

DigestProgress digests_save(const DigestCheck *check) {
    DigestProgress progress = {.file_rank = check->file_rank, .length = check->hash.length};
    memcpy(progress.words, check->hash.state, sizeof progress.words);
    memcpy(progress.pending, check->hash.pending, check->hash.length % SHA256_BLOCK_BYTES);
    return progress;
}

static Status read_up_to(DigestCheck *check, const File *file, uint64_t end) {
    uint8_t gap[GAP_BYTES];
    while (check->hash.length < end) {
        size_t size = min_u64(sizeof gap, end - check->hash.length);
        TRY(file_read(file, check->hash.length, gap, size));
        sha256_add(&check->hash, gap, size);
    }
    return STATUS_OK;
}

static Status finish_files_before(DigestCheck *check, uint64_t file_rank) {
    for (; check->file_rank < file_rank; check->file_rank++) {
        const File *file = check->source->files[check->file_rank];
        const char *expected = check->expected[check->file_rank].hex;
        if (*expected == '\0')
            continue;
        Digest found;
        TRY(read_up_to(check, file, file->size));
        sha256_finish(&check->hash, found.hex);
        sha256_start(&check->hash);
        if ((check->mismatch = strcmp(found.hex, expected) != 0))
            return FAIL(
                STATUS_DAMAGED,
                "%s: the download does not match the hub's SHA-256; run the command again, and check any "
                "proxy if that fails too",
                file->path);
    }
    return STATUS_OK;
}

Status digests_add(DigestCheck *check, uint32_t file_rank, Extent extent, const uint8_t *data) {
    if (!check->expected)
        return STATUS_OK;
    TRY(finish_files_before(check, file_rank));
    if (file_rank == check->source->file_count || *check->expected[file_rank].hex == '\0')
        return STATUS_OK;
    TRY(read_up_to(check, extent.file, extent.offset));
    /* Neighbouring segments read the row between them twice. */
    uint64_t known = min_u64(check->hash.length - extent.offset, extent.length);
    sha256_add(&check->hash, data + known, extent.length - known);
    return STATUS_OK;
}

Status digests_finish(DigestCheck *check) {
    return check->expected ? finish_files_before(check, check->source->file_count) : STATUS_OK;
}
