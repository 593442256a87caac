#include "runtime/packer/digests.h"

#include <string.h>

#include "io/base/basics.h"

enum { GAP_BYTES = 64 << 10 };

/* Nettle has no call that exports a hash half way, so these two copy the members that its header declares.
 * They are SHA-256's own state: eight words, a count of whole blocks, and the bytes of the block begun. */
void digests_restore(DigestCheck *check, const DigestProgress *progress) {
    Sha256 *hash = &check->hash;
    check->file_rank = progress->file_rank;
    sha256_start(hash);
    if (progress->length == 0)
        return;
    size_t pending = progress->length % SHA256_BLOCK_SIZE;
    memcpy(hash->context.state, progress->words, sizeof progress->words);
    hash->context.count = progress->length / SHA256_BLOCK_SIZE;
    hash->length = progress->length - pending;
    sha256_add(hash, progress->pending, pending);
}

DigestProgress digests_save(const DigestCheck *check) {
    DigestProgress progress = {.file_rank = check->file_rank, .length = check->hash.length};
    memcpy(progress.words, check->hash.context.state, sizeof progress.words);
    memcpy(progress.pending, check->hash.context.block, check->hash.length % SHA256_BLOCK_SIZE);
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
        check->mismatch = strcmp(found.hex, expected) != 0;
        if (check->mismatch)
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
