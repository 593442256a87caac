/* A batch is a run of consecutive tasks. Their bytes are read from the source together, turned into segments,
 * and written together. */
#ifndef RUNTIME_PACKER_BATCH_H
#define RUNTIME_PACKER_BATCH_H

#include "io/base/region.h"
#include "runtime/packer/digests.h"
#include "runtime/packer/layout.h"

typedef struct {
    const Task *task;
    const uint8_t *planes[PLANE_COUNT]; /* of its input */
    uint8_t *stored;                    /* with its padding */
    PackSegment record;
    bool not_finite;
} BatchEntry;

typedef struct PlaneRead PlaneRead;

typedef struct {
    BatchEntry *entries;
    size_t count;
    PlaneRead *reads;
    Region input, output;
    DigestProgress digests; /* once this batch has been read */
} WriteBatch;

/* What one thread needs to make segments. */
typedef struct {
    float *values;
    uint8_t *row;
    struct ZSTD_CCtx_s *compressor; /* NULL for none */
    uint8_t *compressed;
} SegmentScratch;

/* Makes room for about `bytes` of input and of output, and for any one task. Release it on failure too. */
Status batch_init(WriteBatch *batch, const PackLayout *layout, size_t bytes);
void batch_release(WriteBatch *batch);
/* Takes as many of the tasks as fit. */
void batch_take(WriteBatch *batch, const Task *tasks, size_t count);
/* Reads the input in as few reads as possible, since each may be a request to a server. */
Status batch_read(WriteBatch *batch, DigestCheck *digests);

Status segment_scratch_init(SegmentScratch *scratch, uint32_t max_columns, uint32_t longest_segment,
                            bool compress);
void segment_scratch_release(SegmentScratch *scratch);
/* Copies or quantises, compresses and checksums one segment. */
void batch_entry_make(BatchEntry *entry, const SegmentScratch *scratch);

#endif
