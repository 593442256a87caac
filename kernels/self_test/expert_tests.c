/* Tests of matrix products and of routing. */
#include <math.h>

#include "kernels/self_test/kernel_tests.h"

/* Sampled weights are small, by a factor that depends on their type. A product of the first rows shows that
 * factor, so that inputs can be scaled to give outputs near 1, which a bias and an activation then act on. */
static float input_scale(Harness *harness, Matrix shape) {
    shape.rows = 1;
    matrix_place(&shape, harness_host_memory(harness, matrix_bytes(&shape)));
    sample_weights(&(uint64_t){1}, &shape);
    float *row = harness_host_memory(harness, shape.columns * sizeof *row);
    matrix_decode_row(&shape, 0, row);
    double squares = 0;
    for (size_t i = 0; i < shape.columns; i++)
        squares += (double)row[i] * row[i];
    return squares > 0 ? (float)(1 / sqrt(squares)) : 1;
}

Operand harness_product_input(Harness *harness, const ProductCase *test) {
    size_t count = (size_t)test->tokens * test->weights.columns;
    float *values = harness_floats(harness, count);
    float scale = input_scale(harness, test->gate.rows > 0 ? test->gate : test->weights);
    for (size_t i = 0; i < count; i++)
        values[i] *= scale;
    return harness_operand(harness, harness_buffer_of(harness, values, test->tokens, test->weights.columns));
}

void product_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const ProductCase *test = setting;
    bool gated = test->gate.rows > 0;
    Operand input = harness_product_input(harness, test);
    Product product = {.weights = harness_matrix(harness, test->weights), .activation = test->activation};
    if (gated)
        product.gate = harness_matrix(harness, test->gate);
    if (test->biased)
        product.bias = harness_bias(harness, product.weights);
    if (test->biased && gated)
        product.gate_bias = harness_bias(harness, product.gate);
    if (test->listed) {
        uint32_t *rows = harness_host_memory(harness, test->tokens * sizeof *rows);
        for (uint32_t i = 0; i < test->tokens; i++)
            rows[i] = test->tokens - 1 - i;
        product.input_rows = rows;
        bool activated = gated || test->activation.function == ACTIVATION_RELU;
        product.factors = activated ? NULL : harness_floats(harness, test->tokens);
    }
    product.out = harness_buffer_of(harness, NULL, test->tokens, product.weights->rows);
    harness_start_clock(harness);
    device->ops->multiply(device, &input, &product, 1);
}

/* The logits take few distinct values, so that there are ties, and no near ties that rounding could
 * reorder. */
static Buffer coarse_logits(Harness *harness, const RoutingCase *test) {
    size_t experts = test->router.experts;
    float *values = harness_host_memory(harness, test->tokens * experts * sizeof *values);
    for (size_t i = 0; i < test->tokens * experts; i++)
        values[i] = (float)harness_random(harness, 40) / 8 - 2;
    if (test->damage != 0)
        values[(test->tokens - 1) * experts] = test->damage;
    return harness_buffer_of(harness, values, test->tokens, experts);
}

/* Ids are compared as values, so under a small tolerance one that differs stands out. */
void routing_test(Harness *harness, const void *setting) {
    static const uint16_t any_table[1];
    Device *device = harness_device(harness);
    const RoutingCase *test = setting;
    Router router = test->router;
    router.bias = test->has_bias ? harness_floats(harness, router.experts) : NULL;
    router.expert_scales = test->has_scales ? harness_floats(harness, router.experts) : NULL;
    router.table = test->has_table ? any_table : NULL;
    size_t columns = 2 * (size_t)test->ranked;
    float *ids = harness_host_memory(harness, test->tokens * columns * sizeof *ids);
    for (size_t i = 0; i < test->tokens * columns; i++)
        ids[i] = (float)harness_random(harness, router.experts);
    Buffer ranking = harness_buffer_of(harness, ids, test->tokens, columns);
    Buffer logits = coarse_logits(harness, test);
    Buffer merits = logits;
    merits.memory = harness_memory(harness, NULL, (size_t)logits.rows * logits.stride * sizeof(float));
    harness_start_clock(harness);
    device->ops->route(device, ranking, logits, merits, &router);
}
