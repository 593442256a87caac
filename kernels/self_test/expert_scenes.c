/* Scenes of matrix products and of routing. */
#include <math.h>

#include "kernels/self_test/scenes.h"

/* Sampled weights are small, by a factor that depends on their type. A product of the first rows shows that
 * factor, so that inputs can be scaled to give outputs near 1, which a bias and an activation then act on. */
static float input_scale(Twin *twin, Matrix shape) {
    shape.rows = 1;
    matrix_place(&shape, twin_host_memory(twin, matrix_bytes(&shape)));
    sample_weights(&(uint64_t){1}, &shape);
    float *row = twin_host_memory(twin, shape.columns * sizeof *row);
    matrix_decode_row(&shape, 0, row);
    double squares = 0;
    for (size_t i = 0; i < shape.columns; i++)
        squares += (double)row[i] * row[i];
    return squares > 0 ? (float)(1 / sqrt(squares)) : 1;
}

void product_scene(Twin *twin, const void *setting) {
    Device *device = twin_device(twin);
    const ProductCase *test = setting;
    bool gated = test->gate.rows > 0;
    size_t count = (size_t)test->tokens * test->weights.columns;
    float *values = twin_floats(twin, count);
    float scale = input_scale(twin, gated ? test->gate : test->weights);
    for (size_t i = 0; i < count; i++)
        values[i] *= scale;
    Operand input = twin_operand(twin, twin_buffer_of(twin, values, test->tokens, test->weights.columns));

    Product product = {.weights = twin_matrix(twin, test->weights), .activation = test->activation};
    if (gated)
        product.gate = twin_matrix(twin, test->gate);
    if (test->biased)
        product.bias = twin_bias(twin, product.weights);
    if (test->biased && gated)
        product.gate_bias = twin_bias(twin, product.gate);
    if (test->listed) {
        uint32_t *rows = twin_host_memory(twin, test->tokens * sizeof *rows);
        for (uint32_t i = 0; i < test->tokens; i++)
            rows[i] = test->tokens - 1 - i;
        product.input_rows = rows;
        product.factors = gated ? NULL : twin_floats(twin, test->tokens);
    }
    product.out = twin_buffer_of(twin, NULL, test->tokens, product.weights->rows);
    twin_start_clock(twin);
    device->ops->multiply(device, &input, &product, 1);
}

/* Few distinct logits, so that there are ties, and none that rounding could reorder. */
static Buffer coarse_logits(Twin *twin, const RoutingCase *test) {
    size_t experts = test->router.experts;
    float *values = twin_host_memory(twin, test->tokens * experts * sizeof *values);
    for (size_t i = 0; i < test->tokens * experts; i++)
        values[i] = (float)twin_random(twin, 40) / 8 - 2;
    if (test->damage != 0)
        values[(test->tokens - 1) * experts] = test->damage;
    return twin_buffer_of(twin, values, test->tokens, experts);
}

/* Ids are compared as values, so under a small tolerance one that differs stands out. */
void routing_scene(Twin *twin, const void *setting) {
    static const uint16_t any_table[1];
    Device *device = twin_device(twin);
    const RoutingCase *test = setting;
    Router router = test->router;
    router.bias = test->has_bias ? twin_floats(twin, router.experts) : NULL;
    router.expert_scales = test->has_scales ? twin_floats(twin, router.experts) : NULL;
    router.table = test->has_table ? any_table : NULL;
    size_t columns = 2 * (size_t)test->ranked;
    float *ids = twin_host_memory(twin, test->tokens * columns * sizeof *ids);
    for (size_t i = 0; i < test->tokens * columns; i++)
        ids[i] = (float)twin_random(twin, router.experts);
    Buffer ranking = twin_buffer_of(twin, ids, test->tokens, columns);
    Buffer logits = coarse_logits(twin, test);
    Buffer merits = logits;
    merits.memory = twin_memory(twin, NULL, (size_t)logits.rows * logits.stride * sizeof(float));
    twin_start_clock(twin);
    device->ops->route(device, ranking, logits, merits, &router);
}
