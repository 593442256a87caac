#include "runtime/load/identity.h"

#include <string.h>
#include <xxhash.h>

#include "io/base/region.h"

/* The first two are part of the identity's definition: changing them would make saved sessions unreadable. */
enum { SAMPLE_BYTES = 256, SAMPLES_OF_A_STACK = 8, READS_AT_ONCE = 32, READ_ROOM = 2 * DIRECT_ALIGNMENT };

static uint64_t hash_text(uint64_t hash, const char *text) {
    return XXH3_64bits_withSeed(text, strlen(text), hash);
}

/* Jansson's own dump would refuse a GGUF's strings that are not UTF-8. A sum ignores the order of members. */
static uint64_t hash_value(uint64_t hash,
                           const json_t *value) { // NOLINT(misc-no-recursion): the parser limits the depth
    if (json_is_string(value))
        return XXH3_64bits_withSeed(json_string_value(value), json_string_length(value), hash);
    for (size_t i = 0; i < json_array_size(value); i++)
        hash = hash_value(hash, json_array_get(value, i));
    uint64_t members = 0;
    const char *key;
    json_t *member;
    json_object_foreach((json_t *)value, key, member) {
        members += hash_value(hash_text(0, key), member);
    }
    double number = json_number_value(value); /* 0 for false, arrays and objects */
    if (json_is_true(value))
        number = 1;
    else if (json_is_null(value))
        number = -1;
    return XXH3_64bits_withSeed(&number, sizeof number, hash + members);
}

/* Hashes only the architecture's own keys. The rest of a GGUF's metadata is its tokenizer, its template and
 * its credits. */
static uint64_t hash_gguf_settings(json_t *metadata) {
    const char *architecture = json_string_value(json_object_get(metadata, "general.architecture"));
    uint64_t sum = hash_text(0, architecture);
    const char *key;
    json_t *value;
    json_object_foreach(metadata, key, value) {
        if (strncmp(key, architecture, strlen(architecture)) == 0)
            sum += hash_value(hash_text(0, key), value);
    }
    return sum;
}

uint64_t identity_of_description(const ModelSource *source) {
    uint64_t hash =
        source->naming == NAMING_GGUF ? hash_gguf_settings(source->config) : hash_value(0, source->config);
    for (const Tensor *tensor = source->tensors; tensor < source->tensors + source->tensor_count; tensor++) {
        hash = hash_text(hash_text(hash, tensor->name), tensor->type);
        hash = XXH3_64bits_withSeed(tensor->shape, tensor->rank * sizeof *tensor->shape, hash);
    }
    return hash;
}

typedef struct {
    ReadQueue *queue;
    Region buffers;
    ReadRequest requests[READS_AT_ONCE];
    /* The same places as the source names them. The requests may go around a pack's segments. */
    Extent samples[READS_AT_ONCE];
    uint64_t seeds[READS_AT_ONCE];
    size_t waiting;
    uint64_t sum;
} SampleReader;

static Status read_slowly(SampleReader *reader, Extent sample, uint64_t seed) {
    uint8_t bytes[SAMPLE_BYTES];
    TRY(file_read(sample.file, sample.offset, bytes, sample.length));
    reader->sum += XXH3_64bits_withSeed(bytes, sample.length, seed);
    return STATUS_OK;
}

static Status read_waiting(SampleReader *reader) {
    size_t count = reader->waiting;
    reader->waiting = 0;
    bool all_read = read_queue_read_all(reader->queue, reader->requests, count) == STATUS_OK;
    for (size_t i = 0; i < count; i++) {
        const ReadRequest *request = &reader->requests[i];
        /* If a pack's file has just refused a direct read, the pack has too. */
        if (!request->extent.file->direct)
            reader->samples[i].file->direct = false;
        if (all_read)
            reader->sum += XXH3_64bits_withSeed(request->buffer + read_skip(request->extent),
                                                request->extent.length, reader->seeds[i]);
        else /* Another copy of a pack may have it. */
            TRY(read_slowly(reader, reader->samples[i], reader->seeds[i]));
    }
    return STATUS_OK;
}

/* Queues the read of one sample. In a pack it bypasses the segments' checks: those read whole segments, which
 * for a model whose experts are separate tensors would be the whole model. */
static Status add_sample(SampleReader *reader, Extent sample, uint64_t seed) {
    Extent stored = sample;
    const SegmentMap *map = sample.file->segments;
    if (map) {
        const Segment *segment = segments_find(map, sample.offset);
        uint64_t skip = sample.offset - segment->start;
        if (segment->codec != CODEC_NONE) {
            reader->sum += XXH3_64bits_withSeed(&segment->checksum, sizeof segment->checksum, seed);
            return STATUS_OK;
        }
        if (skip + sample.length > segment->length)
            return read_slowly(reader, sample, seed);
        stored = (Extent){
            .file = map->copies.each[0].file, .offset = segment->offset + skip, .length = sample.length};
    }
    size_t i = reader->waiting++;
    reader->requests[i] = (ReadRequest){.extent = stored, .buffer = reader->buffers.data + i * READ_ROOM};
    reader->samples[i] = sample;
    reader->seeds[i] = seed;
    return reader->waiting == READS_AT_ONCE ? read_waiting(reader) : STATUS_OK;
}

static Status add_tensors(SampleReader *reader, const ModelSource *source, const Observer *observer) {
    for (const Tensor *tensor = source->tensors; tensor < source->tensors + source->tensor_count; tensor++) {
        TRY(observer_check(observer));
        Extent data = tensor->data;
        uint64_t count = tensor->rank > 2 ? SAMPLES_OF_A_STACK : 1;
        for (uint64_t i = 0; i < count && data.length > 0; i++) {
            uint64_t start = data.length / count * i;
            Extent sample = {.file = data.file,
                             .offset = data.offset + start,
                             .length = min_u64(SAMPLE_BYTES, data.length - start)};
            TRY(add_sample(reader, sample, hash_text(i, tensor->name)));
        }
    }
    return read_waiting(reader);
}

Status identity_add_samples(const ModelSource *source, ReadQueue *queue, const Observer *observer,
                            uint64_t *identity) {
    SampleReader reader = {.queue = queue};
    TRY(region_map((size_t)READS_AT_ONCE * READ_ROOM, &reader.buffers));
    Status status = add_tensors(&reader, source, observer);
    region_unmap(&reader.buffers);
    *identity += reader.sum;
    return status;
}
