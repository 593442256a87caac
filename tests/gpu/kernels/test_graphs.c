/* Recorded tokens: the slot table, the mailbox, and graphs. */
#include <math.h>

#include "kernels/self_test/graph_tests.h"
#include "tests/gpu/kernels/agreement.h"
#include "tests/gpu/simulator/inspect.h"

/* These layers take three graphs. */
enum { LAYERS = 18 };

static Gpu *recording_gpu(bool graphs, bool fusion) {
    Gpu *gpu = test_gpu();
    gpu->fast_paths[FAST_GRAPHS] = graphs;
    gpu->fast_paths[FAST_FUSION] = fusion;
    assert_ok(gpu->graph->reserve(gpu, GRAPH_TEST_LAUNCHES));
    return gpu;
}

static GraphCase small_case(WeightType type, uint32_t layers, uint32_t tokens) {
    Matrix shape = sample_shape(type, 1, 64);
    return (GraphCase){
        .up = {.weights = shape, .gate = shape, .biased = true}, .layers = layers, .tokens = tokens};
}

static void tokens_run_with_and_without_graphs_and_fusion(void **state) {
    (void)state;
    GraphCase test = small_case(TYPE_Q8_0, LAYERS, 4);
    for (int way = 0; way < 4; way++) {
        recording_gpu(way & 1, way & 2);
        assert_devices_agree(graph_test, &test, BYTE_TOLERANCE);
    }
}

static void experts_of_floats_of_several_planes_and_without_a_gate(void **state) {
    (void)state;
    recording_gpu(true, true);
    GraphCase test = small_case(TYPE_F16, 3, 1);
    assert_devices_agree(graph_test, &test, BYTE_TOLERANCE);
    test = small_case(TYPE_AFFINE4, 3, 1);
    assert_devices_agree(graph_test, &test, BYTE_TOLERANCE);
    test.up = (ProductCase){.weights = test.up.weights, .activation.function = ACTIVATION_RELU};
    assert_devices_agree(graph_test, &test, BYTE_TOLERANCE);
}

static void a_lost_token_is_reported_and_can_be_repeated(void **state) {
    (void)state;
    GraphCase test = small_case(TYPE_Q8_0, 11, 1);
    for (int graphs = 0; graphs < 2; graphs++) {
        recording_gpu(graphs, true);
        for (test.loss = LOSE_BY_SILENCE; test.loss <= LOSE_BY_EARLY_END; test.loss++)
            assert_devices_agree(graph_test, &test, BYTE_TOLERANCE);
    }
}

static void the_next_token_updates_only_what_has_changed(void **state) {
    (void)state;
    recording_gpu(true, true);
    GraphCase test = small_case(TYPE_Q8_0, LAYERS, 2);
    assert_devices_agree(graph_test, &test, BYTE_TOLERANCE);
    if (!sim_counters)
        return;
    assert_int_equal(sim_counters()->graph_builds, 3);
    assert_int_equal(sim_counters()->graph_launches, 2 * 3);
    assert_int_equal(sim_counters()->graph_updates, 1);
}

typedef struct {
    Gpu *gpu;
    Buffer rows;
} RecordingRig;

static RecordingRig make_rig(uint32_t rows, uint32_t columns) {
    RecordingRig rig = {recording_gpu(true, true), {NULL, rows, columns, columns}};
    assert_ok(rig.gpu->ops->allocate(rig.gpu, sizeof(float) * rows * columns, &rig.rows.memory));
    return rig;
}

static bool launch_and_end(Gpu *gpu) {
    bool launched = gpu->graph->launch(gpu);
    bool completed;
    assert_ok(gpu->graph->end(gpu, &completed));
    assert_int_equal(completed, launched);
    return launched;
}

/* In each case the doubling must not run. */
static void what_cannot_be_recorded_runs_nothing(void **state) {
    (void)state;
    enum { BY_MARK, BY_WAIT, BY_COPY, BY_LAUNCHES, BY_UPLOADS, BY_NOTHING, ROWS = 5, COLUMNS = 1 << 17 };
    static float values[ROWS][COLUMNS];
    RecordingRig rig = make_rig(ROWS, COLUMNS);
    Gpu *gpu = rig.gpu;
    Device *device = &gpu->device;
    Buffer x = buffer_columns(buffer_rows(rig.rows, 0, 1), 0, 1);
    float value = 1;
    device->ops->upload(device, x, &value);
    for (int way = BY_MARK; way <= BY_NOTHING; way++) {
        gpu->graph->begin(gpu);
        device->ops->scale(device, x, 2);
        if (way == BY_MARK)
            gpu->ops->mark(gpu, GPU_COMPUTE);
        if (way == BY_WAIT)
            assert_ok(device->ops->wait(device));
        if (way == BY_COPY)
            gpu->ops->copy_in(gpu, GPU_COMPUTE, x.memory, values, sizeof value);
        for (int i = 0; way == BY_LAUNCHES && i < GRAPH_TEST_LAUNCHES; i++)
            device->ops->clamp(device, x, 100);
        if (way == BY_UPLOADS)
            device->ops->upload(device, rig.rows, values[0]);
        assert_int_equal(launch_and_end(gpu), way == BY_NOTHING);
        device->ops->download(device, &value, x);
        assert_true(value == (way == BY_NOTHING ? 2 : 1));
    }
    gpu->ops->release(gpu, rig.rows.memory);
}

static void a_dropped_recording_does_not_count_as_having_sent_a_bias(void **state) {
    (void)state;
    static const float bias[4] = {0, 0, 1, 0};
    RecordingRig rig = make_rig(3, COUNT_OF(bias));
    Gpu *gpu = rig.gpu;
    Device *device = &gpu->device;
    Router router = {
        .experts = COUNT_OF(bias), .top_k = 1, .scale = 1, .scoring = SCORE_SIGMOID, .bias = bias};
    Buffer logits = buffer_rows(rig.rows, 0, 1);
    Buffer ranking = buffer_columns(buffer_rows(rig.rows, 1, 1), 0, 2);
    float chosen[2];
    device->ops->upload(device, logits, (float[COUNT_OF(bias)]){0});
    gpu->graph->begin(gpu);
    device->ops->route(device, ranking, logits, buffer_rows(rig.rows, 2, 1), &router);
    device->ops->download(device, chosen, ranking);
    assert_true(isnan(chosen[0]));
    assert_false(launch_and_end(gpu));
    device->ops->route(device, ranking, logits, buffer_rows(rig.rows, 2, 1), &router);
    device->ops->download(device, chosen, ranking);
    assert_true(chosen[0] == 2);
    gpu->ops->release(gpu, rig.rows.memory);
}

/* The table is never read, so it may hold anything. The download shows that ordinary operations follow the
 * token.
 */
static void a_damaged_ranking_gives_nan_and_waits_for_nobody(void **state) {
    (void)state;
    enum { WIDTH = 8 };
    static const float ids[] = {NAN, 4, -1};
    RecordingRig rig = make_rig(32, WIDTH);
    Gpu *gpu = rig.gpu;
    Matrix weights = {.type = TYPE_F32, .rows = WIDTH, .columns = WIDTH};
    matrix_place(&weights, (const uint8_t *)rig.rows.memory);
    Operand row = {buffer_rows(rig.rows, 9, 1), buffer_rows(rig.rows, 16, 1).memory};
    SlotExperts experts = {.ranking = buffer_columns(buffer_rows(rig.rows, 8, 1), 0, 2),
                           .top_k = 1,
                           .experts = 4,
                           .table = rig.rows.memory,
                           .up = &weights,
                           .gate = &weights,
                           .down = &weights,
                           .slot = rig.rows.memory,
                           .input = row,
                           .inner = row,
                           .outputs = row.values};
    for (size_t i = 0; i < COUNT_OF(ids); i++) {
        float sum[WIDTH] = {0};
        LayerPost post = {0};
        bool completed;
        gpu->device.ops->upload(&gpu->device, row.values, sum);
        gpu->graph->begin(gpu);
        gpu->device.ops->upload(&gpu->device, experts.ranking, (float[]){ids[i], 1});
        gpu->graph->start_experts(gpu, &experts);
        gpu->graph->sum_experts(gpu, row.values);
        assert_true(gpu->graph->launch(gpu) && gpu->graph->await_layer(gpu, &post));
        assert_memory_equal(post.ranking, &ids[i], sizeof(float));
        assert_true(post.missed == 0 && !post.input);
        assert_false(gpu->graph->await_layer(gpu, &post));
        gpu->device.ops->download(&gpu->device, sum, row.values);
        assert_ok(gpu->graph->end(gpu, &completed));
        assert_true(completed && isnan(sum[WIDTH - 1]));
    }
    gpu->ops->release(gpu, rig.rows.memory);
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(tokens_run_with_and_without_graphs_and_fusion),
    cmocka_unit_test(experts_of_floats_of_several_planes_and_without_a_gate),
    cmocka_unit_test(a_lost_token_is_reported_and_can_be_repeated),
    cmocka_unit_test(the_next_token_updates_only_what_has_changed),
    cmocka_unit_test(what_cannot_be_recorded_runs_nothing),
    cmocka_unit_test(a_dropped_recording_does_not_count_as_having_sent_a_bias),
    cmocka_unit_test(a_damaged_ranking_gives_nan_and_waits_for_nobody),
};
const Suite graph_suite = {TESTS, COUNT_OF(TESTS)};
