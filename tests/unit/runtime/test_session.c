/* Sessions through the public header: stopping, going back, saving, and structs of other sizes. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "io/file.h"
#include "runtime/offload.h"
#include "tests/unit/support.h"

enum { TOKENS = 80, CHUNK = 16, CONTEXT = 128, VOCAB = 320 };

typedef struct {
    offload_model *model;
    offload_session *session;
    int32_t tokens[CONTEXT + 1];
    float expected[VOCAB]; /* after TOKENS */
    int polls_left;        /* until a cancel; negative for never */
} SessionRig;

static const char *model_path(void) {
    return shared_path("fixtures/qwen3_moe_q4_k_m/model-00001-of-00003.gguf");
}

static offload_model_options model_options(void) {
    return (offload_model_options){.size = sizeof(offload_model_options),
                                   .cache_slots = 3,
                                   .context = CONTEXT,
                                   .chunk = CHUNK,
                                   .threads = 2,
                                   .device = "cpu",
                                   .no_profile = true};
}

static bool count_down(void *user) {
    return ((SessionRig *)user)->polls_left-- == 0;
}

static void rig_open_with(SessionRig *rig, offload_kv_type kv_type) {
    *rig = (SessionRig){.polls_left = -1};
    uint64_t random = 1;
    for (size_t i = 0; i <= CONTEXT; i++)
        rig->tokens[i] = (int32_t)(next_random(&random) % VOCAB);
    offload_model_options options = model_options();
    options.kv_type = kv_type;
    offload_session_options watch = {.size = sizeof watch, .cancel = count_down, .user = rig};
    assert_done(offload_model_open(model_path(), &options, &rig->model));
    assert_done(offload_session_create(rig->model, &watch, &rig->session));
    assert_done(offload_session_prefill(rig->session, rig->tokens, TOKENS));
    memcpy(rig->expected, offload_session_logits(rig->session), sizeof rig->expected);
}

static void rig_open(SessionRig *rig) {
    rig_open_with(rig, OFFLOAD_KV_F16);
}

static void rig_close(SessionRig *rig) {
    offload_session_destroy(rig->session);
    offload_model_close(rig->model);
}

static void finish_and_compare(const SessionRig *rig, offload_session *session) {
    size_t length = offload_session_length(session);
    assert_done(offload_session_prefill(session, rig->tokens + length, TOKENS - length));
    assert_memory_equal(offload_session_logits(session), rig->expected, sizeof rig->expected);
}

static void a_cancel_at_any_poll_leaves_whole_chunks(void **state) {
    (void)state;
    SessionRig rig;
    rig_open(&rig);
    size_t furthest = 0;
    /* A slow pass polls more often, so the cancel comes later and later until the prefill is done first. */
    for (int polls = 0;; polls += 1 + polls / 16) {
        assert_done(offload_session_truncate(rig.session, 0));
        rig.polls_left = polls;
        offload_status status = offload_session_prefill(rig.session, rig.tokens, TOKENS);
        if (status == OFFLOAD_OK)
            break;
        assert_refused(status, OFFLOAD_CANCELLED, "");
        assert_null(offload_session_logits(rig.session));
        furthest = offload_session_length(rig.session);
        assert_int_equal(furthest % CHUNK, 0);
        finish_and_compare(&rig, rig.session);
    }
    assert_true(furthest > 0);
    rig_close(&rig);
}

static void a_truncated_session_forgets_what_came_after(void **state) {
    (void)state;
    SessionRig rig;
    rig_open(&rig);
    assert_done(offload_session_truncate(rig.session, 2 * (size_t)CHUNK));
    assert_done(offload_session_prefill(rig.session, rig.tokens + 5, 90));
    assert_refused(offload_session_truncate(rig.session, 500), OFFLOAD_INVALID, "cannot keep");
    assert_done(offload_session_truncate(rig.session, 2 * (size_t)CHUNK));
    finish_and_compare(&rig, rig.session);
    rig_close(&rig);
}

static void refused_tokens_change_nothing(void **state) {
    (void)state;
    SessionRig rig;
    rig_open(&rig);
    assert_refused(offload_session_prefill(rig.session, rig.tokens, CONTEXT - TOKENS + 1),
                   OFFLOAD_CONTEXT_FULL, "129");
    assert_refused(offload_session_decode(rig.session, VOCAB), OFFLOAD_INVALID, "0 to 319");
    assert_refused(offload_session_decode(rig.session, -1), OFFLOAD_INVALID, "-1");
    assert_int_equal(offload_session_length(rig.session), TOKENS);
    assert_memory_equal(offload_session_logits(rig.session), rig.expected, sizeof rig.expected);
    rig_close(&rig);
}

static void a_saved_state_goes_on_in_another_model_instance(void **state) {
    (void)state;
    SessionRig rig, other;
    rig_open(&rig);
    rig_open(&other);
    assert_done(offload_session_truncate(rig.session, 3 * (size_t)CHUNK));
    size_t size = offload_session_state_size(rig.session);
    char *saved = malloc(size);
    assert_refused(offload_session_save(rig.session, saved, size - 1), OFFLOAD_INVALID, "buffer");
    assert_done(offload_session_save(rig.session, saved, size));

    assert_refused(offload_session_restore(other.session, saved, size - 1), OFFLOAD_DAMAGED, "truncated");
    saved[size / 2] ^= 1;
    assert_refused(offload_session_restore(other.session, saved, size), OFFLOAD_DAMAGED, "damaged");
    saved[size / 2] ^= 1;
    assert_int_equal(offload_session_length(other.session), TOKENS);

    assert_done(offload_session_truncate(other.session, 0));
    assert_done(offload_session_restore(other.session, saved, size));
    finish_and_compare(&rig, other.session);
    free(saved);
    rig_close(&rig);
    rig_close(&other);
}

static void quantised_sessions_go_back_and_restore_exactly(void **state) {
    (void)state;
    SessionRig plain;
    rig_open(&plain);
    for (offload_kv_type type = OFFLOAD_KV_Q8_0; type <= OFFLOAD_KV_BITS_4; type++) {
        SessionRig rig;
        rig_open_with(&rig, type);
        assert_done(offload_session_truncate(rig.session, 3 * (size_t)CHUNK));
        size_t size = offload_session_state_size(rig.session);
        char *saved = malloc(size);
        assert_done(offload_session_save(rig.session, saved, size));
        assert_done(offload_session_prefill(rig.session, rig.tokens + 5, 50));
        assert_done(offload_session_truncate(rig.session, 3 * (size_t)CHUNK));
        finish_and_compare(&rig, rig.session);

        assert_done(offload_session_truncate(rig.session, 0));
        assert_done(offload_session_prefill(rig.session, rig.tokens + 9, TOKENS));
        assert_done(offload_session_restore(rig.session, saved, size));
        finish_and_compare(&rig, rig.session);
        assert_refused(offload_session_restore(plain.session, saved, size), OFFLOAD_INVALID, "KV type");
        free(saved);
        rig_close(&rig);
    }
    rig_close(&plain);
}

/* A calibration follows from the first page, so the lengths lie on both sides of its end. */
static void calibrated_sessions_go_back_and_restore_exactly(void **state) {
    (void)state;
    static const size_t lengths[] = {1, 8, 63, 64, 65, 79};
    SessionRig rig;
    rig_open_with(&rig, OFFLOAD_KV_BITS_3);
    for (const size_t *length = lengths; length < lengths + COUNT_OF(lengths); length++) {
        assert_done(offload_session_truncate(rig.session, *length));
        size_t size = offload_session_state_size(rig.session);
        char *saved = malloc(size);
        assert_done(offload_session_save(rig.session, saved, size));
        assert_done(offload_session_prefill(rig.session, rig.tokens + 5, TOKENS + 30 - *length));
        assert_done(offload_session_truncate(rig.session, *length));
        finish_and_compare(&rig, rig.session);

        assert_done(offload_session_truncate(rig.session, 0));
        assert_done(offload_session_prefill(rig.session, rig.tokens + 9, TOKENS));
        assert_done(offload_session_restore(rig.session, saved, size));
        finish_and_compare(&rig, rig.session);
        free(saved);
    }
    rig_close(&rig);
}

static float distance(const float *a, const float *b) {
    float squares = 0;
    for (size_t i = 0; i < VOCAB; i++)
        squares += (a[i] - b[i]) * (a[i] - b[i]);
    return sqrtf(squares);
}

/* The file was saved with 4 bits, before caches were calibrated. It holds the first SAVED of the tokens. */
static void a_state_without_a_calibration_restores_and_can_be_saved_again(void **state) {
    (void)state;
    enum { SAVED = 70 };
    SessionRig rig;
    File *file;
    char *saved;
    rig_open_with(&rig, OFFLOAD_KV_BITS_4);
    for (size_t i = 0; i < TOKENS; i++)
        rig.tokens[i] = (int32_t)(i * 7 % VOCAB);
    float other_text[VOCAB], fresh[VOCAB];
    assert_done(offload_session_truncate(rig.session, SAVED));
    assert_done(offload_session_prefill(rig.session, rig.tokens + SAVED, TOKENS - SAVED));
    memcpy(other_text, offload_session_logits(rig.session), sizeof other_text);
    assert_done(offload_session_truncate(rig.session, 0));
    assert_done(offload_session_prefill(rig.session, rig.tokens, TOKENS));
    memcpy(fresh, offload_session_logits(rig.session), sizeof fresh);

    assert_ok(file_open(source_path("tests/data/session-v2-uncalibrated.state"), &file));
    assert_ok(file_read_all(file, 1 << 20, &saved));
    assert_done(offload_session_restore(rig.session, saved, file->size));
    assert_int_equal(offload_session_length(rig.session), SAVED);
    size_t size = offload_session_state_size(rig.session);
    char *again = malloc(size);
    assert_done(offload_session_save(rig.session, again, size));
    assert_done(offload_session_prefill(rig.session, rig.tokens + SAVED, TOKENS - SAVED));
    memcpy(rig.expected, offload_session_logits(rig.session), sizeof rig.expected);
    assert_true(distance(rig.expected, fresh) < distance(other_text, fresh) / 2);

    assert_done(offload_session_truncate(rig.session, 0));
    assert_done(offload_session_restore(rig.session, again, size));
    finish_and_compare(&rig, rig.session);
    free(again);
    free(saved);
    file_close(file);
    rig_close(&rig);
}

/* Every release must restore these files, which hold the rig's first chunk. */
static void assert_state_restores(const char *path) {
    SessionRig rig;
    File *file;
    char *saved;
    rig_open(&rig);
    assert_ok(file_open(source_path(path), &file));
    assert_ok(file_read_all(file, 1 << 20, &saved));
    assert_done(offload_session_truncate(rig.session, 0));
    assert_done(offload_session_restore(rig.session, saved, file->size));
    assert_int_equal(offload_session_length(rig.session), CHUNK);
    assert_done(offload_session_prefill(rig.session, rig.tokens + CHUNK, TOKENS - CHUNK));
    /* It may have been saved at another CPU level, which rounds activations differently. */
    for (size_t i = 0; i < VOCAB; i++)
        assert_float_equal(offload_session_logits(rig.session)[i], rig.expected[i], 0.3);
    free(saved);
    file_close(file);
    rig_close(&rig);
}

static void a_state_of_every_version_restores(void **state) {
    (void)state;
    assert_state_restores("tests/data/session-v1.state");
    assert_state_restores("tests/data/session-v2.state");
}

/* The second session fits only in the pages that the first has given back. */
static void a_truncated_session_gives_its_pages_back(void **state) {
    (void)state;
    enum { LONG = 2048, SHORT = 1000 };
    static int32_t tokens[LONG];
    for (size_t i = 0; i < LONG; i++)
        tokens[i] = (int32_t)(i * 7 % VOCAB);
    offload_model_options options = model_options();
    options.context = options.chunk = LONG;
    options.sessions = 2;
    options.kv_type = OFFLOAD_KV_F32;
    offload_model *model;
    offload_session *first, *second;
    float expected[VOCAB];
    assert_done(offload_model_open(model_path(), &options, &model));
    assert_done(offload_session_create(model, NULL, &first));
    assert_done(offload_session_create(model, NULL, &second));
    assert_done(offload_session_prefill(first, tokens, SHORT));
    memcpy(expected, offload_session_logits(first), sizeof expected);
    assert_done(offload_session_prefill(first, tokens + SHORT, LONG - SHORT));
    assert_refused(offload_session_prefill(second, tokens + 1, SHORT), OFFLOAD_CONTEXT_FULL,
                   "other sessions");

    assert_done(offload_session_truncate(first, 70));
    assert_done(offload_session_prefill(second, tokens + 1, LONG - 70));
    assert_done(offload_session_truncate(second, SHORT));
    assert_done(offload_session_prefill(first, tokens + 70, SHORT - 70));
    assert_memory_equal(offload_session_logits(first), expected, sizeof expected);
    offload_session_destroy(first);
    offload_session_destroy(second);
    offload_model_close(model);
}

static void sessions_share_a_model_without_mixing(void **state) {
    (void)state;
    SessionRig rig;
    offload_model_options options = model_options();
    offload_model *model;
    offload_session *first, *second;
    rig_open(&rig);
    options.context = 2048;
    assert_done(offload_model_open(model_path(), &options, &model));
    assert_done(offload_session_create(model, NULL, &first));
    assert_done(offload_session_create(model, NULL, &second));
    assert_done(offload_session_prefill(first, rig.tokens, CHUNK));
    assert_done(offload_session_prefill(second, rig.tokens + 9, TOKENS));
    finish_and_compare(&rig, first);
    offload_session_destroy(first);
    offload_session_destroy(second);
    offload_model_close(model);
    rig_close(&rig);
}

enum { STREAMS = 3, STEPS = 6 };

/* Each stream has another length, and one crosses a page while it decodes. */
static void start_streams(offload_model *model, const SessionRig *rig, offload_session **sessions) {
    static const size_t lengths[STREAMS] = {61, 5, 20};
    offload_session_options watch = {.size = sizeof watch, .cancel = count_down, .user = (void *)rig};
    for (size_t i = 0; i < STREAMS; i++) {
        assert_done(offload_session_create(model, i == 1 ? &watch : NULL, &sessions[i]));
        assert_done(offload_session_prefill(sessions[i], rig->tokens + 7 * i, lengths[i]));
    }
}

static uint64_t decode_uses(const offload_model *model) {
    offload_stats stats = {.size = sizeof stats};
    assert_done(offload_model_get_stats(model, OFFLOAD_PHASE_DECODE, &stats));
    return stats.hits + stats.prefetched + stats.misses;
}

static void a_batch_decodes_as_its_sessions_would_alone(void **state) {
    (void)state;
    SessionRig rig;
    rig_open(&rig);
    offload_model_options options = model_options();
    options.sessions = STREAMS;
    options.cpu_level = "reference"; /* whose rounding does not depend on a product's rows */
    options.prefetch = OFFLOAD_PREFETCH_ON;
    offload_model *models[2];
    offload_session *alone[STREAMS], *together[STREAMS];
    assert_done(offload_model_open(model_path(), &options, &models[0]));
    assert_done(offload_model_open(model_path(), &options, &models[1]));
    start_streams(models[0], &rig, alone);
    start_streams(models[1], &rig, together);
    for (const int32_t *tokens = rig.tokens; tokens < rig.tokens + STEPS * (size_t)STREAMS;
         tokens += STREAMS) {
        assert_done(offload_session_decode_batch(together, tokens, STREAMS));
        for (size_t i = 0; i < STREAMS; i++) {
            assert_done(offload_session_decode(alone[i], tokens[i]));
            assert_memory_equal(offload_session_logits(together[i]), offload_session_logits(alone[i]),
                                sizeof rig.expected);
        }
    }
    assert_true(decode_uses(models[1]) < decode_uses(models[0]));

    rig.polls_left = 3;
    assert_refused(offload_session_decode_batch(together, rig.tokens, STREAMS), OFFLOAD_CANCELLED, "");
    assert_refused(offload_session_decode_batch((offload_session *[]){alone[0], alone[0]}, rig.tokens, 2),
                   OFFLOAD_INVALID, "different sessions");
    assert_refused(offload_session_decode_batch((offload_session *[]){alone[0], together[1]}, rig.tokens, 2),
                   OFFLOAD_INVALID, "one model");
    for (size_t i = 0; i < STREAMS; i++) {
        assert_int_equal(offload_session_length(together[i]), offload_session_length(alone[i]));
        offload_session_destroy(alone[i]);
        offload_session_destroy(together[i]);
    }
    offload_model_close(models[0]);
    offload_model_close(models[1]);
    rig_close(&rig);
}

static void the_plan_covers_every_session_and_the_callers_memory(void **state) {
    (void)state;
    offload_model_options options = model_options();
    offload_model_info one = {.size = sizeof one}, many = one;
    assert_done(offload_model_plan(model_path(), &options, &one, NULL));
    options.sessions = 8;
    options.caller_bytes = 64 << 20;
    assert_done(offload_model_plan(model_path(), &options, &many, NULL));
    assert_true(many.program_bytes > one.program_bytes + (60 << 20));
    assert_true(many.kv_bytes > one.kv_bytes);
    options.memory_bytes = options.caller_bytes;
    assert_refused(offload_model_plan(model_path(), &options, &many, NULL), OFFLOAD_NO_MEMORY, "too small");
}

typedef struct {
    char bytes[1 << 18];
    size_t at, end, largest_piece;
} Tape;

static bool write_tape(void *user, const void *bytes, size_t size) {
    Tape *tape = user;
    if (size > tape->end - tape->at)
        return false;
    memcpy(tape->bytes + tape->at, bytes, size);
    tape->at += size;
    tape->largest_piece = size > tape->largest_piece ? size : tape->largest_piece;
    return true;
}

static bool read_tape(void *user, void *bytes, size_t size) {
    Tape *tape = user;
    if (size > tape->end - tape->at)
        return false;
    memcpy(bytes, tape->bytes + tape->at, size);
    tape->at += size;
    return true;
}

static Tape *rewound(Tape *tape, size_t end) {
    tape->at = 0;
    tape->end = end;
    return tape;
}

static void a_streamed_state_has_the_same_bytes(void **state) {
    (void)state;
    static Tape tape;
    SessionRig rig;
    rig_open(&rig);
    assert_done(offload_session_truncate(rig.session, 3 * (size_t)CHUNK));
    size_t size = offload_session_state_size(rig.session);
    char *saved = malloc(size);
    assert_done(offload_session_save(rig.session, saved, size));
    assert_refused(offload_session_write(rig.session, write_tape, rewound(&tape, size - 1)), OFFLOAD_IO_ERROR,
                   "written");
    assert_done(offload_session_write(rig.session, write_tape, rewound(&tape, size)));
    assert_memory_equal(tape.bytes, saved, size);
    assert_true(tape.largest_piece <= size / 2);

    assert_refused(offload_session_read_checkpoint(rig.session, read_tape, rewound(&tape, size)),
                   OFFLOAD_DAMAGED, "not a checkpoint");
    assert_int_equal(offload_session_length(rig.session), 3 * CHUNK);
    assert_refused(offload_session_read(rig.session, read_tape, rewound(&tape, size - 1)), OFFLOAD_IO_ERROR,
                   "read");
    assert_int_equal(offload_session_length(rig.session), 0);
    tape.bytes[size / 2] ^= 1;
    assert_refused(offload_session_read(rig.session, read_tape, rewound(&tape, size)), OFFLOAD_DAMAGED,
                   "damaged");
    tape.bytes[size / 2] ^= 1;
    assert_done(offload_session_read(rig.session, read_tape, rewound(&tape, size)));
    finish_and_compare(&rig, rig.session);
    free(saved);
    rig_close(&rig);
}

/* The session passes the end of the first page meanwhile, which is when a calibration is measured. */
static void a_prefix_is_written_while_its_session_goes_on(void **state) {
    (void)state;
    enum { PREFIX = 3 * CHUNK, HELD = 62 };
    static const offload_kv_type types[] = {OFFLOAD_KV_F16, OFFLOAD_KV_BITS_3};
    static Tape tape;
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        SessionRig rig;
        offload_state_writer *writer;
        rig_open_with(&rig, types[i]);
        assert_done(offload_session_truncate(rig.session, HELD));
        assert_refused(offload_state_writer_create(rig.session, HELD + 1, &writer), OFFLOAD_INVALID,
                       "has 62");
        assert_done(offload_state_writer_create(rig.session, PREFIX, &writer));
        size_t size = offload_state_writer_size(writer);
        rewound(&tape, size);
        for (bool done = false; !done;) {
            assert_done(offload_state_writer_step(writer, write_tape, &tape, &done));
            assert_done(offload_session_decode(rig.session, 7));
        }
        offload_state_writer_destroy(writer);
        assert_true(offload_session_length(rig.session) > 64);

        char *saved = malloc(size);
        assert_done(offload_session_truncate(rig.session, PREFIX));
        assert_done(offload_session_save(rig.session, saved, size));
        assert_memory_equal(tape.bytes, saved, size);
        free(saved);
        rig_close(&rig);
    }
}

static void a_checkpoint_takes_a_session_back(void **state) {
    (void)state;
    static Tape tape;
    SessionRig rig;
    rig_open(&rig);
    assert_int_equal(offload_session_can_keep(rig.session, 500), TOKENS);
    assert_int_equal(offload_session_can_keep(rig.session, 7), 7);
    assert_done(offload_session_truncate(rig.session, CHUNK));
    size_t size = offload_session_checkpoint_size(rig.session);
    assert_done(offload_session_write_checkpoint(rig.session, write_tape, rewound(&tape, size)));
    assert_done(offload_session_prefill(rig.session, rig.tokens + 3, 40));
    assert_done(offload_session_read_checkpoint(rig.session, read_tape, rewound(&tape, size)));
    assert_int_equal(offload_session_length(rig.session), CHUNK);
    finish_and_compare(&rig, rig.session);
    assert_done(offload_session_truncate(rig.session, 2));
    assert_refused(offload_session_read_checkpoint(rig.session, read_tape, rewound(&tape, size)),
                   OFFLOAD_INVALID, "only 2");
    rig_close(&rig);
}

static void the_tiers_show_the_experts_in_the_slots(void **state) {
    (void)state;
    SessionRig rig;
    rig_open(&rig);
    offload_model_info info = {.size = sizeof info};
    assert_done(offload_model_get_info(rig.model, &info));
    uint8_t tiers[256];
    size_t count = (size_t)info.moe_layers * info.experts, in_ram = 0;
    assert_refused(offload_model_get_tiers(rig.model, tiers, count - 1), OFFLOAD_INVALID, "experts");
    assert_done(offload_model_get_tiers(rig.model, tiers, count));
    for (size_t i = 0; i < count; i++)
        in_ram += tiers[i] == OFFLOAD_TIER_RAM;
    assert_int_equal(in_ram, info.cache_slots);
    rig_close(&rig);
}

static void structs_may_be_older_or_newer_than_the_library(void **state) {
    (void)state;
    struct {
        offload_model_options known;
        uint64_t future;
    } newer = {model_options(), 1};
    newer.known.size = sizeof newer;
    offload_model *model;
    assert_refused(offload_model_open(model_path(), &newer.known, &model), OFFLOAD_UNSUPPORTED, "lacks");
    assert_refused(offload_model_open(model_path(), &(offload_model_options){0}, &model), OFFLOAD_INVALID,
                   "sizeof");
    newer.future = 0;
    assert_done(offload_model_open(model_path(), &newer.known, &model));

    offload_model_info older = {.size = offsetof(offload_model_info, layers), .layers = 99};
    assert_done(offload_model_get_info(model, &older));
    assert_int_equal(older.vocab_size, VOCAB);
    assert_int_equal(older.layers, 99);
    offload_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_cancel_at_any_poll_leaves_whole_chunks),
        cmocka_unit_test(a_truncated_session_forgets_what_came_after),
        cmocka_unit_test(a_truncated_session_gives_its_pages_back),
        cmocka_unit_test(refused_tokens_change_nothing),
        cmocka_unit_test(a_saved_state_goes_on_in_another_model_instance),
        cmocka_unit_test(quantised_sessions_go_back_and_restore_exactly),
        cmocka_unit_test(calibrated_sessions_go_back_and_restore_exactly),
        cmocka_unit_test(a_state_without_a_calibration_restores_and_can_be_saved_again),
        cmocka_unit_test(a_state_of_every_version_restores),
        cmocka_unit_test(sessions_share_a_model_without_mixing),
        cmocka_unit_test(a_batch_decodes_as_its_sessions_would_alone),
        cmocka_unit_test(the_plan_covers_every_session_and_the_callers_memory),
        cmocka_unit_test(a_streamed_state_has_the_same_bytes),
        cmocka_unit_test(a_prefix_is_written_while_its_session_goes_on),
        cmocka_unit_test(a_checkpoint_takes_a_session_back),
        cmocka_unit_test(the_tiers_show_the_experts_in_the_slots),
        cmocka_unit_test(structs_may_be_older_or_newer_than_the_library),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
