/* The modelled machine's clocks during a recorded token, against times that can be worked out by hand. */
#include "kernels/gpu_graph.h"
#include "tests/gpu/model/machine.h"
#include "tests/unit/support.h"

enum { LAYERS = 20, WIDTH = 1024 };

#define EXPERT_SECONDS 3e-3
#define HOST_SECONDS 10e-3
#define ALL_LATENCIES 1e-3

/* Each layer chooses expert 0, and every `miss_step`th has no slot for it. Returns the token's time. */
static double run_token(Gpu *gpu, DeviceMemory *vram, uint32_t miss_step) {
    Matrix weights = {.type = TYPE_F32, .rows = WIDTH, .columns = WIDTH};
    matrix_place(&weights, (const uint8_t *)vram);
    modelled.constants.vram_rate = 3 * (double)matrix_bytes(&weights) / EXPERT_SECONDS;
    Operand row = {{vram, 1, WIDTH, WIDTH}, vram};
    SlotExperts experts = {.ranking = {vram, 1, 2, 2},
                           .top_k = 1,
                           .experts = 1,
                           .up = &weights,
                           .gate = &weights,
                           .down = &weights,
                           .slot = vram,
                           .input = row,
                           .inner = row,
                           .outputs = row.values};
    for (uint32_t layer = 0; layer < LAYERS; layer++)
        slot_table_set(gpu, vram, layer, (const void *[]){(layer + 1) % miss_step == 0 ? NULL : vram}, 1);
    assert_ok(gpu->device.ops->wait(&gpu->device));
    modelled.counters = (MachineCounters){0};
    double start = modelled.now;
    gpu->graph->begin(gpu);
    for (uint32_t layer = 0; layer < LAYERS; layer++) {
        experts.table = (const DeviceMemory *)((const void **)vram + layer);
        gpu->graph->start_experts(gpu, &experts);
        gpu->graph->sum_experts(gpu, row.values);
    }
    assert_true(gpu->graph->launch(gpu));
    for (uint32_t layer = 0; layer < LAYERS; layer++) {
        static const float answer[WIDTH];
        LayerPost post;
        assert_true(gpu->graph->await_layer(gpu, &post));
        assert_int_equal(post.missed, (layer + 1) % miss_step == 0);
        if (post.missed) {
            modelled.now += HOST_SECONDS;
            gpu->graph->answer(gpu, answer);
        }
    }
    bool completed;
    assert_ok(gpu->graph->end(gpu, &completed));
    assert_true(completed);
    assert_int_equal(modelled.counters.host_syncs, 1);
    assert_int_equal(modelled.counters.kernels, 3 * LAYERS + 1);
    return modelled.now - start;
}

static void assert_lasts(double seconds, double least) {
    assert_true(seconds >= least && seconds < least + ALL_LATENCIES);
}

static void the_gpu_waits_for_the_host_only_after_a_miss(void **state) {
    (void)state;
    modelled.constants = (MachineConstants){.vram_rate = 1e12,
                                            .bus_rate = 1e12,
                                            .launch = 1e-6,
                                            .shortest_kernel = 1e-6,
                                            .start_latency = 1e-6,
                                            .wake = 1e-6};
    Gpu *gpu;
    DeviceMemory *vram;
    assert_ok(gpu_open(0, &gpu));
    assert_ok(gpu->ops->allocate(gpu, sizeof(float[WIDTH][WIDTH]), &vram));
    assert_ok(gpu->graph->reserve(gpu, 4 * LAYERS));
    gpu->fast_paths[FAST_FUSION] = true;
    for (int graphs = 0; graphs < 2; graphs++) {
        gpu->fast_paths[FAST_GRAPHS] = graphs;
        assert_lasts(run_token(gpu, vram, LAYERS + 1), LAYERS * EXPERT_SECONDS);
        assert_lasts(run_token(gpu, vram, 4), 15 * EXPERT_SECONDS + 5 * HOST_SECONDS);
        /* Only the table differs between the two tokens, so the second just launches its three graphs. */
        assert_int_equal(modelled.counters.graph_calls, graphs ? 3 : 0);
    }
    gpu->ops->release(gpu, vram);
    gpu->device.ops->destroy(&gpu->device);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_gpu_waits_for_the_host_only_after_a_miss)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
