#include "runtime/layers/norm.h"

const Norm *norm_create(Builder *builder, const char *names, uint32_t width, float epsilon) {
    Norm *norm = builder_allocate(builder, sizeof *norm);
    if (!norm)
        return NULL;
    norm->epsilon = epsilon;
    weights_vector(builder, names, width, &norm->weight);
    return norm;
}

void norm_apply(const Norm *norm, Pass *pass, Buffer in, Buffer out) {
    if (!pass_is_measuring(pass))
        pass->device->ops->rms_norm(pass->device, out, in, norm->weight, norm->epsilon);
}
