/* Finds, reads, checks and decompresses the segments of a segmented file. */
#include "io/segments.h"

#include <assert.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>
#include <zstd.h>

#ifdef HAVE_XXH3_DISPATCH
#include <xxh_x86dispatch.h>
#endif

/* What the memory plan allows for one of zstd's decompression contexts. */
#define ZSTD_CONTEXT_BYTES (256 * KIB)

/* xxHash picks its vector width during the first long hash and takes no lock for that, so one thread makes
 * such a hash before any other does. */
static void choose_hash(void) {
    static const uint8_t zeros[1024];
    volatile uint64_t unused = XXH3_64bits(zeros, sizeof zeros);
    (void)unused;
}

#if defined(HAVE_XXH3_DISPATCH) && defined(__x86_64__)
__attribute__((target("avx"))) static void zero_upper_halves(void) {
    __builtin_ia32_vzeroupper();
}

/* xxHash returns with the upper halves of the vector registers in use, which makes the thread's SSE code
 * up to three times slower on Intel processors. */
static void release_wide_registers(void) {
    if (__builtin_cpu_supports("avx"))
        zero_upper_halves();
}
#else
static void release_wide_registers(void) {
}
#endif

uint64_t segment_checksum(const void *data, size_t size) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose_hash);
    uint64_t checksum = XXH3_64bits(data, size);
    release_wide_registers();
    return checksum;
}

Status segments_create(size_t count, SegmentMap **out) {
    SegmentMap *map = malloc(sizeof *map);
    Segment *segments = calloc(count + 1, sizeof *segments);
    if (!map || !segments) {
        free(map);
        free(segments);
        return FAIL_NO_MEMORY();
    }
    *map = (SegmentMap){.segments = segments, .count = count, .users = 1};
    *out = map;
    return STATUS_OK;
}

Status segments_seal(SegmentMap *map) {
    for (Segment *segment = map->segments; segment < map->segments + map->count; segment++) {
        segment->start = map->size;
        map->size += segment->length;
        map->longest = max_u64(map->longest, segment->length);
        if (segment->codec != CODEC_NONE)
            map->longest_compressed = max_u64(map->longest_compressed, segment->stored_length);
    }
    /* Every use of an expert looks up its segments, and a binary search of all of them would miss the CPU's
     * cache at each step. So landmark i records which segment holds byte i * landmark_step, and a search
     * covers only the segments between two landmarks. */
    map->landmark_step = map->size / (map->count + 1) + 1;
    size_t landmarks = map->size / map->landmark_step + 2;
    map->landmarks = malloc(landmarks * sizeof *map->landmarks);
    if (!map->landmarks)
        return FAIL_NO_MEMORY();
    size_t at = 0;
    for (size_t i = 0; i < landmarks; i++) {
        while (at + 1 < map->count && map->segments[at + 1].start <= i * map->landmark_step)
            at++;
        map->landmarks[i] = (uint32_t)at;
    }
    return STATUS_OK;
}

void segments_release(SegmentMap *map) {
    if (!map)
        return;
    map->users--;
    if (map->users > 0)
        return;
    for (uint32_t i = 0; i < map->copies.count; i++)
        file_close(map->copies.each[i].file);
    free(map->landmarks);
    free(map->segments);
    free(map);
}

const Segment *segments_find(const SegmentMap *map, uint64_t at) {
    const uint32_t *landmark = &map->landmarks[at / map->landmark_step];
    uint32_t low = landmark[0];
    uint32_t high = landmark[1];
    while (low < high) {
        uint32_t middle = high - (high - low) / 2;
        if (map->segments[middle].start <= at)
            low = middle;
        else
            high = middle - 1;
    }
    return &map->segments[low];
}

size_t segments_span(const SegmentMap *map, uint64_t start, uint64_t length) {
    size_t span = 0;
    for (const Segment *segment = segments_find(map, start); length > 0; segment++) {
        span += segment_room(segment);
        if (segment->start + segment->length >= start + length)
            break;
    }
    return span;
}

Status segment_fail_damaged(const Segment *segment, const File *copy) {
    return FAIL(STATUS_DAMAGED, "%s: damaged: the %u bytes at %" PRIu64 " do not match their checksum",
                copy->path, segment->stored_length, segment->offset);
}

Status unpacker_init(Unpacker *unpacker, const SegmentMap *map) {
    *unpacker = (Unpacker){0};
    if (map->longest_compressed == 0)
        return STATUS_OK;
    *unpacker = (Unpacker){ZSTD_createDCtx(), malloc(map->longest_compressed)};
    return unpacker->context && unpacker->staging ? STATUS_OK : FAIL_NO_MEMORY();
}

size_t unpacker_bytes(const SegmentMap *map) {
    return map->longest_compressed ? map->longest_compressed + ZSTD_CONTEXT_BYTES : 0;
}

void unpacker_release(Unpacker *unpacker) {
    ZSTD_freeDCtx(unpacker->context);
    free(unpacker->staging);
    *unpacker = (Unpacker){0};
}

bool segment_unpack(const Segment *segment, uint8_t *data, const Unpacker *unpacker) {
    if (segment_checksum(data, segment->stored_length) != segment->checksum)
        return false;
    if (segment->codec == CODEC_NONE)
        return true;
    assert(unpacker->staging);
    memcpy(unpacker->staging, data, segment->stored_length);
    return ZSTD_decompressDCtx(unpacker->context, data, segment->length, unpacker->staging,
                               segment->stored_length) == segment->length;
}

/* Reads and unpacks one segment, trying the other copies after a failure. */
static Status read_segment(Copies *copies, const Segment *segment, uint8_t *buffer,
                           const Unpacker *unpacker) {
    Attempt attempt = copies_choose(copies, segment->stored_length);
    for (;;) {
        const File *copy = copies->each[attempt.copy].file;
        Status status = file_read_aligned(copy, segment->offset, buffer, segment_stored_room(segment));
        if (status == STATUS_OK && !segment_unpack(segment, buffer, unpacker))
            status = segment_fail_damaged(segment, copy);
        if (status == STATUS_OK)
            return STATUS_OK;
        if (!copies_try_again(copies, &attempt))
            return copies_give_up(copies, status);
    }
}

Status segments_read(SegmentMap *map, uint64_t start, void *data, size_t size) {
    if (size == 0)
        return STATUS_OK;
    Unpacker unpacker = {0};
    uint8_t *buffer = aligned_alloc(DIRECT_ALIGNMENT, round_up(map->longest, DIRECT_ALIGNMENT));
    Status status = buffer ? unpacker_init(&unpacker, map) : FAIL_NO_MEMORY();
    const Segment *segment = segments_find(map, start);
    for (size_t done = 0; status == STATUS_OK && done < size; segment++) {
        size_t skip = start + done - segment->start;
        size_t step = min_u64(size - done, segment->length - skip);
        status = read_segment(&map->copies, segment, buffer, &unpacker);
        if (status == STATUS_OK)
            memcpy((uint8_t *)data + done, buffer + skip, step);
        done += step;
    }
    unpacker_release(&unpacker);
    free(buffer);
    return status;
}
