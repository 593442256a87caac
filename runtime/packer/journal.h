/* Writes segments and keeps the index, so that a run can go on from where an earlier one stopped.
 * Until the pack is whole, its header's place holds a checkpoint, which is no part of the format. */
#ifndef RUNTIME_PACKER_JOURNAL_H
#define RUNTIME_PACKER_JOURNAL_H

#include "formats/pack/output.h"
#include "io/base/report.h"
#include "runtime/packer/batch.h"

typedef struct {
    char magic[PACK_MAGIC_BYTES];
    uint64_t job; /* tells this source and these options from others */
    uint64_t tasks_done;
    DigestProgress digests;
    uint64_t checksum; /* of the members above */
} Checkpoint;

typedef enum {
    PLACING_FINAL,    /* segments go to their planned offsets, and fill them */
    PLACING_APPENDED, /* they are compressed, and each follows the last */
    PLACING_GAPPED,   /* they are compressed and go to their planned offsets, which leaves gaps to close */
} Placing;

typedef struct {
    PackOutput output;
    PackLayout *layout;
    Placing placing;
    Checkpoint state;                  /* of what has been written, synced or not */
    uint64_t stored_bytes, done_bytes; /* of the finished segments, padded: as they are, and uncompressed */
    uint64_t compressed_segments;
    uint64_t saved_bytes; /* done_bytes at the last checkpoint */
    double saved_seconds;
} Journal;

/* Resumes an earlier run if it was the same job and its bytes are intact, and otherwise starts again. */
Status journal_start(Journal *journal, uint64_t job, const Observer *observer);
/* Writes the next batch, and now and then a checkpoint. */
Status journal_write(Journal *journal, WriteBatch *batch);
Status journal_checkpoint(Journal *journal);
/* Completes the header, writes it, and gives the copies their names. */
Status journal_finish(Journal *journal, PackHeader *header);

#endif
