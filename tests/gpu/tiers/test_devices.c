/* How a model shares its work between the devices, and what it does when the GPU gives less than it should.
 */
#include <stdio.h>
#include <stdlib.h>

#include "io/base/machine.h"
#include "runtime/model.h"
#include "tests/gpu/tiers/fixture.h"

#define TOLERANCE 1e-3f

/* It has a shared expert and biases. Every layer is on the GPU, with room for one token's experts. */
static Fixture *start(void **state) {
    Fixture *fixture = *state;
    fixture_read(fixture, "qwen2_moe");
    fixture_fit_vram(fixture, fixture->info.layers, fixture->info.top_k);
    fixture->vram_slots = fixture->info.moe_layers * fixture->info.top_k;
    fixture_pass_self_test(fixture);
    return fixture;
}

static void open_and_check(Fixture *fixture, uint32_t decoded) {
    fixture_open(fixture);
    assert_below(fixture_worst_error(fixture, decoded), TOLERANCE);
}

static void a_fast_bus_takes_the_experts_and_a_slow_one_leaves_them_to_the_cpu(void **state) {
    Fixture *fixture = start(state);
    steer("CUDA_SIM_LINK_RATE", "1e3");
    open_and_check(fixture, 12);
    offload_stats slow = fixture_stats(fixture, OFFLOAD_PHASE_DECODE);
    assert_int_equal(slow.uploaded_uses, 0);
    assert_true(slow.cpu_uses > 0);
    assert_true(slow.promotions > 0);

    steer("CUDA_SIM_LINK_RATE", "1e15");
    fixture->options.policy = OFFLOAD_POLICY_LFU;
    fixture->options.cpu_level = "reference";
    open_and_check(fixture, 12);
    assert_true(fixture_stats(fixture, OFFLOAD_PHASE_DECODE).uploaded_uses > 0);
}

/* The first piece moves each layer's experts to VRAM for the others, and that evicts the last layer's. */
static void a_prompt_goes_by_layers_while_slots_are_evicted(void **state) {
    Fixture *fixture = *state;
    fixture_read(fixture, "qwen3_moe");
    fixture->options.prefill_order = OFFLOAD_PREFILL_LAYERS;
    fixture->vram_slots = fixture->info.experts - 1;
    fixture_open(fixture);
    offload_session *session;
    assert_done(offload_session_create(fixture->model, NULL, &session));
    assert_done(offload_session_prefill(session, fixture->tokens, LONG_CHUNK + SHORT_CHUNK));
    assert_below(fixture_error(fixture, session), TOLERANCE);
    offload_stats prefill = fixture_stats(fixture, OFFLOAD_PHASE_PREFILL);
    assert_int_equal(prefill.passes, 1);
    assert_true(prefill.promotions > fixture->info.vram_slots && prefill.vram_hits > 0);
    offload_session_destroy(session);
}

static void cpu_moe_sends_no_expert_over(void **state) {
    Fixture *fixture = start(state);
    fixture->options.cpu_moe = true;
    open_and_check(fixture, 30); /* into a second KV page */
    assert_int_equal(fixture->info.gpu_layers, fixture->info.layers);
    assert_int_equal(fixture->info.vram_slots, 0);
    for (offload_phase phase = 0; phase <= OFFLOAD_PHASE_DECODE; phase++) {
        offload_stats stats = fixture_stats(fixture, phase);
        assert_int_equal(stats.vram_hits + stats.uploaded_uses + stats.promotions, 0);
    }
}

static const DeviceOps *real_ops;
static uint32_t downloads;

static void count_download(Device *device, float *to, Buffer from) {
    downloads++;
    real_ops->download(device, to, from);
}

/* One token, repeated until all its experts are in VRAM. The others are absent, so the look-ahead is at work.
 */
static void a_token_that_only_hits_comes_to_the_host_once_a_layer(void **state) {
    Fixture *fixture = start(state);
    fixture->options.vram_bytes = fixture->vram_slots = 0;
    fixture->options.prefetch = OFFLOAD_PREFETCH_ON;
    fixture_open(fixture);
    Device *gpu = &fixture->model->gpu->device;
    DeviceOps counting = *(real_ops = gpu->ops);
    counting.download = count_download;
    gpu->ops = &counting;
    offload_session *session;
    assert_done(offload_session_create(fixture->model, NULL, &session));
    uint64_t earlier_hits = 0;
    for (int round = 0; round < 6; round++) {
        earlier_hits = fixture_stats(fixture, OFFLOAD_PHASE_DECODE).vram_hits;
        downloads = 0;
        assert_done(offload_session_truncate(session, 0));
        assert_done(offload_session_decode(session, fixture->tokens[0]));
    }
    gpu->ops = real_ops;
    const offload_model_info *info = &fixture->info;
    assert_int_equal(fixture_stats(fixture, OFFLOAD_PHASE_DECODE).vram_hits - earlier_hits,
                     info->moe_layers * info->top_k);
    assert_int_equal(downloads, info->moe_layers + 1); /* and the logits */
    offload_session_destroy(session);
}

static void weights_on_the_gpu_leave_ram_and_preloading_fills_both_tiers(void **state) {
    Fixture *fixture = start(state);
    offload_model_options options = fixture->options;
    offload_model_info cpu = {.size = sizeof cpu};
    options.device = "cpu";
    assert_done(offload_model_plan(fixture->path, &options, &cpu, NULL));
    fixture->options.preload = true;
    fixture_open(fixture);
    assert_true(fixture->info.dense_bytes < cpu.dense_bytes / 2);
    assert_int_equal(fixture->info.kv_bytes, 0);
    uint8_t tiers[256];
    uint32_t counts[3] = {0}, experts = fixture->info.moe_layers * fixture->info.experts;
    assert_done(offload_model_get_tiers(fixture->model, tiers, experts));
    for (uint32_t i = 0; i < experts; i++)
        counts[tiers[i]]++;
    assert_int_equal(counts[OFFLOAD_TIER_RAM], fixture->info.cache_slots);
    assert_true(counts[OFFLOAD_TIER_VRAM] >= fixture->info.vram_slots);
    assert_below(fixture_worst_error(fixture, 2), TOLERANCE);
}

static bool lacks_f32(WeightType type) {
    return type != TYPE_F32;
}

static void a_layer_whose_operation_has_no_kernel_stays_on_the_cpu(void **state) {
    Fixture *fixture = start(state);
    offload_model *model;
    fixture->cpu_layers = 1 << 1;
    open_and_check(fixture, 3);
    assert_int_equal(fixture->info.unsupported_layers, 1);
    assert_int_equal(fixture->info.gpu_layers, fixture->info.layers - 1);
    assert_noted("multiply_transposed has no GPU kernel");

    assert_ok(model_describe(fixture->path, &fixture->options, false, &model));
    GpuOps ops = *model->gpu->ops;
    ops.has_weight_type = lacks_f32;
    model->gpu->ops = &ops;
    assert_fails(model_plan_memories(model, model_vram_budget(model)), STATUS_UNSUPPORTED, "needs F32");
    offload_model_close(model);
}

static void the_head_stays_on_the_cpu_sooner_than_every_layer(void **state) {
    Fixture *fixture = start(state);
    fixture_fit_vram(fixture, 1, 0);
    fixture->options.vram_bytes -= 8 * KIB;
    open_and_check(fixture, 2);
    assert_true(!fixture->info.gpu_head && fixture->info.gpu_layers > 0);
}

static void too_little_vram_is_refused_unless_the_device_is_automatic(void **state) {
    Fixture *fixture = start(state);
    offload_model *model;
    fixture->options.vram_bytes = 16 * KIB;
    assert_refused(offload_model_open(fixture->path, &fixture->options, &model), OFFLOAD_NO_MEMORY,
                   "holds no layer");
    fixture->options.device = NULL;
    open_and_check(fixture, 2);
    assert_string_equal(fixture->info.device, "cpu");
    assert_noted("using the CPU");
    fixture->options.device = "cuda:99";
    assert_refused(offload_model_open(fixture->path, &fixture->options, &model), OFFLOAD_UNSUPPORTED,
                   "no GPU was found");
    fixture->options.device = "cuda:x";
    assert_refused(offload_model_open(fixture->path, &fixture->options, &model), OFFLOAD_INVALID, "cuda:N");
}

/* The GPU takes its own working memory with the first allocation and the first pin. */
static void refused_memory_shrinks_a_tier_and_loses_no_token(void **state) {
    Fixture *fixture = start(state);
    uint64_t wanted = fixture->options.vram_bytes;
    fixture->options.device = "auto";
    steer("CUDA_SIM_FAIL", "allocate:2");
    open_and_check(fixture, 3);
    assert_true(fixture->info.gpu_layers > 0 && fixture->info.vram_bytes < wanted);
    assert_noted("refused");

    steer("CUDA_SIM_FAIL", "pin:2");
    open_and_check(fixture, 12);
    assert_true(fixture->info.gpu_layers > 0 && !fixture->info.pinned_memory);
    assert_noted("could be pinned");

    static const char *const hopeless[] = {"allocate:1", "allocate:2+", "pin:1"};
    for (size_t i = 0; i < COUNT_OF(hopeless); i++) {
        steer("CUDA_SIM_FAIL", hopeless[i]);
        open_and_check(fixture, 1);
        assert_string_equal(fixture->info.device, "cpu");
        assert_noted("using the CPU");
    }
}

static void steer_by_number(const char *variable, uint64_t number) {
    char text[24];
    snprintf(text, sizeof text, "%llu", (unsigned long long)number);
    steer(variable, text);
}

/* As under WSL2. LRU swaps experts at every chance, so both kinds of slot are met in both directions. */
static void under_a_limit_on_pinning_decoding_never_waits_for_a_copy(void **state) {
    Fixture *fixture = start(state);
    fixture->pin_step = 16 * KIB;
    fixture->options.cache_slots = 3 * fixture->info.top_k;
    fixture_open(fixture);
    uint64_t limit = fixture->model->pinned.size * 3 / 4;
    steer_by_number("CUDA_SIM_PIN_LIMIT", limit);
    open_and_check(fixture, 2);
    assert_in_range(sim_counters()->pinned_bytes, limit / 3, limit - limit / 8);

    offload_session *session;
    assert_done(offload_session_create(fixture->model, NULL, &session));
    assert_done(offload_session_prefill(session, fixture->tokens, LONG_CHUNK));
    assert_done(offload_session_decode(session, fixture->tokens[LONG_CHUNK]));
    SimCounters before = *sim_counters();
    offload_stats earlier = fixture_stats(fixture, OFFLOAD_PHASE_DECODE);
    assert_true(before.blocking_copies > 0);
    for (uint32_t i = LONG_CHUNK + 1; i < LONG_CHUNK + 20; i++)
        assert_done(offload_session_decode(session, fixture->tokens[i]));
    assert_below(fixture_error(fixture, session), TOLERANCE);
    assert_true(fixture_stats(fixture, OFFLOAD_PHASE_DECODE).promotions > earlier.promotions);
    assert_int_equal(sim_counters()->blocking_copies, before.blocking_copies);
    offload_session_destroy(session);
}

static bool cancel_once_pinned(void *user) {
    (void)user;
    return sim_counters()->pinned_bytes > 64 * KIB;
}

static void pinning_can_be_cancelled(void **state) {
    Fixture *fixture = start(state);
    need_simulator();
    fixture->options.cancel = cancel_once_pinned;
    assert_ok(model_describe(fixture->path, &fixture->options, false, &fixture->model));
    fixture->model->gpu->pin_step = 16 * KIB;
    assert_fails(model_load(fixture->model), STATUS_CANCELLED, "");
    assert_int_equal(sim_counters()->pinned_bytes, 80 * KIB);
    fixture_close(fixture);
    assert_int_equal(sim_counters()->pinned_bytes, 0);
}

static void the_host_never_stands_still_and_no_kernel_loads_late(void **state) {
    Fixture *fixture = start(state);
    need_simulator();
    fixture_open(fixture);
    uint64_t idle_waits = sim_counters()->idle_waits;
    assert_below(fixture_worst_error(fixture, 8), TOLERANCE);
    assert_int_equal(sim_counters()->idle_waits, idle_waits);
    assert_int_equal(sim_counters()->lazy_loads, 0);
}

static void unified_memory_is_counted_once(void **state) {
    Fixture *fixture = start(state);
    steer("CUDA_SIM_UNIFIED", "1");
    fixture->options.vram_bytes = fixture->vram_slots = 0;
    fixture->options.cache_slots = 0;
    /* Under a sanitizer, the earlier tests leave much behind. */
    uint64_t budget = fixture->options.memory_bytes = process_peak_resident_bytes() + 512 * MIB;
    for (uint64_t wish = 0; wish <= 4 * GIB; wish += 4 * GIB) {
        fixture->options.vram_bytes = wish;
        open_and_check(fixture, 2);
        const offload_model_info *info = &fixture->info;
        uint64_t host =
            info->program_bytes + info->dense_bytes + info->kv_bytes + info->scratch_bytes + info->slot_bytes;
        assert_true(info->unified_memory && info->gpu_layers == info->layers);
        assert_in_range(info->vram_bytes, 256 * MIB, info->memory_bytes - host);
        assert_int_equal(info->memory_bytes, budget);
    }
}

static void a_gpu_that_fails_is_named_as_the_cause(void **state) {
    Fixture *fixture = start(state);
    static const char *const launches[] = {"launch:9", "launch:40", "launch:75"};
    for (size_t i = 0; i < COUNT_OF(launches); i++) {
        float errors[FIXTURE_CHUNKS + 4];
        steer("CUDA_SIM_FAIL", launches[i]);
        fixture_open(fixture);
        assert_refused(fixture_feed(fixture, 4, errors), OFFLOAD_IO_ERROR, "GPU 0 failed");
        fixture_close(fixture);
    }
}

static void without_stream_waits_the_logits_are_wrong(void **state) {
    Fixture *fixture = start(state);
    steer("CUDA_SIM_SKIP_WAITS", "1");
    fixture_open(fixture);
    assert_true(fixture_worst_error(fixture, 12) > 100 * TOLERANCE);
}

static bool cancel_once(void *polls_left) {
    return (*(int *)polls_left)-- == 0;
}

static void a_batch_on_both_devices_survives_cancels(void **state) {
    Fixture *fixture = start(state);
    fixture->options.sessions = 2;
    fixture_fit_vram(fixture, fixture->info.layers - 1, 0);
    fixture_open(fixture);
    int polls_left = -1;
    offload_session *sessions[2];
    offload_session_options watch = {.size = sizeof watch, .cancel = cancel_once, .user = &polls_left};
    for (size_t i = 0; i < 2; i++) {
        assert_done(offload_session_create(fixture->model, &watch, &sessions[i]));
        assert_done(offload_session_prefill(sessions[i], fixture->tokens, 3 + 6 * i));
    }
    for (int step = 0; step < 8; step++) {
        int32_t tokens[] = {fixture->tokens[3 + step], fixture->tokens[9 + step]};
        polls_left = 3 * step;
        assert_refused(offload_session_decode_batch(sessions, tokens, 2), OFFLOAD_CANCELLED, "");
        assert_done(offload_session_decode_batch(sessions, tokens, 2));
        assert_below(fixture_error(fixture, sessions[0]), TOLERANCE);
        assert_below(fixture_error(fixture, sessions[1]), TOLERANCE);
    }
    offload_session_destroy(sessions[0]);
    offload_session_destroy(sessions[1]);
}

static void a_saved_session_moves_between_the_devices(void **state) {
    static const char *const devices[] = {"cuda", "cpu", "cuda"};
    Fixture *fixture = start(state);
    char *saved = malloc(MIB);
    for (size_t i = 0; i < COUNT_OF(devices); i++) {
        offload_session *session;
        fixture->options.device = devices[i];
        fixture_open(fixture);
        assert_done(offload_session_create(fixture->model, NULL, &session));
        if (i > 0)
            assert_done(offload_session_restore(session, saved, MIB));
        assert_done(offload_session_prefill(session, fixture->tokens + 5 * i, 5));
        assert_below(fixture_error(fixture, session), TOLERANCE);
        assert_done(offload_session_save(session, saved, MIB));
        offload_session_destroy(session);
        fixture_close(fixture);
    }
    free(saved);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        with_fixture(a_fast_bus_takes_the_experts_and_a_slow_one_leaves_them_to_the_cpu),
        with_fixture(a_prompt_goes_by_layers_while_slots_are_evicted),
        with_fixture(cpu_moe_sends_no_expert_over),
        with_fixture(a_token_that_only_hits_comes_to_the_host_once_a_layer),
        with_fixture(weights_on_the_gpu_leave_ram_and_preloading_fills_both_tiers),
        with_fixture(a_layer_whose_operation_has_no_kernel_stays_on_the_cpu),
        with_fixture(the_head_stays_on_the_cpu_sooner_than_every_layer),
        with_fixture(too_little_vram_is_refused_unless_the_device_is_automatic),
        with_fixture(refused_memory_shrinks_a_tier_and_loses_no_token),
        with_fixture(under_a_limit_on_pinning_decoding_never_waits_for_a_copy),
        with_fixture(pinning_can_be_cancelled),
        with_fixture(the_host_never_stands_still_and_no_kernel_loads_late),
        with_fixture(unified_memory_is_counted_once),
        with_fixture(a_gpu_that_fails_is_named_as_the_cause),
        with_fixture(without_stream_waits_the_logits_are_wrong),
        with_fixture(a_batch_on_both_devices_survives_cancels),
        with_fixture(a_saved_session_moves_between_the_devices),
    };
    return run_named_tests(tests, COUNT_OF(tests), argc, argv);
}
