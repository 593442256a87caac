/* Whole models whose decoded tokens the GPU runs from recordings, with tiers that evict constantly. */
#include "io/base/basics.h"
#include "kernels/gpu_graph.h"
#include "runtime/model.h"
#include "tests/gpu/tiers/fixture.h"

enum { DECODED = 8 };

#define TOLERANCE 1e-3f

static void open_with_graphs(Fixture *fixture, const char *name) {
    fixture_read(fixture, name);
    fixture->options.graphs = OFFLOAD_GRAPHS_ON;
    fixture->vram_slots = fixture->info.moe_layers * fixture->info.top_k;
    fixture_open(fixture);
}

static void check_family(Fixture *fixture, const char *name) {
    open_with_graphs(fixture, name);
    assert_below(fixture_worst_error(fixture, DECODED), TOLERANCE);
    offload_stats decode = fixture_stats(fixture, OFFLOAD_PHASE_DECODE);
    assert_int_equal(decode.graph_tokens, DECODED);
    assert_true(decode.vram_hits > 0 && decode.misses > 0 && decode.promotions > 0);
    assert_int_equal(decode.vram_hits + decode.cpu_uses, decode.hits + decode.prefetched + decode.misses);
}

static void slots_change_only_between_tokens(void **state) {
    check_family(*state, "qwen3_moe");
}

static void experts_with_biases(void **state) {
    check_family(*state, "gpt_oss");
}

static void layers_that_route_by_a_table(void **state) {
    check_family(*state, "deepseek_v4");
}

static void the_first_layers_may_be_on_the_cpu(void **state) {
    Fixture *fixture = *state;
    fixture_read(fixture, "qwen3_moe");
    fixture->cpu_layers = 1;
    fixture->options.graphs = OFFLOAD_GRAPHS_ON;
    fixture_open(fixture);
    assert_int_equal(fixture->info.gpu_layers, fixture->info.layers - 1);
    assert_below(fixture_worst_error(fixture, DECODED), TOLERANCE);
    assert_true(fixture_stats(fixture, OFFLOAD_PHASE_DECODE).graph_tokens >= DECODED - 1);
}

static void never_answer(Gpu *gpu, const float *row) {
    (void)gpu;
    (void)row;
}

/* The recurrent states have been half advanced each time that the GPU gives up. */
static void tokens_are_repeated_if_the_host_does_not_answer(void **state) {
    Fixture *fixture = *state;
    open_with_graphs(fixture, "qwen3_next");
    static GraphOps silent;
    silent = *fixture->model->gpu->graph;
    silent.answer = never_answer;
    fixture->model->gpu->graph = &silent;
    assert_below(fixture_worst_error(fixture, DECODED), TOLERANCE);
    assert_int_equal(fixture_stats(fixture, OFFLOAD_PHASE_DECODE).graph_tokens, 0);
    assert_noted("layer by layer");
}

static bool count_down(void *polls_left) {
    return (*(int *)polls_left)-- == 0;
}

static void a_cancel_releases_the_gpu(void **state) {
    Fixture *fixture = *state;
    open_with_graphs(fixture, "qwen3_next");
    int polls_left = -1;
    offload_session_options options = {.size = sizeof options, .cancel = count_down, .user = &polls_left};
    offload_session *session;
    assert_done(offload_session_create(fixture->model, &options, &session));
    assert_done(offload_session_prefill(session, fixture->tokens, LONG_CHUNK));
    for (int polls = 0; polls < 3; polls++) {
        size_t length = offload_session_length(session);
        polls_left = polls;
        assert_int_equal(offload_session_decode(session, 7), OFFLOAD_CANCELLED);
        assert_done(offload_session_decode(session, fixture->tokens[length]));
        assert_below(fixture_error(fixture, session), TOLERANCE);
    }
    assert_true(fixture_stats(fixture, OFFLOAD_PHASE_DECODE).graph_tokens > 0);
    offload_session_destroy(session);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        with_fixture(slots_change_only_between_tokens),
        with_fixture(experts_with_biases),
        with_fixture(layers_that_route_by_a_table),
        with_fixture(the_first_layers_may_be_on_the_cpu),
        with_fixture(tokens_are_repeated_if_the_host_does_not_answer),
        with_fixture(a_cancel_releases_the_gpu),
    };
    return run_named_tests(tests, COUNT_OF(tests), argc, argv);
}
