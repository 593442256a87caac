/* A resident matrix, with its bias if the model has one. */
#ifndef RUNTIME_LAYERS_LINEAR_H
#define RUNTIME_LAYERS_LINEAR_H

#include "runtime/builder/builder.h"

typedef struct {
    Matrix weights;
    Buffer bias;
} Linear;

static inline void linear_init(Linear *linear, NetworkBuilder *builder, const char *names, uint32_t rows,
                               uint32_t columns) {
    weights_matrix(builder, names, rows, columns, &linear->weights);
    weights_bias(builder, names, rows, &linear->bias);
}

static inline Product linear_product(const Linear *linear, Buffer out) {
    return (Product){.weights = &linear->weights, .bias = linear->bias, .out = out};
}

static inline void linear_apply(const Linear *linear, Pass *pass, const Operand *input, Buffer out) {
    Product product = linear_product(linear, out);
    pass->device->ops->multiply(pass->device, input, &product, 1);
}

#endif
