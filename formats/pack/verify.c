/* Reads a whole pack from the disk, around the page cache, and accounts for every byte. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats/pack/index.h"
#include "formats/pack/pack.h"
#include "io/base/region.h"
#include "kernels/cpu/pool.h"

/* Each thread waits for its own reads, so their number is also the depth of the disk's queue. */
enum { LEAST_THREADS = 8, MOST_THREADS = 32 };
/* Progress is reported, and cancelling noticed, after each round of this many segments. */
enum { ROUND_SEGMENTS = 512 };
/* Damaged segments beyond this many are counted but not named. */
enum { MOST_NOTES = 20 };

typedef struct {
    File *file;
    PackHeader header;
    PackIndex index;
    const Segment **order; /* by offset */
    Pool *pool;
    Region buffers;
    size_t buffer_bytes;
    Unpacker unpackers[MOST_THREADS];

    size_t round_start;
    bool sound[ROUND_SEGMENTS];
    uint64_t damaged;
} Verifier;

static bool is_zero(const uint8_t *data, size_t size) {
    return size == 0 || (data[0] == 0 && memcmp(data, data + 1, size - 1) == 0);
}

static Status fail_padding(const File *file, uint64_t offset) {
    return FAIL(STATUS_DAMAGED, "%s: damaged: the padding from byte %" PRIu64 " on is not zero", file->path,
                offset);
}

static Status check_padding(const File *file, uint64_t offset) {
    uint8_t padding[PACK_BLOCK];
    size_t size = round_up(offset, PACK_BLOCK) - offset;
    TRY(file_read(file, offset, padding, size));
    return is_zero(padding, size) ? STATUS_OK : fail_padding(file, offset);
}

static Status check_segment(const Verifier *verifier, const Segment *segment, uint32_t thread) {
    uint8_t *data = verifier->buffers.data + thread * verifier->buffer_bytes;
    size_t room = segment_stored_room(segment);
    TRY(file_read_aligned(verifier->file, segment->offset, data, room));
    if (!is_zero(data + segment->stored_length, room - segment->stored_length))
        return fail_padding(verifier->file, segment->offset + segment->stored_length);
    return segment_unpack(segment, data, &verifier->unpackers[thread])
               ? STATUS_OK
               : segment_fail_damaged(segment, verifier->file);
}

static void check_in_round(const void *context, size_t piece, uint32_t thread) {
    Verifier *verifier = (Verifier *)context;
    verifier->sound[piece] =
        check_segment(verifier, verifier->order[verifier->round_start + piece], thread) == STATUS_OK;
}

static void note_damage(const Verifier *verifier, const Segment *segment) {
    const IndexEntry *entry = verifier->index.entries;
    while (entry->tensor.data.offset + entry->tensor.data.length <= segment->start)
        entry++;
    if (segment->layer == PACK_NO_EXPERT)
        report_note("%s (%s)", error_message(), entry->tensor.name);
    else
        report_note("%s (%s; expert %u of MoE layer %u)", error_message(), entry->tensor.name,
                    segment->expert, segment->layer);
}

/* Reads a segment that failed once more, on the calling thread, which also gives that thread the error's
 * message. */
static void check_again(Verifier *verifier, const Segment *segment) {
    if (check_segment(verifier, segment, 0) == STATUS_OK) {
        report_note("%s: the bytes at %" PRIu64
                    " were right only on a second read; check the disk and the memory",
                    verifier->file->path, segment->offset);
        return;
    }
    if (verifier->damaged < MOST_NOTES)
        note_damage(verifier, segment);
    verifier->damaged++;
}

static Status check_segments(Verifier *verifier, const Observer *observer) {
    size_t count = verifier->index.map->count;
    for (size_t start = 0; start < count; start += ROUND_SEGMENTS) {
        observer_progress(observer, STAGE_LOAD, verifier->order[start]->offset, verifier->file->size);
        TRY(observer_check(observer));
        ParallelJob job = {
            .run = check_in_round, .context = verifier, .pieces = min_u64(ROUND_SEGMENTS, count - start)};
        verifier->round_start = start;
        pool_run(verifier->pool, &job);
        for (size_t i = 0; i < job.pieces; i++)
            if (!verifier->sound[i])
                check_again(verifier, verifier->order[start + i]);
    }
    observer_progress(observer, STAGE_LOAD, verifier->file->size, verifier->file->size);
    if (verifier->damaged > 0)
        return FAIL(STATUS_DAMAGED, "%s: damage in %" PRIu64 " of %zu segments; copy or make the pack again",
                    verifier->file->path, verifier->damaged, count);
    return STATUS_OK;
}

static int compare_offsets(const void *a, const void *b) {
    uint64_t first = (*(const Segment *const *)a)->offset;
    uint64_t second = (*(const Segment *const *)b)->offset;
    if (first == second)
        return 0;
    return first < second ? -1 : 1;
}

/* Checks that the segments fill the file without gaps or overlaps. A byte that belonged to no segment would
 * be covered by no checksum. */
static Status check_layout(Verifier *verifier) {
    const SegmentMap *map = verifier->index.map;
    verifier->order = calloc(map->count + 1, sizeof *verifier->order);
    if (!verifier->order)
        return FAIL_NO_MEMORY();
    for (size_t i = 0; i < map->count; i++)
        verifier->order[i] = &map->segments[i];
    qsort(verifier->order, map->count, sizeof *verifier->order, compare_offsets);
    uint64_t end = pack_data_start(verifier->header.index_bytes);
    size_t placed = 0;
    while (placed < map->count && verifier->order[placed]->offset == end) {
        end += segment_stored_room(verifier->order[placed]);
        placed++;
    }
    if (placed < map->count || end != verifier->file->size)
        return FAIL(STATUS_DAMAGED, "%s: damaged: its segments overlap or leave a gap at byte %" PRIu64,
                    verifier->file->path, end);
    TRY(check_padding(verifier->file, sizeof(PackHeader)));
    return check_padding(verifier->file, PACK_BLOCK + verifier->header.index_bytes);
}

static Status verify(Verifier *verifier, const char *path, uint32_t threads, const Observer *observer) {
    TRY(file_open(path, &verifier->file));
    TRY(pack_read_header(verifier->file, &verifier->header));
    TRY(pack_read_index(verifier->file, &verifier->header, &verifier->index));
    TRY(check_layout(verifier));
    file_enable_direct(verifier->file);
    verifier->buffer_bytes = round_up(verifier->index.map->longest + 1, PACK_BLOCK);
    TRY(region_map(threads * verifier->buffer_bytes, &verifier->buffers));
    for (uint32_t i = 0; i < threads; i++)
        TRY(unpacker_init(&verifier->unpackers[i], verifier->index.map));
    TRY(pool_create(threads, &verifier->pool));
    return check_segments(verifier, observer);
}

Status pack_verify(const char *path, uint32_t threads, const Observer *observer, PackSummary *summary) {
    Verifier verifier = {0};
    Status status = verify(&verifier, path, min_u64(max_u64(threads, LEAST_THREADS), MOST_THREADS), observer);
    if (status == STATUS_OK) {
        const SegmentMap *map = verifier.index.map;
        *summary = (PackSummary){
            .file_bytes = verifier.file->size, .content_bytes = map->size, .segments = map->count};
        for (size_t i = 0; i < map->count; i++)
            if (map->segments[i].codec != CODEC_NONE)
                summary->compressed_segments++;
    }
    pool_destroy(verifier.pool);
    for (uint32_t i = 0; i < MOST_THREADS; i++)
        unpacker_release(&verifier.unpackers[i]);
    region_unmap(&verifier.buffers);
    free(verifier.order);
    pack_index_release(&verifier.index);
    file_close(verifier.file);
    return status;
}
