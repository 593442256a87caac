/* Fused operations. The self-test's bounds allow for rounded inputs, so these add tighter ones. */
#include "kernels/self_test/fused_tests.h"
#include "tests/gpu/kernels/agreement.h"
#include "tests/gpu/kernels/pipeline.h"
#include "tests/gpu/simulator/inspect.h"

/* Where the devices' last bits differ, a value may round to the next code. */
#define ONE_CODE_TOLERANCE 2e-3

static Gpu *fusing_gpu(void) {
    Gpu *gpu = test_gpu();
    gpu->fast_paths[FAST_FUSION] = true;
    return gpu;
}

static void each_row_operation_as_a_step(void **state) {
    (void)state;
    static const RowsCase shapes[] = {{1, 1, 2}, {3, 5, 6}, {2, 3, 130}, {2, 1, 2502}};
    KernelTest *const tests[] = {values_test, gate_test, norm_test, rope_test, sum_test, gated_norm_test};
    fusing_gpu();
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        for (size_t test = 0; test < COUNT_OF(tests); test++)
            assert_devices_agree(tests[test], &shapes[i], ROUNDING_TOLERANCE);
}

static void steps_see_what_earlier_ones_wrote(void **state) {
    (void)state;
    fusing_gpu();
    assert_devices_agree(fused_stream_test, (&(RowsCase){1, 1, 1090}), ROUNDING_TOLERANCE);
    assert_devices_agree(fused_stream_test, (&(RowsCase){2, 1, 2080}), ONE_CODE_TOLERANCE);
    /* Its list of parts is staged by a step of the same chain. */
    assert_devices_agree(fused_stream_test, (&(RowsCase){23, 1, 50}), ROUNDING_TOLERANCE);
    assert_devices_agree(fused_gated_norm_test, (&(RowsCase){1, 40, 32}), ONE_CODE_TOLERANCE);
}

/* The second case crosses into a new page, and the third is quantised, so their own kernel stores those. */
static void around_attention(void **state) {
    (void)state;
    fusing_gpu();
    AttentionCase test = {.shape = {.type = KV_F32, .heads = 2, .key_size = 72, .value_size = 48},
                          .group = 3,
                          .position = 300,
                          .tokens = 2};
    assert_devices_agree(fused_attention_test, &test, ONE_CODE_TOLERANCE);
    test.position = 5 * KV_PAGE_TOKENS - 1;
    assert_devices_agree(fused_attention_test, &test, ONE_CODE_TOLERANCE);
    test.shape = (KvCache){.type = KV_Q8_0, .heads = 1, .key_size = 32, .value_size = 32};
    assert_devices_agree(fused_attention_test, &test, BYTE_TOLERANCE);
}

static void experts_encode_their_inner_rows(void **state) {
    (void)state;
    fusing_gpu();
    Matrix shape = sample_shape(TYPE_Q8_0, 1, 64);
    for (uint32_t tokens = 1; tokens <= GPU_MOST_GEMV_TOKENS + 1; tokens += 2) {
        ProductCase test = {.weights = shape, .gate = shape, .tokens = tokens};
        assert_devices_agree(fused_experts_test, &test, BYTE_TOLERANCE);
    }
}

typedef enum { NOTHING_BETWEEN, STEP_BETWEEN, RESET_BETWEEN, FEWER_ROWS } Interruption;

/* In all but the first case, the held kernel must not encode for the product that follows it. */
static void interrupted_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    Interruption interruption = *(const Interruption *)setting;
    ProductCase shape = {.weights = sample_shape(TYPE_F32, 64, 32), .tokens = 2};
    Operand input = harness_product_input(harness, &shape);
    Operand inner = harness_operand(harness, harness_buffer_of(harness, NULL, 2, 64));
    Product up = {.weights = harness_matrix(harness, shape.weights), .out = inner.values};
    up.gate = up.weights;
    Product down = {.weights = harness_matrix(harness, sample_shape(TYPE_Q8_0, 9, 64))};
    down.out = harness_buffer_of(harness, NULL, interruption == FEWER_ROWS ? 1 : 2, 9);
    uint64_t launches = sim_counters ? sim_counters()->launches : 0;
    device->ops->multiply(device, &input, &up, 1);
    if (interruption == STEP_BETWEEN)
        device->ops->scale(device, inner.values, -2);
    if (interruption == RESET_BETWEEN)
        device->ops->reset_operand(device, &inner);
    device->ops->multiply(device, &inner, &down, 1);
    if (sim_counters && harness_gpu(harness))
        assert_int_equal(sim_counters()->launches - launches, interruption == NOTHING_BETWEEN ? 2 : 3);
}

static void a_held_kernel_encodes_only_what_is_final(void **state) {
    (void)state;
    fusing_gpu();
    for (Interruption interruption = NOTHING_BETWEEN; interruption <= FEWER_ROWS; interruption++)
        assert_devices_agree(interrupted_test, &interruption, ONE_CODE_TOLERANCE);
}

typedef enum { WRITE_ELSEWHERE, WRITE_BY_PRODUCT, WRITE_BY_STEP, WRITE_BY_KERNEL, WRITE_BY_COPY } InputWrite;

static void input_copy_test(Harness *harness, const void *setting) {
    enum { WIDTH = 32, EXPERTS = 8 };
    Device *device = harness_device(harness);
    Gpu *gpu = harness_gpu(harness);
    InputWrite write = *(const InputWrite *)setting;
    Operand input = harness_operand(harness, harness_buffer(harness, 1, WIDTH));
    Operand other = harness_operand(harness, harness_buffer(harness, 1, WIDTH));
    Product scores = {.weights = harness_matrix(harness, sample_shape(TYPE_F32, EXPERTS, WIDTH)),
                      .out = harness_buffer(harness, 1, EXPERTS)};
    Product shared = {.weights = harness_matrix(harness, sample_shape(TYPE_F32, WIDTH, WIDTH))};
    shared.out = write == WRITE_BY_PRODUCT ? input.values : harness_buffer(harness, 1, WIDTH);
    Buffer ranking = harness_buffer(harness, 1, 2);
    Buffer merits = {harness_memory(harness, NULL, EXPERTS * sizeof(float)), 1, EXPERTS, EXPERTS};
    float values[WIDTH];

    device->ops->multiply(device, &input, &scores, 1);
    device->ops->route(device, ranking, scores.out, merits,
                       &(Router){.experts = EXPERTS, .top_k = 1, .scale = 1});
    device->ops->download(device, values, ranking);
    device->ops->multiply(device, &other, &shared, 1);
    device->ops->sigmoid_gate(device, shared.out, other.values);
    if (write == WRITE_BY_STEP)
        device->ops->add(device, input.values, other.values, 1);
    else if (write == WRITE_BY_KERNEL)
        device->ops->clamp(device, input.values, 0.1f);
    else if (write == WRITE_BY_COPY && gpu)
        gpu->ops->copy_within(gpu, GPU_COMPUTE, input.values.memory, other.values.memory, sizeof values);
    else if (write == WRITE_BY_COPY)
        device->ops->copy(device, input.values, other.values);
    uint64_t received = gpu ? gpu->bytes_out : 0;
    device->ops->download(device, values, input.values);
    if (gpu)
        assert_int_equal(gpu->bytes_out - received, write == WRITE_ELSEWHERE ? 0 : sizeof values);
    harness_buffer_of(harness, values, 1, WIDTH);
}

static void the_routers_input_is_fetched_again_only_after_a_write(void **state) {
    (void)state;
    fusing_gpu();
    for (InputWrite write = WRITE_ELSEWHERE; write <= WRITE_BY_COPY; write++)
        assert_devices_agree(input_copy_test, &write, ROUNDING_TOLERANCE);
}

/* The uploads go round the staging ring, and fill many chains. */
static void long_chain_test(Harness *harness, const void *setting) {
    enum { WIDTH = 8000, UPLOADS = 70 };
    Device *device = harness_device(harness);
    (void)setting;
    Buffer row = harness_buffer(harness, 1, WIDTH);
    Buffer total = harness_buffer(harness, 1, WIDTH);
    for (int i = 0; i < UPLOADS; i++) {
        device->ops->upload(device, row, harness_floats(harness, WIDTH));
        device->ops->add(device, total, row, 1);
        device->ops->scale(device, total, -1);
    }
}

static void held_steps_keep_their_place_in_the_queue(void **state) {
    (void)state;
    assert_true(pipeline_sums_right(fusing_gpu(), ALL_WAITS));
    assert_devices_agree(long_chain_test, NULL, ROUNDING_TOLERANCE);
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(each_row_operation_as_a_step),
    cmocka_unit_test(steps_see_what_earlier_ones_wrote),
    cmocka_unit_test(around_attention),
    cmocka_unit_test(experts_encode_their_inner_rows),
    cmocka_unit_test(a_held_kernel_encodes_only_what_is_final),
    cmocka_unit_test(the_routers_input_is_fetched_again_only_after_a_write),
    cmocka_unit_test(held_steps_keep_their_place_in_the_queue),
};
const Suite fusion_suite = {TESTS, COUNT_OF(TESTS)};
