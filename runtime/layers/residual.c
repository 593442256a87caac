#include "runtime/layers/residual.h"

typedef struct {
    Layer layer;
    const Norm *norm;
    const Layer *inner;
    float scale;
} Residual;

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer stream) {
    const Residual *residual = (const Residual *)layer;
    Buffer normed = pass_buffer(pass, in.rows, in.columns);
    Buffer change = pass_buffer(pass, in.rows, in.columns);
    norm_apply(residual->norm, pass, in, normed);
    TRY(layer_run(residual->inner, pass, normed, change));
    if (!pass_is_measuring(pass))
        pass->device->ops->add(pass->device, stream, change, residual->scale);
    return STATUS_OK;
}

const Layer *residual_create(Builder *builder, const Norm *norm, const Layer *inner, float scale) {
    Residual *residual = builder_allocate(builder, sizeof *residual);
    if (!residual)
        return NULL;
    *residual = (Residual){{.forward = forward}, norm, inner, scale};
    return &residual->layer;
}
