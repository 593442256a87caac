/* Checks a downloading source against the hub's SHA-256 as its bytes go by, one file after another. */
#ifndef RUNTIME_PACKER_DIGESTS_H
#define RUNTIME_PACKER_DIGESTS_H

#include "formats/hub/digests.h"
#include "formats/source.h"

/* How far the check has come. It is saved with a checkpoint, so it holds no pointer. */
typedef struct {
    uint64_t file_rank, length;
    uint32_t words[8];
    uint8_t pending[SHA256_BLOCK_SIZE];
} DigestProgress;

typedef struct {
    const ModelSource *source;
    Digest *expected; /* by file rank; NULL if nothing is checked */
    uint64_t file_rank;
    Sha256 hash;
    bool mismatch; /* a file has failed, so nothing made from this source can be kept */
} DigestCheck;

void digests_restore(DigestCheck *check, const DigestProgress *progress);
DigestProgress digests_save(const DigestCheck *check);
/* Takes bytes of the source in rising order, and reads what lies between them itself. */
Status digests_add(DigestCheck *check, uint32_t file_rank, Extent extent, const uint8_t *data);
Status digests_finish(DigestCheck *check);

#endif
