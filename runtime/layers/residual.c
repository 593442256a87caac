#include "runtime/layers/residual.h"

typedef struct {
    Layer layer;
    const Norm *before, *after;
    const Layer *inner;
} Sandwich;

static Buffer take_normed(const Sandwich *sandwich, Scratch *scratch, Buffer in) {
    return sandwich->before ? scratch_buffer(scratch, in.rows, in.columns) : in;
}

static void measure_sandwich(const Layer *layer, Scratch *scratch, Buffer in) {
    const Sandwich *sandwich = (const Sandwich *)layer;
    layer_measure(sandwich->inner, scratch, take_normed(sandwich, scratch, in));
}

static Status run_sandwich(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const Sandwich *sandwich = (const Sandwich *)layer;
    Buffer normed = take_normed(sandwich, &pass->scratch, in);
    if (sandwich->before)
        norm_apply(sandwich->before, pass, in, normed);
    TRY(layer_run(sandwich->inner, pass, normed, out));
    if (sandwich->after)
        norm_apply(sandwich->after, pass, out, out);
    return STATUS_OK;
}

const Layer *sandwich_create(NetworkBuilder *builder, const Norm *before, const Layer *inner,
                             const Norm *after) {
    if (!before && !after)
        return inner;
    Sandwich *sandwich = builder_allocate(builder, sizeof *sandwich);
    if (!sandwich)
        return NULL;
    *sandwich = (Sandwich){.layer = {.forward = run_sandwich, .measure = measure_sandwich},
                           .before = before,
                           .after = after,
                           .inner = inner};
    return &sandwich->layer;
}

typedef struct {
    Layer layer;
    const Layer *inner;
    float scale;
} Residual;

static void measure_residual(const Layer *layer, Scratch *scratch, Buffer in) {
    scratch_buffer(scratch, in.rows, in.columns);
    layer_measure(((const Residual *)layer)->inner, scratch, in);
}

static Status run_residual(const Layer *layer, Pass *pass, Buffer in, Buffer stream) {
    const Residual *residual = (const Residual *)layer;
    Buffer change = scratch_buffer(&pass->scratch, in.rows, in.columns);
    TRY(layer_run(residual->inner, pass, in, change));
    pass->device->ops->add(pass->device, stream, change, residual->scale);
    return STATUS_OK;
}

const Layer *residual_create(NetworkBuilder *builder, const Norm *norm, const Layer *inner, float scale) {
    Residual *residual = builder_allocate(builder, sizeof *residual);
    if (!residual)
        return NULL;
    *residual = (Residual){.layer = {.forward = run_residual, .measure = measure_residual},
                           .inner = sandwich_create(builder, norm, inner, NULL),
                           .scale = scale};
    return &residual->layer;
}

typedef struct {
    Layer layer;
    const float *factor;
} Rescale;

static Status run_rescale(const Layer *layer, Pass *pass, Buffer in, Buffer stream) {
    (void)in;
    pass->device->ops->scale(pass->device, stream, *((const Rescale *)layer)->factor);
    return STATUS_OK;
}

const Layer *rescale_create(NetworkBuilder *builder, const char *names) {
    Rescale *rescale = builder_allocate(builder, sizeof *rescale);
    if (!rescale)
        return NULL;
    rescale->layer.forward = run_rescale;
    weights_host_vector(builder, names, 1, &rescale->factor);
    return &rescale->layer;
}
