/* Sessions through the public header: stopping, going back, saving, and structs of other sizes. */
#include <stdlib.h>
#include <string.h>

#include "io/file.h"
#include "runtime/offload.h"
#include "tests/unit/support.h"

#define assert_done(call) assert_ok((Status)(call))
#define assert_refused(call, status, words) assert_fails((Status)(call), (Status)(status), words)

enum { TOKENS = 80, CHUNK = 16, CONTEXT = 128, VOCAB = 320 };

typedef struct {
    offload_model *model;
    offload_session *session;
    int32_t tokens[CONTEXT + 1];
    float expected[VOCAB]; /* after TOKENS */
    int polls_left;        /* until a cancel; negative for never */
} Rig;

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
    return ((Rig *)user)->polls_left-- == 0;
}

static void rig_open_with(Rig *rig, offload_kv_type kv_type) {
    *rig = (Rig){.polls_left = -1};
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

static void rig_open(Rig *rig) {
    rig_open_with(rig, OFFLOAD_KV_F16);
}

static void rig_close(Rig *rig) {
    offload_session_destroy(rig->session);
    offload_model_close(rig->model);
}

static void finish_and_compare(const Rig *rig, offload_session *session) {
    size_t length = offload_session_length(session);
    assert_done(offload_session_prefill(session, rig->tokens + length, TOKENS - length));
    assert_memory_equal(offload_session_logits(session), rig->expected, sizeof rig->expected);
}

static void a_cancel_at_any_poll_leaves_whole_chunks(void **state) {
    (void)state;
    Rig rig;
    rig_open(&rig);
    size_t furthest = 0;
    for (int polls = 0; polls < 50; polls++) {
        assert_done(offload_session_truncate(rig.session, 0));
        rig.polls_left = polls;
        assert_refused(offload_session_prefill(rig.session, rig.tokens, TOKENS), OFFLOAD_CANCELLED, "");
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
    Rig rig;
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
    Rig rig;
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
    Rig rig, other;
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
    Rig plain;
    rig_open(&plain);
    for (offload_kv_type type = OFFLOAD_KV_Q8_0; type <= OFFLOAD_KV_BITS_4; type++) {
        Rig rig;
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

/* Every release must restore this file, which holds the rig's first chunk. */
static void a_version_1_state_restores(void **state) {
    (void)state;
    Rig rig;
    File *file;
    char *saved;
    rig_open(&rig);
    assert_ok(file_open(source_path("tests/data/session-v1.state"), &file));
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

static void sessions_share_a_model_without_mixing(void **state) {
    (void)state;
    Rig rig;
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
        cmocka_unit_test(refused_tokens_change_nothing),
        cmocka_unit_test(a_saved_state_goes_on_in_another_model_instance),
        cmocka_unit_test(quantised_sessions_go_back_and_restore_exactly),
        cmocka_unit_test(a_version_1_state_restores),
        cmocka_unit_test(sessions_share_a_model_without_mixing),
        cmocka_unit_test(structs_may_be_older_or_newer_than_the_library),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
