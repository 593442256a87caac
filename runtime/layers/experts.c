#include "runtime/layers/experts.h"

#include <string.h>

static void find_expert(Builder *builder, const ExpertNames *names, uint32_t expert, uint32_t width,
                        uint32_t inner_width, StoredMatrix matrices[EXPERT_MATRICES]) {
    uint32_t count = builder->network->moe.experts;
    if (names->gate_up && weights_exist(builder, names->gate_up)) {
        StoredMatrix both = weights_of_expert(builder, names->gate_up, expert, count, 2 * inner_width, width);
        if (!builder_ok(builder))
            return;
        matrices[EXPERT_GATE] = stored_matrix_rows(&both, 0, inner_width);
        matrices[EXPERT_UP] = stored_matrix_rows(&both, inner_width, inner_width);
    } else {
        matrices[EXPERT_GATE] = weights_of_expert(builder, names->gate, expert, count, inner_width, width);
        matrices[EXPERT_UP] = weights_of_expert(builder, names->up, expert, count, inner_width, width);
    }
    matrices[EXPERT_DOWN] = weights_of_expert(builder, names->down, expert, count, width, inner_width);
}

void experts_init(Experts *experts, Builder *builder, const ExpertNames *names, uint32_t width,
                  uint32_t inner_width) {
    CacheShape *shape = &builder->network->moe;
    experts->width = width;
    experts->inner_width = inner_width;
    find_expert(builder, names, 0, width, inner_width, experts->matrices);
    LayerExperts layer = {0};
    for (ExpertMatrix m = 0; m < EXPERT_MATRICES; m++) {
        layer.early_count = layer.extent_count;
        layer.extent_count += experts->matrices[m].plane_count;
        weights_count_work(
            builder,
            (Workload){.matrix = experts->matrices[m], .uses = shape->top_k, .kind = WORKLOAD_EXPERT});
    }
    Extent *extents =
        builder_allocate(builder, (size_t)shape->experts * layer.extent_count * sizeof *extents);
    layer.extents = extents;
    for (uint32_t expert = 0; extents && expert < shape->experts && builder_ok(builder); expert++) {
        StoredMatrix matrices[EXPERT_MATRICES] = {0};
        find_expert(builder, names, expert, width, inner_width, matrices);
        for (ExpertMatrix m = 0; m < EXPERT_MATRICES && builder_ok(builder); m++) {
            if (matrices[m].type != experts->matrices[m].type ||
                memcmp(&matrices[m].scaling, &experts->matrices[m].scaling, sizeof(Scaling)) != 0) {
                builder_fail(builder, STATUS_UNSUPPORTED,
                             "experts 0 and %u of layer %d are stored in different types", expert,
                             builder->layer);
                break;
            }
            memcpy(extents, matrices[m].planes, matrices[m].plane_count * sizeof *extents);
            extents += matrices[m].plane_count;
        }
    }
    if (builder_ok(builder))
        builder->network->experts[shape->layers++] = layer;
}

static Matrix alternate_rows(Matrix matrix, size_t first) {
    matrix.rows /= 2;
    for (uint32_t i = 0; i < type_traits(matrix.type)->plane_count; i++) {
        matrix.planes[i].data += first * matrix.planes[i].row_stride;
        matrix.planes[i].row_stride *= 2;
    }
    return matrix;
}

void experts_matrices_at(const Experts *experts, const uint8_t *const *extents,
                         Matrix matrices[EXPERT_MATRICES]) {
    for (ExpertMatrix m = 0; m < EXPERT_MATRICES; extents += experts->matrices[m++].plane_count)
        matrices[m] = stored_matrix_at(&experts->matrices[m], extents);
    if (experts->storage == EXPERTS_TRANSPOSED) {
        matrices[EXPERT_UP] = matrices[EXPERT_GATE];
    } else if (experts->storage == EXPERTS_ALTERNATING) {
        matrices[EXPERT_UP] = alternate_rows(matrices[EXPERT_GATE], 1);
        matrices[EXPERT_GATE] = alternate_rows(matrices[EXPERT_GATE], 0);
    }
}
