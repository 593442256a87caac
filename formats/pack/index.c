#include "formats/pack/index.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* An index that fails its checksum is read once more, since the fault may lie in the read and not on the
 * disk. */
enum { INDEX_READ_TRIES = 2 };

typedef struct {
    const File *file;
    const PackHeader *header;
    const uint8_t *at, *end;
    PackIndex *index;
    char *next_name;
    size_t segments_read;
    uint64_t content_bytes;
} IndexParser;

static Status fail_damaged(const File *file, const char *what) {
    return FAIL(STATUS_DAMAGED, "%s: damaged: %s; copy or make the pack again", file->path, what);
}

Status pack_read_header(const File *file, PackHeader *header) {
    *header = (PackHeader){0};
    TRY(file_read(file, 0, header, min_u64(file->size, sizeof *header)));
    if (memcmp(header->magic, PACK_UNFINISHED_MAGIC, PACK_MAGIC_BYTES) == 0)
        return FAIL(STATUS_DAMAGED,
                    "%s: an unfinished pack; run the same offload-pack command again to finish it",
                    file->path);
    if (memcmp(header->magic, PACK_MAGIC, PACK_MAGIC_BYTES) != 0)
        return source_fail_wrong_kind(file, "a pack");
    if (file->size < PACK_BLOCK)
        return file_fail_truncated(file, PACK_BLOCK);
    if (header->checksum != pack_header_checksum(header))
        return fail_damaged(file, header->version == PACK_VERSION
                                      ? "its header does not match its checksum"
                                      : "its header has an unknown version and does not match its checksum");
    if (header->version != PACK_VERSION)
        return FAIL(STATUS_UNSUPPORTED, "%s: pack version %u is not supported, only %d; use a newer release",
                    file->path, header->version, PACK_VERSION);
    if (file->size < header->file_bytes)
        return file_fail_truncated(file, header->file_bytes);
    if (file->size > header->file_bytes)
        return fail_damaged(file, "it is longer than its header says");
    uint64_t least_index = (uint64_t)header->entry_count * sizeof(PackEntry) +
                           (uint64_t)header->segment_count * sizeof(PackSegment);
    if (header->naming > PACK_NAMING_TRANSFORMERS || header->index_bytes > PACK_MAX_INDEX_BYTES ||
        header->index_bytes < least_index || pack_data_start(header->index_bytes) > header->file_bytes)
        return fail_damaged(file, "its header holds an impossible value");
    return STATUS_OK;
}

static Status take(IndexParser *parser, void *data, size_t size) {
    if (size > (size_t)(parser->end - parser->at))
        return fail_damaged(parser->file, "its index ends within an entry");
    memcpy(data, parser->at, size);
    parser->at += size;
    return STATUS_OK;
}

static Status parse_segment(IndexParser *parser) {
    const PackHeader *header = parser->header;
    PackSegment stored;
    if (parser->segments_read == header->segment_count)
        return fail_damaged(parser->file, "its index has more segments than its header says");
    TRY(take(parser, &stored, sizeof stored));
    if (stored.codec >= CODEC_COUNT)
        return FAIL(STATUS_UNSUPPORTED, "%s: codec %u is not supported; use a newer release",
                    parser->file->path, stored.codec);
    if (stored.stored_length == 0 || stored.stored_length > stored.length ||
        stored.length > PACK_MAX_SEGMENT_BYTES ||
        (stored.codec == CODEC_NONE && stored.stored_length != stored.length))
        return fail_damaged(parser->file, "a segment has an impossible length");
    if (stored.offset % PACK_BLOCK != 0 || stored.offset < pack_data_start(header->index_bytes) ||
        stored.offset > header->file_bytes ||
        round_up(stored.stored_length, PACK_BLOCK) > header->file_bytes - stored.offset)
        return fail_damaged(parser->file, "a segment has an impossible offset");
    parser->index->map->segments[parser->segments_read] = (Segment){.offset = stored.offset,
                                                                    .checksum = stored.checksum,
                                                                    .length = stored.length,
                                                                    .stored_length = stored.stored_length,
                                                                    .layer = stored.layer,
                                                                    .expert = stored.expert,
                                                                    .codec = (Codec)stored.codec};
    parser->segments_read++;
    parser->content_bytes += stored.length;
    return STATUS_OK;
}

static Status parse_entry(IndexParser *parser, IndexEntry *entry) {
    PackEntry stored;
    Tensor *tensor = &entry->tensor;
    TRY(take(parser, &stored, sizeof stored));
    if (stored.kind > PACK_FILE || stored.rank > MAX_TENSOR_RANK ||
        stored.type[sizeof stored.type - 1] != '\0')
        return fail_damaged(parser->file, "an entry has an impossible kind, rank or type");
    entry->is_file = stored.kind == PACK_FILE;
    *tensor = (Tensor){.name = parser->next_name, .rank = stored.rank, .data.offset = parser->content_bytes};
    memcpy(tensor->type, stored.type, min_u64(sizeof tensor->type, sizeof stored.type) - 1);
    TRY(take(parser, tensor->shape, stored.rank * sizeof *tensor->shape));
    TRY(take(parser, tensor->name, stored.name_bytes));
    parser->next_name += stored.name_bytes + 1;
    for (uint32_t i = 0; i < stored.segment_count; i++)
        TRY(parse_segment(parser));
    tensor->data.length = parser->content_bytes - tensor->data.offset;
    uint64_t bytes;
    if (!entry->is_file && (!tensor_bytes(tensor, &bytes) || (bytes != 0 && bytes != tensor->data.length)))
        return FAIL(STATUS_DAMAGED, "%s: damaged: the type, shape and segments of the tensor %s do not agree",
                    parser->file->path, tensor->name);
    return STATUS_OK;
}

static Status read_index_bytes(const File *file, const PackHeader *header, uint8_t *bytes) {
    for (int i = 0; i < INDEX_READ_TRIES; i++) {
        TRY(file_read(file, PACK_BLOCK, bytes, header->index_bytes));
        if (segment_checksum(bytes, header->index_bytes) == header->index_checksum)
            return STATUS_OK;
    }
    return fail_damaged(file, "its index does not match its checksum");
}

static Status parse_index(const File *file, const PackHeader *header, uint8_t *bytes, PackIndex *index) {
    TRY(read_index_bytes(file, header, bytes));
    /* The names and their NULs fit in the index's size, since each entry there also has a fixed part. */
    index->names = calloc(header->index_bytes + 1, 1);
    index->entries = calloc((size_t)header->entry_count + 1, sizeof *index->entries);
    if (!index->names || !index->entries)
        return FAIL_NO_MEMORY();
    TRY(segments_create(header->segment_count, &index->map));
    IndexParser parser = {.file = file,
                          .header = header,
                          .at = bytes,
                          .end = bytes + header->index_bytes,
                          .index = index,
                          .next_name = index->names};
    for (; index->entry_count < header->entry_count; index->entry_count++)
        TRY(parse_entry(&parser, &index->entries[index->entry_count]));
    if (parser.at != parser.end || parser.segments_read != header->segment_count)
        return fail_damaged(file, "its index and its header do not agree");
    return segments_seal(index->map);
}

Status pack_read_index(const File *file, const PackHeader *header, PackIndex *index) {
    *index = (PackIndex){0};
    uint8_t *bytes = malloc(header->index_bytes + 1);
    Status status = bytes ? parse_index(file, header, bytes, index) : FAIL_NO_MEMORY();
    free(bytes);
    if (status != STATUS_OK)
        pack_index_release(index);
    return status;
}

void pack_index_release(PackIndex *index) {
    segments_release(index->map);
    free(index->entries);
    free(index->names);
    *index = (PackIndex){0};
}
