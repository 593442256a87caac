#include "runtime/packer/batch.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#include "kernels/types/quantize.h"

enum {
    MAX_ENTRIES = 8192, /* bounds the bookkeeping of a batch of very short segments */
    BRIDGED_GAP = 256,  /* the padding between tensors is read along with them */
    /* Weights have no repeats to find, so higher levels only cost time. */
    ZSTD_LEVEL = 1,
};

struct PlaneRead {
    Extent extent;
    const uint8_t **lands_at; /* receives the address of its bytes in the buffer */
};

static size_t input_room(const Task *task) {
    StoredMatrix input = task_input(task);
    return stored_matrix_bytes(&input) + input.plane_count * BRIDGED_GAP;
}

Status batch_init(WriteBatch *batch, const PackLayout *layout, size_t bytes) {
    *batch = (WriteBatch){.entries = calloc(MAX_ENTRIES, sizeof(BatchEntry)),
                          .reads = calloc(MAX_ENTRIES, PLANE_COUNT * sizeof(PlaneRead))};
    if (!batch->entries || !batch->reads)
        return FAIL_NO_MEMORY();
    size_t input_bytes = bytes;
    for (size_t i = 0; i < layout->task_count; i++)
        input_bytes = max_u64(input_bytes, input_room(&layout->tasks[i]));
    TRY(region_map(input_bytes, &batch->input));
    return region_map(max_u64(bytes, round_up(layout->longest_segment, PACK_BLOCK)), &batch->output);
}

void batch_release(WriteBatch *batch) {
    region_unmap(&batch->input);
    region_unmap(&batch->output);
    free(batch->entries);
    free(batch->reads);
    *batch = (WriteBatch){0};
}

void batch_take(WriteBatch *batch, const Task *tasks, size_t count) {
    size_t input = 0;
    size_t output = 0;
    for (batch->count = 0; batch->count < min_u64(count, MAX_ENTRIES); batch->count++) {
        const Task *task = &tasks[batch->count];
        uint8_t *stored = batch->output.data + output;
        input += input_room(task);
        output += round_up(task->record.length, PACK_BLOCK);
        if (input > batch->input.size || output > batch->output.size)
            break;
        batch->entries[batch->count] = (BatchEntry){.task = task, .stored = stored, .record = task->record};
    }
}

static int compare_reads(const void *a, const void *b) {
    return compare_extents(&((const PlaneRead *)a)->extent, &((const PlaneRead *)b)->extent);
}

/* Reads planes that are sorted by place, joining neighbours into one read. */
static Status read_planes(const PlaneRead *read, const PlaneRead *end, uint8_t *buffer) {
    while (read < end) {
        Extent run = read->extent;
        for (; read < end && read->extent.file == run.file &&
               read->extent.offset <= run.offset + run.length + BRIDGED_GAP;
             read++) {
            *read->lands_at = buffer + (read->extent.offset - run.offset);
            run.length = max_u64(run.length, read->extent.offset + read->extent.length - run.offset);
        }
        TRY(file_read(run.file, run.offset, buffer, run.length));
        if (file_has_changed(run.file))
            return file_fail_changed(run.file);
        buffer += run.length;
    }
    return STATUS_OK;
}

Status batch_read(WriteBatch *batch, DigestCheck *digests) {
    size_t count = 0;
    for (BatchEntry *entry = batch->entries; entry < batch->entries + batch->count; entry++) {
        StoredMatrix input = task_input(entry->task);
        for (uint32_t i = 0; i < input.plane_count; i++)
            batch->reads[count++] = (PlaneRead){input.planes[i], &entry->planes[i]};
    }
    qsort(batch->reads, count, sizeof(PlaneRead), compare_reads);
    TRY(read_planes(batch->reads, batch->reads + count, batch->input.data));
    for (const BatchEntry *entry = batch->entries; entry < batch->entries + batch->count; entry++)
        TRY(digests_add(digests, entry->task->item->file_rank, task_input(entry->task).planes[0],
                        entry->planes[0]));
    batch->digests = digests_save(digests);
    return STATUS_OK;
}

Status segment_scratch_init(SegmentScratch *scratch, uint32_t max_columns, uint32_t longest_segment,
                            bool compress) {
    /* No type that we quantise to takes two bytes a value. */
    *scratch =
        (SegmentScratch){.values = calloc(max_columns + 1, sizeof(float)), .row = calloc(max_columns + 1, 2)};
    if (!scratch->values || !scratch->row)
        return FAIL_NO_MEMORY();
    if (!compress)
        return STATUS_OK;
    scratch->compressor = ZSTD_createCCtx();
    scratch->compressed = malloc(ZSTD_compressBound(longest_segment));
    return scratch->compressor && scratch->compressed ? STATUS_OK : FAIL_NO_MEMORY();
}

void segment_scratch_release(SegmentScratch *scratch) {
    ZSTD_freeCCtx(scratch->compressor);
    free(scratch->compressed);
    free(scratch->values);
    free(scratch->row);
    *scratch = (SegmentScratch){0};
}

/* A segment may begin and end within a row, so whole rows are quantised and only its own bytes are kept. */
static void quantize_entry(BatchEntry *entry, const SegmentScratch *scratch) {
    const Item *item = entry->task->item;
    StoredMatrix input = task_input(entry->task);
    Matrix matrix = stored_matrix_at(&input, entry->planes);
    size_t row_bytes = item_row_bytes(item);
    size_t done = 0;
    for (size_t row = 0; row < matrix.rows; row++) {
        size_t skip = row == 0 ? entry->task->begin % row_bytes : 0;
        matrix_decode_row(&matrix, row, scratch->values);
        /* The loop has no branch, so that the compiler can vectorise it. */
        int not_finite = 0;
        for (size_t i = 0; i < matrix.columns; i++)
            not_finite |= !isfinite(scratch->values[i]);
        if (not_finite)
            entry->not_finite = true;
        quantize_row(item->type, scratch->values, matrix.columns, scratch->row);
        size_t step = min_u64(row_bytes - skip, entry->record.length - done);
        memcpy(entry->stored + done, scratch->row + skip, step);
        done += step;
    }
}

/* Keeps the compressed form only if it takes fewer blocks on disk. */
static void compress_entry(BatchEntry *entry, const SegmentScratch *scratch) {
    PackSegment *record = &entry->record;
    size_t size =
        ZSTD_compressCCtx(scratch->compressor, scratch->compressed, ZSTD_compressBound(record->length),
                          entry->stored, record->length, ZSTD_LEVEL);
    if (ZSTD_isError(size) || divide_up(size, PACK_BLOCK) >= divide_up(record->length, PACK_BLOCK))
        return;
    memcpy(entry->stored, scratch->compressed, size);
    record->stored_length = (uint32_t)size;
    record->codec = CODEC_ZSTD;
}

void batch_entry_make(BatchEntry *entry, const SegmentScratch *scratch) {
    PackSegment *record = &entry->record;
    if (entry->task->item->converted)
        quantize_entry(entry, scratch);
    else
        memcpy(entry->stored, entry->planes[0], record->length);
    if (scratch->compressor)
        compress_entry(entry, scratch);
    memset(entry->stored + record->stored_length, 0,
           round_up(record->stored_length, PACK_BLOCK) - record->stored_length);
    record->checksum = segment_checksum(entry->stored, record->stored_length);
}
