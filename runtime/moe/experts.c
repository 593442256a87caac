#include "runtime/moe/experts.h"

#include <stdio.h>
#include <string.h>

static void find_expert(const Experts *experts, NetworkBuilder *builder, const ExpertNames *names,
                        uint32_t expert, StoredMatrix matrices[EXPERT_MATRICES]) {
    uint32_t count = builder->network->moe.experts;
    uint32_t width = experts->width;
    uint32_t inner_width = experts->inner_width;
    if (experts->storage == EXPERTS_TRANSPOSED) {
        matrices[EXPERT_GATE] =
            weights_of_expert(builder, names->alternating, expert, count, width, 2 * inner_width);
        matrices[EXPERT_DOWN] = weights_of_expert(builder, names->down, expert, count, inner_width, width);
        return;
    }
    if (experts->storage == EXPERTS_ALTERNATING) {
        matrices[EXPERT_GATE] =
            weights_of_expert(builder, names->alternating, expert, count, 2 * inner_width, width);
    } else if (names->gate_up && weights_exist(builder, names->gate_up)) {
        StoredMatrix both = weights_of_expert(builder, names->gate_up, expert, count, 2 * inner_width, width);
        if (!builder_ok(builder))
            return;
        matrices[EXPERT_GATE] = stored_matrix_rows(&both, 0, inner_width);
        matrices[EXPERT_UP] = stored_matrix_rows(&both, inner_width, inner_width);
    } else {
        if (names->gate)
            matrices[EXPERT_GATE] =
                weights_of_expert(builder, names->gate, expert, count, inner_width, width);
        matrices[EXPERT_UP] = weights_of_expert(builder, names->up, expert, count, inner_width, width);
    }
    matrices[EXPERT_DOWN] = weights_of_expert(builder, names->down, expert, count, width, inner_width);
}

static void choose_storage(Experts *experts, NetworkBuilder *builder, const ExpertNames *names) {
    if (!names->alternating || builder_reads_gguf(builder) || weights_exist(builder, names->up))
        return;
    char blocks[96];
    snprintf(blocks, sizeof blocks, "%s_blocks", names->alternating);
    /* Only unquantised experts are transposed. A pack that has converted quantised ones no longer has
     * "_blocks" in their names, but its config still shows that they were quantised. */
    bool transposed = !names->never_transposed && !weights_exist(builder, blocks) &&
                      !config_value(builder, "quantization_config");
    experts->storage = transposed ? EXPERTS_TRANSPOSED : EXPERTS_ALTERNATING;
}

static void check_storage(const Experts *experts, NetworkBuilder *builder) {
    const StoredMatrix *gate = &experts->matrices[EXPERT_GATE];
    const StoredMatrix *down = &experts->matrices[EXPERT_DOWN];
    if (experts->storage == EXPERTS_TRANSPOSED && gate->plane_count + down->plane_count > 2)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "transposed experts with separate scales are not supported");
    if (experts->storage == EXPERTS_ALTERNATING && gate->scaling.row_shift > 0 &&
        gate->scaling.row_shift != WHOLE_SHIFT)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "alternating gate and up rows that share scales are not supported");
}

/* Takes every second column, from the one that the context points at. */
static void take_alternate(const void *context, const Matrix *stored, void *to) {
    size_t first = *(const size_t *)context;
    size_t count = (size_t)stored->rows * stored->columns / 2;
    Matrix values = *stored; /* one to a row */
    values.columns = 1;
    values.planes[PLANE_CODES].row_stride = type_row_bytes(stored->type, 1);
    for (size_t i = 0; i < count; i++)
        matrix_decode_row(&values, 2 * i + first, (float *)to + i);
}

static void keep_biases(Experts *experts, NetworkBuilder *builder, const ExpertNames *names) {
    static const size_t first_columns[] = {[EXPERT_GATE] = 0, [EXPERT_UP] = 1};
    const char *plain_names[] = {names->gate_bias, names->up_bias, names->down_bias};
    uint32_t count = builder->network->moe.experts;
    for (ExpertMatrix m = 0; m < EXPERT_MATRICES; m++) {
        uint32_t length = m == EXPERT_DOWN ? experts->width : experts->inner_width;
        experts->biases[m] = (Buffer){.memory = NULL, .rows = count, .columns = length, .stride = length};
        Resident resident = {.vector = &experts->biases[m]};
        if (m == EXPERT_DOWN || experts->storage == EXPERTS_PLAIN) {
            resident.stored = weights_stored(builder, plain_names[m], count, length);
        } else {
            resident.stored = weights_stored(builder, names->alternating_bias, count, 2 * length);
            resident.derive = take_alternate;
            resident.context = &first_columns[m];
            if (type_traits(resident.stored.type)->block_values > 1 || resident.stored.plane_count > 1)
                builder_fail(builder, STATUS_UNSUPPORTED, "quantised biases of experts are not supported");
        }
        weights_keep(builder, resident);
    }
}

static Matrix shape_of(const StoredMatrix *stored, uint32_t rows) {
    return (Matrix){
        .type = stored->type, .rows = rows, .columns = stored->columns, .scaling = stored->scaling};
}

/* Notes the experts' products for the GPU's self-test. */
static void use_products(const Experts *experts, NetworkBuilder *builder, bool biased) {
    const StoredMatrix *gate = &experts->matrices[EXPERT_GATE];
    const StoredMatrix *up = experts->storage == EXPERTS_PLAIN ? &experts->matrices[EXPERT_UP] : gate;
    ProductCase first = {.weights = shape_of(up, experts->inner_width),
                         .gate = shape_of(gate, gate->plane_count > 0 ? experts->inner_width : 0),
                         .activation = experts->activation,
                         .biased = biased,
                         .listed = true};
    ProductCase second = {.weights = shape_of(&experts->matrices[EXPERT_DOWN], experts->width),
                          .biased = biased,
                          .listed = true};
    for (CheckKind kind = CHECK_GEMV; kind <= CHECK_GEMM; kind++) {
        builder_use_kernel(builder, (KernelCheck){.kind = kind, .product = first});
        builder_use_kernel(builder, (KernelCheck){.kind = kind, .product = second});
    }
}

void experts_init(Experts *experts, NetworkBuilder *builder, const ExpertNames *names, uint32_t width,
                  uint32_t inner_width, Activation activation) {
    CacheShape *shape = &builder->network->moe;
    experts->activation = activation;
    experts->width = width;
    experts->inner_width = inner_width;
    choose_storage(experts, builder, names);
    find_expert(experts, builder, names, 0, experts->matrices);
    check_storage(experts, builder);
    if (names->down_bias)
        keep_biases(experts, builder, names);
    LayerExperts layer = {0};
    for (ExpertMatrix m = 0; m < EXPERT_MATRICES; m++) {
        layer.early_count = layer.extent_count; /* in the end, all but the down matrix's */
        layer.extent_count += experts->matrices[m].plane_count;
        if (experts->matrices[m].plane_count > 0)
            weights_count_work(
                builder,
                (Workload){.matrix = experts->matrices[m], .uses = shape->top_k, .kind = WORKLOAD_EXPERT});
    }
    Extent *extents =
        builder_allocate(builder, (size_t)shape->experts * layer.extent_count * sizeof *extents);
    layer.extents = extents;
    for (uint32_t expert = 0; extents && expert < shape->experts && builder_ok(builder); expert++) {
        StoredMatrix matrices[EXPERT_MATRICES] = {0};
        find_expert(experts, builder, names, expert, matrices);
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
    builder->network->expert_layers[shape->layers] = (int16_t)builder->layer;
    if (experts->storage == EXPERTS_TRANSPOSED)
        NETWORK_NEEDS(builder->network, builder->layer, multiply_transposed);
    else
        use_products(experts, builder, names->down_bias != NULL);
    experts->on_disk = layer;
    if (builder_ok(builder))
        builder->network->experts[shape->layers++] = layer;
}

static Matrix alternate_rows(Matrix matrix, size_t first) {
    matrix.rows /= 2;
    for (uint32_t i = 0; i < type_traits(matrix.type)->plane_count; i++) {
        /* A scale for the whole matrix serves both halves. */
        if (plane_is_tiled(matrix.type, i) && matrix.scaling.row_shift == WHOLE_SHIFT)
            continue;
        matrix.planes[i].data += first * matrix.planes[i].row_stride;
        matrix.planes[i].row_stride *= 2;
    }
    return matrix;
}

void experts_matrices_at(const Experts *experts, const uint8_t *const *extents,
                         Matrix matrices[EXPERT_MATRICES]) {
    for (ExpertMatrix m = 0; m < EXPERT_MATRICES; m++) {
        matrices[m] = stored_matrix_at(&experts->matrices[m], extents);
        extents += experts->matrices[m].plane_count;
    }
    if (experts->storage == EXPERTS_TRANSPOSED) {
        matrices[EXPERT_UP] = matrices[EXPERT_GATE];
    } else if (experts->storage == EXPERTS_ALTERNATING) {
        matrices[EXPERT_UP] = alternate_rows(matrices[EXPERT_GATE], 1);
        matrices[EXPERT_GATE] = alternate_rows(matrices[EXPERT_GATE], 0);
    }
}
