#include "runtime/layers/norm.h"

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    norm_apply((const Norm *)layer, pass, in, out);
    return STATUS_OK;
}

static void map_weight(const void *context, const Matrix *stored, void *to) {
    const Norm *norm = context;
    float *weight = to;
    matrix_decode_row(stored, 0, weight);
    for (size_t i = 0; i < stored->columns; i++)
        weight[i] = norm->factor * weight[i] + norm->offset;
}

const Norm *norm_create_mapped(NetworkBuilder *builder, const char *names, uint32_t width, float epsilon,
                               float factor, float offset) {
    Norm *norm = builder_allocate(builder, sizeof *norm);
    if (!norm)
        return NULL;
    *norm = (Norm){.layer = {.forward = forward},
                   .weight = {.memory = NULL, .rows = 1, .columns = width, .stride = width},
                   .epsilon = epsilon,
                   .factor = factor,
                   .offset = offset};
    if (names)
        weights_keep(builder, (Resident){.stored = weights_shaped(builder, names, (uint64_t[]){width}, 1),
                                         .vector = &norm->weight,
                                         .derive = map_weight,
                                         .context = norm});
    return norm;
}

const Norm *norm_create(NetworkBuilder *builder, const char *names, uint32_t width, float epsilon) {
    return norm_create_mapped(builder, names, width, epsilon, 1, 0);
}

void norm_apply(const Norm *norm, Pass *pass, Buffer in, Buffer out) {
    pass->device->ops->rms_norm(pass->device, out, in, norm->weight, norm->epsilon);
}
