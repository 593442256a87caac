/* Making a buffer copies to the GPU, which launches whatever it has held back. So each test makes all its
 * buffers before its first operation. */
#include "kernels/self_test/fused_tests.h"

#include <math.h>

enum {
    CODE_BLOCK = 32, /* of Q8_0 */
    READER_ROWS = 40,
    SUMMED_PARTS = 3,
    ROTATED_VALUES = 64,
    ROUTER_COLUMNS = 320, /* more than a block has threads */
    TESTED_EXPERTS = 3,
    INNER_WIDTH = 96,
};

/* A quantised product that shows how some rows were encoded. */
typedef struct {
    Operand input;
    Product product; /* has no weights if the rows are too ragged to be encoded */
} EncodingReader;

static EncodingReader make_reader(Harness *harness, Buffer values) {
    EncodingReader reader = {.input = harness_operand(harness, values)};
    if (values.columns % CODE_BLOCK != 0)
        return reader;
    reader.product.weights = harness_matrix(harness, sample_shape(TYPE_Q8_0, READER_ROWS, values.columns));
    reader.product.out = harness_buffer_of(harness, NULL, values.rows, READER_ROWS);
    return reader;
}

static void run_reader(Device *device, const EncodingReader *reader) {
    if (reader->product.weights)
        device->ops->multiply(device, &reader->input, &reader->product, 1);
}

void fused_stream_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const RowsCase *shape = setting;
    uint32_t tokens = shape->tokens;
    uint32_t width = shape->size;
    uint32_t *part_rows = harness_host_memory(harness, (size_t)tokens * SUMMED_PARTS * sizeof *part_rows);
    for (uint32_t i = 0; i < tokens * SUMMED_PARTS; i++)
        part_rows[i] = tokens * SUMMED_PARTS - 1 - i;
    Buffer parts = harness_buffer(harness, (size_t)tokens * SUMMED_PARTS, width);
    const float *from_cpu = harness_floats(harness, width);
    Buffer sum = harness_buffer_of(harness, NULL, tokens, width);
    Buffer gates = harness_buffer(harness, tokens, 1);
    Buffer stream = harness_buffer(harness, tokens, width);
    Buffer copy = harness_buffer_of(harness, NULL, tokens, width);
    Buffer weight = harness_buffer(harness, 1, width);
    Buffer normed = harness_buffer_of(harness, NULL, tokens, width);
    EncodingReader reader = make_reader(harness, normed);

    device->ops->upload(device, buffer_rows(parts, 1, 1), from_cpu);
    device->ops->sum_rows(device, sum, parts, part_rows, SUMMED_PARTS);
    device->ops->sigmoid_gate(device, sum, gates);
    device->ops->add(device, stream, sum, 0.5f);
    device->ops->scale(device, stream, 3);
    device->ops->copy(device, copy, stream);
    device->ops->rms_norm(device, normed, copy, weight, 0.01f);
    run_reader(device, &reader);
}

void fused_gated_norm_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const RowsCase *shape = setting;
    for (NormGate gate = NORM_GATE_SIGMOID; gate <= NORM_GATE_SILU_FIRST; gate++) {
        Buffer answers = harness_buffer(harness, shape->tokens, (size_t)shape->runs * shape->size);
        Buffer gates = harness_buffer(harness, shape->tokens, answers.columns);
        Buffer weight = harness_buffer(harness, 1, shape->size);
        EncodingReader reader = make_reader(harness, answers);
        device->ops->recurrent->gated_norm(device, answers, weight, 0.01f, gates, gate);
        run_reader(device, &reader);
    }
}

/* A long context hides the newest token, so a second call attends to little else. */
void fused_attention_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const AttentionCase *test = setting;
    const KvCache *cache = harness_filled_cache(harness, test->shape, test->position + test->tokens, false);
    size_t heads = (size_t)cache->heads * test->group;
    Buffer queries = harness_buffer(harness, test->tokens, heads * cache->key_size);
    Buffer keys = harness_buffer(harness, test->tokens, (size_t)cache->heads * cache->key_size);
    Buffer values = harness_buffer(harness, test->tokens, (size_t)cache->heads * cache->value_size);
    Buffer weight = harness_buffer(harness, 1, cache->key_size);
    Buffer angles = harness_buffer(harness, test->tokens, min_u64(cache->key_size / 2 * 2, ROTATED_VALUES));
    Buffer out = harness_buffer_of(harness, NULL, test->tokens, heads * cache->value_size);
    Buffer nearby = harness_buffer_of(harness, NULL, test->tokens, out.columns);
    EncodingReader reader = make_reader(harness, out);
    AttentionSpan span = {
        .position = test->position, .window = test->window, .scale = 6 / sqrtf((float)cache->key_size)};

    device->ops->rms_norm(device, queries, queries, weight, 0.01f);
    device->ops->rms_norm(device, keys, keys, weight, 0.01f);
    device->ops->rope(device, queries, cache->key_size, angles, ROPE_HALVES);
    device->ops->rope(device, keys, cache->key_size, angles, ROPE_NEIGHBOURS);
    device->ops->kv_store(device, cache, test->position, keys, values);
    device->ops->attend(device, out, queries, cache, span);
    run_reader(device, &reader);
    /* A calibrated cache takes no window, and no fused step stores its rows. */
    if (cache->calibrated)
        return;
    span.window = 2;
    device->ops->attend(device, nearby, queries, cache, span);
}

/* Returns values that are -step, 0 or step. Their products are exact, so rounding cannot reorder experts. */
static float *coarse_values(Harness *harness, size_t count, float step) {
    float *values = harness_host_memory(harness, count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = step * ((float)harness_random(harness, 3) - 1);
    return values;
}

/* Makes what a download gave part of the comparison. */
static void compare_download(Harness *harness, const float *values, Buffer from) {
    harness_buffer_of(harness, values, from.rows, from.columns);
}

void fused_routing_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const RoutingCase *test = setting;
    Router router = test->router;
    router.bias = test->has_bias ? harness_floats(harness, router.experts) : NULL;
    router.expert_scales = test->has_scales ? harness_floats(harness, router.experts) : NULL;
    router.table = NULL;
    Matrix weights = {.type = TYPE_F32, .rows = router.experts, .columns = ROUTER_COLUMNS};
    const float *weight_values = coarse_values(harness, (size_t)weights.rows * weights.columns, 1.0f / 16);
    matrix_place(&weights, (const uint8_t *)harness_memory(harness, weight_values, matrix_bytes(&weights)));
    size_t count = (size_t)test->tokens * ROUTER_COLUMNS;
    Operand input = harness_operand(
        harness, harness_buffer_of(harness, coarse_values(harness, count, 1), test->tokens, ROUTER_COLUMNS));
    Buffer logits = harness_buffer_of(harness, NULL, test->tokens, router.experts);
    Buffer merits = logits;
    merits.memory = harness_memory(harness, NULL, (size_t)logits.rows * logits.stride * sizeof(float));
    Buffer ranking = harness_buffer_of(harness, NULL, test->tokens, 2 * (size_t)test->ranked);
    float *choice = harness_host_memory(harness, (size_t)ranking.rows * ranking.columns * sizeof(float));
    float *before = harness_host_memory(harness, count * sizeof(float));
    float *after = harness_host_memory(harness, count * sizeof(float));

    device->ops->scale(device, input.values, -1);
    device->ops->multiply(device, &input, &(Product){.weights = &weights, .out = logits}, 1);
    device->ops->route(device, ranking, logits, merits, &router);
    device->ops->download(device, choice, ranking);
    device->ops->download(device, before, input.values);
    device->ops->sigmoid_gate(device, input.values, input.values);
    device->ops->download(device, after, input.values);
    compare_download(harness, choice, ranking);
    compare_download(harness, before, input.values);
    compare_download(harness, after, input.values);
}

static Matrix with_rows(Matrix shape, uint32_t rows) {
    shape.rows = rows;
    shape.scaling.skipped_rows = 0;
    return shape;
}

/* The experts' rows are not in order, and leave a gap. The second round shows that the first left its
 * counters at zero. */
void fused_experts_test(Harness *harness, const void *setting) {
    static const uint32_t places[TESTED_EXPERTS] = {3, 0, 1};
    Device *device = harness_device(harness);
    const ProductCase *test = setting;
    Operand input = harness_product_input(harness, test);
    Buffer inner_values =
        harness_buffer_of(harness, NULL, (size_t)(TESTED_EXPERTS + 1) * test->tokens, INNER_WIDTH);
    Operand inner = harness_operand(harness, inner_values);
    Product ups[TESTED_EXPERTS];
    Product downs[TESTED_EXPERTS];
    for (size_t i = 0; i < TESTED_EXPERTS; i++) {
        uint32_t first = places[i] * test->tokens;
        ups[i] =
            (Product){.activation = test->activation, .out = buffer_rows(inner_values, first, test->tokens)};
        ups[i].weights = harness_matrix(harness, with_rows(test->weights, INNER_WIDTH));
        if (test->gate.rows > 0)
            ups[i].gate = harness_matrix(harness, with_rows(test->gate, INNER_WIDTH));
        downs[i] = (Product){.first_row = first};
        downs[i].weights = harness_matrix(harness, sample_shape(TYPE_Q8_0, READER_ROWS, INNER_WIDTH));
        downs[i].out = harness_buffer_of(harness, NULL, test->tokens, READER_ROWS);
    }
    for (int round = 0; round < 2; round++) {
        device->ops->scale(device, input.values, -1);
        device->ops->reset_operand(device, &input);
        device->ops->reset_operand(device, &inner);
        device->ops->multiply(device, &input, ups, TESTED_EXPERTS);
        device->ops->multiply(device, &inner, downs, TESTED_EXPERTS);
    }
}
