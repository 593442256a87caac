/* What a model does when its GPU fails after the self-test: in loading, in a reply, or as a state is saved.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime/model.h"
#include "runtime/moe/spot_check.h"
#include "tests/gpu/tiers/fixture.h"

#define TOLERANCE 1e-3f

static Fixture *start(void **state, const char *name) {
    Fixture *fixture = *state;
    fixture_read(fixture, name);
    fixture->options.device = "auto";
    fixture->options.sessions = 2;
    fixture_pass_self_test(fixture);
    return fixture;
}

/* The simulator reads its settings whenever a GPU is looked for, so this acts on one that is open too. */
static void inject(const char *kernel, const char *failure) {
    steer("CUDA_SIM_KERNEL", kernel);
    steer("CUDA_SIM_FAIL", failure);
    need_gpu();
}

static void assert_cpu_took_over(Fixture *fixture, const char *cause) {
    assert_done(offload_model_get_info(fixture->model, &fixture->info));
    assert_string_equal(fixture->info.device, "cpu");
    assert_string_equal(fixture->info.gpu_fallback, cause);
    assert_null(strstr(fixture_notes, "weights"));
    assert_int_equal(sim_counters()->pinned_bytes, 0);
}

static offload_session *session_with(const Fixture *fixture, size_t tokens,
                                     const offload_session_options *options) {
    offload_session *session;
    assert_done(offload_session_create(fixture->model, options, &session));
    assert_done(offload_session_prefill(session, fixture->tokens, tokens));
    return session;
}

static void decode_and_check(const Fixture *fixture, offload_session *session) {
    assert_done(offload_session_decode(session, fixture->tokens[offload_session_length(session)]));
    assert_below(fixture_error(fixture, session), TOLERANCE);
}

/* The number of launches depends on how the devices share the experts. So the failure comes later and later,
 * until a run ends before it. */
static void fail_at_many_launches(void **state, offload_graphs graphs) {
    enum { DECODED = 4, LAUNCHES_APART = 19, LEAST_FAILURES = 12 };
    Fixture *fixture = start(state, "qwen2_moe");
    fixture->options.graphs = graphs;
    need_simulator();
    size_t failures = 0;
    for (;; failures++) {
        char failure[32];
        size_t failing_launch = 1 + failures * LAUNCHES_APART;
        snprintf(failure, sizeof failure, "%s:%zu", failures % 2 ? "fault" : "launch", failing_launch);
        fixture_close(fixture);
        inject("", failure);
        fixture_open(fixture);
        assert_below(fixture_worst_error(fixture, DECODED), TOLERANCE);
        if (sim_counters()->launches < failing_launch)
            break;
        assert_cpu_took_over(fixture, "error");
    }
    assert_true(failures >= LEAST_FAILURES);
}

static void a_failure_at_any_launch_loses_no_token(void **state) {
    fail_at_many_launches(state, OFFLOAD_GRAPHS_OFF);
}

static void nor_does_one_within_a_graph(void **state) {
    fail_at_many_launches(state, OFFLOAD_GRAPHS_ON);
}

static void fault_the_gpu(void *fixture, offload_stage stage, uint64_t done, uint64_t total) {
    (void)stage, (void)done, (void)total;
    offload_model *model = ((Fixture *)fixture)->model;
    if (!model->gpu)
        return;
    inject("", "fault:1");
    model->gpu->device.ops->scale(&model->gpu->device, (Buffer){model->vram, 1, 1, 1}, 1);
}

static void a_failure_while_loading_leaves_the_model_to_the_cpu(void **state) {
    Fixture *fixture = start(state, "qwen2_moe");
    fixture->options.progress = fault_the_gpu;
    fixture->options.user = fixture;
    fixture_open(fixture);
    assert_cpu_took_over(fixture, "error");
    assert_below(fixture_worst_error(fixture, 2), TOLERANCE);
}

/* These keep recurrent states, windows and pooled keys, which cannot simply be cut short. */
static void every_conversation_goes_on_whatever_its_state(void **state) {
    static const char *const names[] = {"qwen3_next", "gpt_oss", "deepseek_v4"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        fixture_tear_down(state);
        Fixture *fixture = start(state, names[i]);
        fixture_open(fixture);
        offload_session *idle = session_with(fixture, 21, NULL);
        offload_session *busy = session_with(fixture, 9, NULL);
        inject("score_then_chain", "nan:2+");
        decode_and_check(fixture, busy);
        assert_cpu_took_over(fixture, "not finite");
        assert_below(fixture_error(fixture, idle), TOLERANCE);
        assert_done(offload_session_truncate(idle, 17));
        decode_and_check(fixture, idle);
        decode_and_check(fixture, busy);
        assert_int_equal(fixture_stats(fixture, OFFLOAD_PHASE_PREFILL).tokens, 21 + 9);
        offload_session_destroy(idle);
        offload_session_destroy(busy);
    }
}

typedef struct {
    const Fixture *fixture;
    uint32_t rows;
    float worst;
} Delivered;

static void check_next_row(void *user, const float *logits) {
    Delivered *delivered = user;
    const Fixture *fixture = delivered->fixture;
    const float *expected = fixture->logits + (size_t)delivered->rows++ * fixture->vocab_size;
    for (size_t i = 0; i < fixture->vocab_size; i++)
        delivered->worst = fmaxf(delivered->worst, fabsf(logits[i] - expected[i]));
    if (delivered->rows == 5 || delivered->rows == LONG_CHUNK + 1)
        inject("", "launch:1");
}

static void no_logits_are_delivered_twice(void **state) {
    Fixture *fixture = start(state, "mixtral");
    need_simulator();
    fixture_open(fixture);
    Delivered delivered = {.fixture = fixture};
    offload_session_options options = {.size = sizeof options, .logits = check_next_row, .user = &delivered};
    offload_session_destroy(session_with(fixture, 30, &options));
    assert_cpu_took_over(fixture, "error");
    assert_int_equal(delivered.rows, 30);
    assert_below(delivered.worst, TOLERANCE);

    unsetenv("CUDA_SIM_FAIL");
    fixture_open(fixture);
    delivered.rows = LONG_CHUNK;
    offload_session *sessions[] = {NULL, session_with(fixture, 3, NULL)};
    assert_done(offload_session_create(fixture->model, &options, &sessions[0]));
    assert_done(
        offload_session_decode_batch(sessions, (int32_t[]){fixture->tokens[0], fixture->tokens[3]}, 2));
    assert_cpu_took_over(fixture, "error");
    assert_int_equal(delivered.rows, LONG_CHUNK + 1);
    for (size_t i = 0; i < COUNT_OF(sessions); i++) {
        assert_below(fixture_error(fixture, sessions[i]), TOLERANCE);
        offload_session_destroy(sessions[i]);
    }
}

/* Runs one chunk after another, for as long as two checks can be apart. */
static offload_status run_until_checked(const Fixture *fixture, offload_session *session) {
    offload_status status = OFFLOAD_OK;
    for (uint32_t i = 0; i < SPOT_CHECK_TOKENS / LONG_CHUNK + 3 && status == OFFLOAD_OK; i++) {
        assert_done(offload_session_truncate(session, 1));
        status = offload_session_prefill(session, fixture->tokens + 1, LONG_CHUNK);
    }
    return status;
}

static void a_sound_gpu_is_checked_every_few_hundred_tokens(void **state) {
    Fixture *fixture = start(state, "qwen3_moe_q4_k_m");
    fixture_open(fixture);
    offload_session *session = session_with(fixture, LONG_CHUNK, NULL);
    assert_int_equal(fixture_stats(fixture, OFFLOAD_PHASE_PREFILL).spot_checks, 1);
    assert_done(run_until_checked(fixture, session));
    assert_int_equal(fixture_stats(fixture, OFFLOAD_PHASE_PREFILL).spot_checks, 2);
    offload_session_destroy(session);
}

static void wrong_results_and_races_are_caught_while_running(void **state) {
    static const char *const faults[][2] = {
        {"CUDA_SIM_FAIL", "copy:1+"}, {"CUDA_SIM_FAIL", "wrong:1+"}, {"CUDA_SIM_SKIP_WAITS", "1"}};
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        fixture_tear_down(state);
        Fixture *fixture = start(state, "qwen2_moe");
        fixture_fit_vram(fixture, fixture->info.layers, fixture->info.top_k);
        fixture->vram_slots = fixture->info.top_k;
        fixture_open(fixture);
        offload_session *session = session_with(fixture, LONG_CHUNK, NULL);
        steer("CUDA_SIM_KERNEL", "gemm<");
        steer(faults[i][0], faults[i][1]);
        need_gpu();
        for (int round = 0; round < 8 && fixture->model->gpu; round++)
            assert_done(run_until_checked(fixture, session));
        assert_cpu_took_over(fixture, "mismatch");
        assert_noted("gave a wrong result");
        decode_and_check(fixture, session);
        offload_session_destroy(session);
    }
}

static void a_named_gpu_is_blamed_and_not_replaced(void **state) {
    Fixture *fixture = start(state, "mixtral");
    fixture->options.device = "cuda";
    fixture_open(fixture);
    offload_session *session = session_with(fixture, LONG_CHUNK, NULL);
    inject("score_then_chain", "nan:1");
    assert_refused(offload_session_decode(session, 1), OFFLOAD_IO_ERROR, "on GPU 0, a router score");
    assert_null(strstr(offload_last_error(), "weights"));
    decode_and_check(fixture, session);

    inject("gem", "wrong:1+");
    assert_refused(run_until_checked(fixture, session), OFFLOAD_IO_ERROR, "gave a wrong result");
    inject("", "");
    assert_refused(offload_session_decode(session, 1), OFFLOAD_IO_ERROR, "gave a wrong result");
    offload_session_destroy(session);
}

static void a_state_is_saved_and_restored_across_a_failure(void **state) {
    Fixture *fixture = start(state, "qwen3_next");
    char *saved = malloc(MIB);
    fixture_open(fixture);
    offload_session *session = session_with(fixture, 11, NULL);
    inject("", "fault:1");
    assert_done(offload_session_save(session, saved, MIB));
    assert_cpu_took_over(fixture, "error");
    offload_session_destroy(session);

    unsetenv("CUDA_SIM_FAIL");
    fixture_open(fixture);
    assert_done(offload_session_create(fixture->model, NULL, &session));
    inject("", "fault:1");
    assert_done(offload_session_restore(session, saved, MIB));
    assert_cpu_took_over(fixture, "error");
    decode_and_check(fixture, session);
    offload_session_destroy(session);
    free(saved);
}

static void a_restored_session_needs_its_tokens(void **state) {
    Fixture *fixture = start(state, "mixtral");
    char *saved = malloc(MIB);
    fixture_open(fixture);
    offload_session *session = session_with(fixture, 11, NULL);
    assert_done(offload_session_save(session, saved, MIB));
    assert_done(offload_session_truncate(session, 0));
    assert_done(offload_session_prefill(session, fixture->tokens + 20, 11));
    assert_done(offload_session_restore(session, saved, MIB));
    free(saved);
    inject("", "fault:1");
    for (int call = 0; call < 2; call++)
        assert_refused(offload_session_decode(session, 1), OFFLOAD_IO_ERROR, "offload_session_set_tokens");
    assert_refused(offload_session_set_tokens(session, fixture->tokens, 10), OFFLOAD_INVALID,
                   "has 11 tokens");
    assert_done(offload_session_set_tokens(session, fixture->tokens, 11));
    decode_and_check(fixture, session);
    offload_session_destroy(session);
}

static void a_model_that_does_not_fit_on_the_cpu_says_so(void **state) {
    Fixture *fixture = start(state, "mixtral");
    fixture_open(fixture);
    offload_session *session = session_with(fixture, 5, NULL);
    /* This leaves no room for anything that the GPU holds. */
    fixture->model->plan.budget = fixture->model->facts.program_bytes + fixture->info.dense_bytes;
    inject("", "fault:1");
    for (int call = 0; call < 2; call++) {
        assert_refused(offload_session_decode(session, 1), OFFLOAD_IO_ERROR, "GPU 0 failed");
        assert_non_null(strstr(offload_last_error(), "the CPU cannot take over"));
        assert_non_null(strstr(offload_last_error(), "the least that works is --mem"));
    }
    offload_session_destroy(session);
}

static void a_default_context_shrinks_to_fit_the_budget(void **state) {
    Fixture *fixture = start(state, "mixtral");
    fixture->options.context = 1 << 16;
    fixture_open(fixture);
    offload_model *model = fixture->model;
    offload_session *session = session_with(fixture, 5, NULL);
    /* The fixture was trained for too few tokens to get a long context by default. */
    model->options.context = 0;
    model->plan.budget = model->facts.program_bytes + fixture->info.vram_kv_bytes / 3;
    inject("", "fault:1");
    decode_and_check(fixture, session);
    assert_cpu_took_over(fixture, "error");
    assert_noted("the context is now");
    const offload_model_info *info = &fixture->info;
    assert_in_range(info->context, 1 << 12, 1 << 14);
    assert_true(info->program_bytes + info->dense_bytes + info->kv_bytes + info->scratch_bytes +
                    info->slot_bytes <=
                model->plan.budget);
    offload_session_destroy(session);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        with_fixture(a_failure_at_any_launch_loses_no_token),
        with_fixture(nor_does_one_within_a_graph),
        with_fixture(a_failure_while_loading_leaves_the_model_to_the_cpu),
        with_fixture(every_conversation_goes_on_whatever_its_state),
        with_fixture(no_logits_are_delivered_twice),
        with_fixture(a_sound_gpu_is_checked_every_few_hundred_tokens),
        with_fixture(wrong_results_and_races_are_caught_while_running),
        with_fixture(a_named_gpu_is_blamed_and_not_replaced),
        with_fixture(a_state_is_saved_and_restored_across_a_failure),
        with_fixture(a_restored_session_needs_its_tokens),
        with_fixture(a_model_that_does_not_fit_on_the_cpu_says_so),
        with_fixture(a_default_context_shrinks_to_fit_the_budget),
    };
    return run_named_tests(tests, COUNT_OF(tests), argc, argv);
}
