/* Model files, from their headers through the plan to a forward pass; and saved states and traces. */
#include <stdlib.h>
#include <xxhash.h>

#include "formats/pack/format.h"
#include "formats/trace.h"
#include "tests/fuzz/fuzz.h"

/* An input is only a header. The weights after it are a hole in the file. */
#define WEIGHT_BYTES (64 * MIB)
#define MOST_BYTES_TO_RUN (16 * MIB)
enum { MOST_PACK_BLOCKS = 256, MOST_TRACE_TOKENS = 10000 };

static void run_tokens(offload_model *model) {
    offload_session *session;
    REQUIRE(offload_session_create(model, NULL, &session) == OFFLOAD_OK);
    if (offload_session_prefill(session, (int32_t[]){0, 1}, 2) == OFFLOAD_OK)
        REQUIRE(offload_session_logits(session) && offload_session_length(session) == 2);
    offload_session_destroy(session);
}

static void plan_and_run(const char *path) {
    offload_model_options options = {
        .size = sizeof options, .context = 8, .chunk = 2, .threads = 1, .device = "cpu", .no_profile = true};
    offload_model_info info = {.size = sizeof info};
    offload_model *model;
    if (offload_model_plan(path, &options, &info, NULL) != OFFLOAD_OK) {
        REQUIRE(*offload_last_error());
    } else if (info.dense_bytes + info.kv_bytes + info.scratch_bytes + info.expert_bytes <
                   MOST_BYTES_TO_RUN &&
               offload_model_open(path, &options, &model) == OFFLOAD_OK) {
        run_tokens(model);
        offload_model_close(model);
    }
}

/* An input of odd length is the whole file. */
void fuzz_gguf(Span input) {
    plan_and_run(scratch_file("model.gguf", input, input.length % 2 ? 0 : WEIGHT_BYTES));
}

/* config.json, the header of a shard, and perhaps an index. A header that is no object is the whole file. */
void fuzz_safetensors(Span input) {
    Span config = take_part(&input), header = take_part(&input);
    uint64_t length = header.length;
    bool framed = length > 0 && *header.data == '{';
    char *shard = malloc(sizeof length + length);
    REQUIRE(shard);
    memcpy(shard, &length, sizeof length);
    memcpy(shard + sizeof length, header.data, length);
    scratch_clear();
    scratch_file("config.json", config, 0);
    scratch_file(input.length ? "shard" : "model.safetensors",
                 framed ? (Span){shard, sizeof length + length} : header, framed ? WEIGHT_BYTES : 0);
    scratch_file("model.safetensors.index.json", input, 0);
    free(shard);
    plan_and_run(scratch_folder());
}

/* Each block is a 16-bit length and that many bytes; the rest of it is zero. */
static size_t expand_blocks(Span input, char *pack) {
    size_t size = 0;
    for (size_t at = 0; at + 2 <= input.length && size < (size_t)MOST_PACK_BLOCKS * PACK_BLOCK;
         size += PACK_BLOCK) {
        uint16_t stated;
        memcpy(&stated, input.data + at, sizeof stated);
        at += sizeof stated;
        size_t length = min_u64(stated % (PACK_BLOCK + 1), input.length - at);
        memcpy(pack + size, input.data + at, length);
        memset(pack + size + length, 0, PACK_BLOCK - length);
        at += length;
    }
    return size;
}

static void seal_segments(char *pack, size_t size, size_t index_end) {
    for (size_t at = PACK_BLOCK; at + sizeof(PackEntry) <= index_end;) {
        PackEntry entry;
        PackSegment segment;
        memcpy(&entry, pack + at, sizeof entry);
        at += sizeof entry + entry.rank * sizeof(uint64_t) + entry.name_bytes;
        for (; entry.segment_count-- > 0 && at + sizeof segment <= index_end; at += sizeof segment) {
            memcpy(&segment, pack + at, sizeof segment);
            if (segment.offset <= size && segment.stored_length <= size - segment.offset)
                segment.checksum = segment_checksum(pack + segment.offset, segment.stored_length);
            memcpy(pack + at, &segment, sizeof segment);
        }
    }
}

/* Mends every checksum, or no change would get past them. */
static void seal_pack(char *pack, size_t size) {
    PackHeader header;
    memcpy(&header, pack, sizeof header);
    if (header.index_bytes <= size - PACK_BLOCK) {
        seal_segments(pack, size, PACK_BLOCK + header.index_bytes);
        header.index_checksum = segment_checksum(pack + PACK_BLOCK, header.index_bytes);
    }
    header.checksum = pack_header_checksum(&header);
    memcpy(pack, &header, sizeof header);
}

void fuzz_pack(Span input) {
    static char pack[MOST_PACK_BLOCKS * PACK_BLOCK];
    size_t size = expand_blocks(input, pack);
    if (size > 0)
        seal_pack(pack, size);
    const char *path = scratch_file("model.pack", (Span){pack, size}, 0);
    offload_pack_verify(path, &(offload_pack_options){.size = sizeof(offload_pack_options), .threads = 1},
                        NULL);
    plan_and_run(path);
}

static bool read_span(void *user, void *bytes, size_t size) {
    Span *rest = user;
    if (size > rest->length)
        return false;
    memcpy(bytes, rest->data, size);
    *rest = (Span){rest->data + size, rest->length - size};
    return true;
}

/* After any outcome the session must still take a token, or say why not. */
static void try_state(Span state, int way) {
    offload_session *session;
    REQUIRE(offload_session_create(standing_model(), NULL, &session) == OFFLOAD_OK);
    REQUIRE(offload_session_decode(session, 1) == OFFLOAD_OK);
    offload_status status = way == 0   ? offload_session_restore(session, state.data, state.length)
                            : way == 1 ? offload_session_read(session, read_span, &state)
                                       : offload_session_read_checkpoint(session, read_span, &state);
    REQUIRE(status == OFFLOAD_OK || offload_session_length(session) == 1 ||
            (way > 0 && offload_session_length(session) == 0));
    REQUIRE(offload_session_decode(session, 2) == OFFLOAD_OK || status == OFFLOAD_OK);
    offload_session_destroy(session);
}

/* A saved state, whose checksum is mended. The byte after it says how it is read. */
void fuzz_state(Span input) {
    enum { CHECKSUM_AT = 8, CHECKED_FROM = 16 };
    if (input.length <= CHECKED_FROM)
        return;
    size_t size = input.length - 1;
    char *state = malloc(size);
    REQUIRE(state);
    memcpy(state, input.data, size);
    uint64_t checksum = XXH3_64bits(state + CHECKED_FROM, size - CHECKED_FROM);
    memcpy(state + CHECKSUM_AT, &checksum, sizeof checksum);
    try_state((Span){state, size}, (uint8_t)input.data[size] % 3);
    free(state);
}

void fuzz_trace(Span input) {
    TraceReader *reader;
    TraceToken token;
    if (trace_open(scratch_file("trace", input, 0), &reader) != STATUS_OK)
        return;
    const TraceHeader *header = trace_header(reader);
    for (int i = 0; i < MOST_TRACE_TOKENS && trace_next(reader, &token) == STATUS_OK && token.routes; i++)
        for (uint32_t use = 0; use < header->layers * header->top_k; use++)
            REQUIRE(token.routes[use] < header->experts);
    trace_close(reader);
}
