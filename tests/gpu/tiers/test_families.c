/* Every family on the GPU against transformers, with tiers so small that they evict constantly. */
#include <stdio.h>
#include <stdlib.h>

#include "io/base/basics.h"
#include "tests/gpu/tiers/fixture.h"

enum { DECODED = 6 };

#define TOLERANCE 1e-3f

static const char *const exact_fixtures[] = {
    "llama",       "mixtral",    "qwen2_moe",        "qwen3_moe",           "olmoe",
    "granitemoe",  "gpt_oss",    "deepseek_v2_lite", "deepseek_v2_grouped", "deepseek_v3",
    "glm4_moe",    "minimax_m2", "gemma4",           "muse_glimmer",        "glm_moe_dsa",
    "deepseek_v4", "qwen3_next", "qwen3_5_moe",      "kimi_linear",
};

static void open_all_on_gpu(Fixture *fixture) {
    const offload_model_info *info = &fixture->info;
    fixture->vram_slots = info->moe_layers * info->top_k;
    fixture_open(fixture);
    assert_string_equal(info->device, "cuda");
    assert_int_equal(info->gpu_layers, info->layers);
    assert_true(info->gpu_head);
    assert_null(info->unsupported);
    assert_null(info->gpu_fallback);
}

static void check_that_the_tiers_worked(const Fixture *fixture) {
    offload_stats prefill = fixture_stats(fixture, OFFLOAD_PHASE_PREFILL);
    offload_stats decode = fixture_stats(fixture, OFFLOAD_PHASE_DECODE);
    assert_true(prefill.uploaded_uses > 0 && decode.vram_hits > 0 && decode.misses > 0);
    assert_true(prefill.spot_checks > 0);
    assert_true(prefill.promotions + decode.promotions > fixture->info.vram_slots);
    assert_int_equal(decode.vram_hits + decode.uploaded_uses + decode.cpu_uses,
                     decode.hits + decode.prefetched + decode.misses);
}

static void matches_transformers(void **state) {
    Fixture fixture;
    fixture_read(&fixture, *state);
    open_all_on_gpu(&fixture);
    assert_below(fixture_worst_error(&fixture, DECODED), TOLERANCE);
    if (fixture.info.moe_layers > 0)
        check_that_the_tiers_worked(&fixture);
    fixture_release(&fixture);
}

/* Every other layer is on the CPU, so that the stream and all that follows it cross back and forth. Two
 * sessions of different lengths then decode together. */
static void matches_when_split(void **state) {
    enum { SESSIONS = 2, STEPS = 3 };
    Fixture fixture;
    fixture_read(&fixture, *state);
    fixture.cpu_layers = 0x55555555;
    fixture.options.sessions = SESSIONS;
    fixture_open(&fixture);
    assert_int_equal(fixture.info.gpu_layers, fixture.info.layers / 2);
    offload_session *sessions[SESSIONS];
    for (size_t i = 0; i < SESSIONS; i++) {
        assert_done(offload_session_create(fixture.model, NULL, &sessions[i]));
        assert_done(offload_session_prefill(sessions[i], fixture.tokens, 1 + 5 * i));
    }
    for (size_t step = 0; step < STEPS; step++) {
        assert_done(offload_session_decode_batch(
            sessions, (int32_t[]){fixture.tokens[1 + step], fixture.tokens[6 + step]}, SESSIONS));
        for (size_t i = 0; i < SESSIONS; i++)
            assert_below(fixture_error(&fixture, sessions[i]), TOLERANCE);
    }
    for (size_t i = 0; i < SESSIONS; i++)
        offload_session_destroy(sessions[i]);
    fixture_release(&fixture);
}

static int compare_floats(const void *a, const void *b) {
    float first = *(const float *)a;
    float second = *(const float *)b;
    if (first == second)
        return 0;
    return first < second ? -1 : 1;
}

/* Rounded activations can tip a nearly tied router, and that row then strays far from the reference. In the
 * simulator, two of DeepSeek V4's eight rows do, by up to 1.7. The logits of a neighbouring position differ
 * by 6 or more, so STRAY_BOUND still catches a row that is simply wrong. */
#define MEDIAN_BOUND 0.3
#define STRAY_BOUND 4.0
enum { MOST_STRAYS = 2 };

/* Bounds the median error, the number of stray rows, and the worst row. */
static void stays_close_when_quantised(void **state) {
    enum { CALLS = FIXTURE_CHUNKS + DECODED };
    Fixture fixture;
    fixture_read(&fixture, *state);
    fixture.options.kv_type = OFFLOAD_KV_F16;
    open_all_on_gpu(&fixture);
    float errors[CALLS];
    assert_done(fixture_feed(&fixture, DECODED, errors));
    qsort(errors, CALLS, sizeof *errors, compare_floats);
    assert_below(errors[CALLS / 2], MEDIAN_BOUND);
    assert_below(errors[CALLS - 1 - MOST_STRAYS], 3 * MEDIAN_BOUND);
    assert_below(errors[CALLS - 1], STRAY_BOUND);
    check_that_the_tiers_worked(&fixture);
    fixture_release(&fixture);
}

enum { MAX_TESTS = 2 * COUNT_OF(exact_fixtures) + 2 };

static struct CMUnitTest tests[MAX_TESTS];
static size_t test_count;

static void add(const char *kind, const char *fixture, CMUnitTestFunction function) {
    static char names[MAX_TESTS][48];
    snprintf(names[test_count], sizeof *names, "%s %s", kind, fixture);
    tests[test_count] = (struct CMUnitTest){names[test_count], function, .initial_state = (void *)fixture};
    test_count++;
}

int main(int argc, char **argv) {
    for (size_t i = 0; i < COUNT_OF(exact_fixtures); i++) {
        add("whole", exact_fixtures[i], matches_transformers);
        add("split", exact_fixtures[i], matches_when_split);
    }
    add("whole", "qwen3_moe_q4_k_m", stays_close_when_quantised);
    add("whole", "deepseek_v4_mxfp4", stays_close_when_quantised);
    return run_named_tests(tests, test_count, argc, argv);
}
