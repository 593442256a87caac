#include "runtime/layers/attention/qkv_shards.h"

#include <stdio.h>
#include <string.h>

#include "formats/weight_layout.h"

enum { TILE_ROWS_OF_SHARD = 128 };

static WeightTensors find_projection(const NetworkBuilder *builder, const char *name) {
    char full[128];
    snprintf(full, sizeof full, "%slayers.%d.%s", builder->prefix, builder->layer, name);
    return weight_tensors_find(builder->source, full);
}

/* Returns the rows of scales of a projection that has the publisher's tiles of FP8, and otherwise 0. Other
 * quantisers start from plain weights, and name their scales differently. */
static uint64_t tile_rows_of(const NetworkBuilder *builder, const char *name) {
    WeightTensors tensors = find_projection(builder, name);
    const Tensor *scales = tensors.planes[PLANE_SCALES];
    if (!scales || strcmp(tensors.planes[PLANE_CODES]->type, "F8_E4M3") != 0)
        return 0;
    return scales->rank == 2 && strstr(scales->name, "_scale_inv") ? scales->shape[0] : 0;
}

/* Describes a projection as a stack of matrices, one for each shard, and marks its tensors as used. */
static StoredMatrix stack_of_shards(NetworkBuilder *builder, const char *name, QkvShape shape,
                                    uint32_t rows) {
    StoredMatrix stack = {0};
    WeightTensors tensors = find_projection(builder, name);
    uint64_t tile_rows = tile_rows_of(builder, name);
    if (tile_rows == 0 || tile_rows % shape.shards != 0)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "the FP8 scales of %s in layer %d are not those of %u shards; use a GGUF of this model",
                     name, builder->layer, shape.shards);
    if (builder_ok(builder))
        builder->status =
            tensor_check_shape(tensors.planes[PLANE_CODES], (uint64_t[]){rows, shape.columns}, 2);
    if (!builder_ok(builder))
        return stack;
    Tensor stacked[] = {
        [PLANE_CODES] = *tensors.planes[PLANE_CODES], [PLANE_SCALES] = *tensors.planes[PLANE_SCALES]};
    const uint64_t heights[] = {[PLANE_CODES] = rows, [PLANE_SCALES] = tile_rows};
    const uint64_t widths[] = {
        [PLANE_CODES] = shape.columns, [PLANE_SCALES] = stacked[PLANE_SCALES].shape[1]};
    for (size_t i = 0; i < COUNT_OF(stacked); i++) {
        stacked[i].rank = 3;
        stacked[i].shape[0] = shape.shards;
        stacked[i].shape[1] = heights[i] / shape.shards;
        stacked[i].shape[2] = widths[i];
        tensors.planes[i] = &stacked[i];
    }
    builder->status =
        weight_tensors_describe(builder->source, &tensors, stacked[PLANE_CODES].shape, 3, &stack);
    builder->network->max_columns = max_u64(builder->network->max_columns, shape.columns);
    weights_skip(builder, name);
    return stack;
}

/* Adds `count` rows of each shard, from its row `first` on. */
static void add_of_each_shard(QkvSlices *found, const StoredMatrix *stack, uint32_t first, uint32_t count) {
    for (uint64_t start = 0; start < stack->rows; start += stack->height)
        found->slices[found->count++] = stored_matrix_rows(stack, start + first, count);
}

/* One tensor holds the shards one after another. */
static void slice_fused(NetworkBuilder *builder, QkvShape shape, QkvSlices *found) {
    StoredMatrix stack = stack_of_shards(builder, "self_attn.qkv_proj", shape,
                                         shape.query_rows + shape.key_rows + shape.value_rows);
    if (!builder_ok(builder))
        return;
    uint32_t query_rows = shape.query_rows / shape.shards;
    uint32_t key_rows = shape.key_rows / shape.shards;
    add_of_each_shard(found, &stack, 0, query_rows);
    add_of_each_shard(found, &stack, query_rows, key_rows);
    add_of_each_shard(found, &stack, query_rows + key_rows, shape.value_rows / shape.shards);
}

/* Q, K and V were taken apart after they were quantised. A shard's K ends inside a tile, whose scales went
 * with K. They also serve the first rows of its V, and V's own scales start after those rows. */
static void slice_separate(NetworkBuilder *builder, QkvShape shape, QkvSlices *found) {
    StoredMatrix queries = weights_stored(builder, "self_attn.q_proj", shape.query_rows, shape.columns);
    StoredMatrix keys = stack_of_shards(builder, "self_attn.k_proj", shape, shape.key_rows);
    StoredMatrix values = stack_of_shards(builder, "self_attn.v_proj", shape, shape.value_rows);
    uint64_t early_rows = round_up(keys.height, TILE_ROWS_OF_SHARD) - keys.height;
    bool same_tiles = keys.scaling.type == values.scaling.type &&
                      keys.scaling.column_shift == values.scaling.column_shift &&
                      (uint64_t)1 << keys.scaling.row_shift == TILE_ROWS_OF_SHARD;
    if (!same_tiles || early_rows >= values.height ||
        shape.query_rows / shape.shards % TILE_ROWS_OF_SHARD != 0)
        builder_fail(
            builder, STATUS_UNSUPPORTED,
            "the FP8 tiles of the attention in layer %d have an unknown layout; use a GGUF of this model",
            builder->layer);
    if (!builder_ok(builder))
        return;
    found->slices[found->count++] = queries;
    add_of_each_shard(found, &keys, 0, keys.height);
    for (uint64_t shard = 0; shard < shape.shards; shard++) {
        StoredMatrix last_key = stored_matrix_rows(&keys, (shard + 1) * keys.height - 1, 1);
        StoredMatrix early = stored_matrix_rows(&values, shard * values.height, early_rows);
        StoredMatrix late = stored_matrix_rows(&values, shard * values.height, values.height - early_rows);
        early.planes[PLANE_SCALES] = last_key.planes[PLANE_SCALES];
        late.planes[PLANE_CODES].offset += early.planes[PLANE_CODES].length;
        found->slices[found->count++] = early;
        found->slices[found->count++] = late;
    }
}

void qkv_shards_find(NetworkBuilder *builder, QkvShape shape, QkvSlices *found) {
    found->count = 0;
    if (!builder_ok(builder) || builder_reads_gguf(builder) || shape.shards < 2)
        return;
    bool fused = tile_rows_of(builder, "self_attn.qkv_proj") > 0;
    /* Where the shards of K are whole tiles, separate projections are ordinary matrices. */
    uint64_t key_tiles = tile_rows_of(builder, "self_attn.k_proj");
    bool padded = key_tiles > divide_up(shape.key_rows, TILE_ROWS_OF_SHARD) &&
                  key_tiles == shape.shards * divide_up(shape.key_rows / shape.shards, TILE_ROWS_OF_SHARD);
    if (!fused && !padded)
        return;
    if (shape.shards > MAX_QKV_SHARDS || shape.query_rows % shape.shards != 0 ||
        shape.key_rows % shape.shards != 0 || shape.value_rows % shape.shards != 0)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "FP8 attention in %u shards is not supported: they must be equal, and at most %d",
                     shape.shards, MAX_QKV_SHARDS);
    else if (fused)
        slice_fused(builder, shape, found);
    else
        slice_separate(builder, shape, found);
}
