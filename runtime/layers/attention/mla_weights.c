/* Newer GGUFs hold both stacks as they are used. Other sources have one matrix, kv_b, with each head's key
 * rows and then its value rows. The key rows must be transposed, which cannot be done to quantised blocks. So
 * both stacks are decoded at load time, and encoded again in a type that loses little. */
#include "runtime/layers/attention/mla_weights.h"

#include <string.h>

#include "kernels/types/blocks.h"
#include "kernels/types/quantize.h"

#define JOINED_NAMES "attn_kv_b|self_attn.kv_b_proj"

/* Keys are transposed in bands of this many stored rows: one block of Q8_0. */
enum { BAND = 32 };

static WeightType derived_type(const NetworkBuilder *builder, WeightType stored, uint32_t columns) {
    if (stored == TYPE_BF16 || stored == TYPE_F16)
        return stored;
    if (stored == TYPE_F32 || builder->kv_type == KV_F32)
        return TYPE_F32;
    return stored == TYPE_FP8 || stored == TYPE_F8_E4M3 || columns % BAND != 0 ? TYPE_F16 : TYPE_Q8_0;
}

static void encode(WeightType type, const float *values, size_t count, uint8_t *to) {
    if (type == TYPE_F32) {
        memcpy(to, values, count * sizeof *values);
    } else if (type == TYPE_Q8_0) {
        quantize_row(type, values, count, to);
    } else {
        for (size_t i = 0; i < count; i++) {
            uint32_t bits;
            memcpy(&bits, &values[i], sizeof bits);
            ((uint16_t *)to)[i] = type == TYPE_BF16 ? bits >> 16 : half_from_float(values[i]);
        }
    }
}

static size_t first_joined_row(const MlaSpec *spec, size_t head) {
    return head * (spec->plain_size + spec->value_size);
}

static void derive_keys(const void *context, const Matrix *joined, void *to) {
    const MlaWeights *weights = context;
    const MlaSpec *spec = &weights->spec;
    WeightType type = weights->keys.type;
    size_t row_bytes = type_row_bytes(type, spec->plain_size);
    for (size_t head = 0; head < spec->heads; head++) {
        for (size_t first = 0; first < spec->plain_size; first += BAND) {
            float row[MAX_HEAD_SIZE];
            float transposed[MAX_HEAD_SIZE][BAND];
            size_t count = min_u64(BAND, spec->plain_size - first);
            for (size_t i = 0; i < count; i++) {
                matrix_decode_row(joined, first_joined_row(spec, head) + first + i, row);
                for (size_t j = 0; j < spec->latent_size; j++)
                    transposed[j][i] = row[j];
            }
            uint8_t *band =
                (uint8_t *)to + head * spec->latent_size * row_bytes + type_row_bytes(type, first);
            for (size_t j = 0; j < spec->latent_size; j++)
                encode(type, transposed[j], count, band + j * row_bytes);
        }
    }
}

static void derive_values(const void *context, const Matrix *joined, void *to) {
    const MlaWeights *weights = context;
    const MlaSpec *spec = &weights->spec;
    size_t row_bytes = type_row_bytes(weights->values.type, spec->latent_size);
    for (size_t i = 0; i < weights->values.rows; i++) {
        float row[MAX_HEAD_SIZE];
        matrix_decode_row(
            joined, first_joined_row(spec, i / spec->value_size) + spec->plain_size + i % spec->value_size,
            row);
        encode(weights->values.type, row, spec->latent_size, (uint8_t *)to + i * row_bytes);
    }
}

static void keep_stack(NetworkBuilder *builder, Resident resident) {
    Matrix *stack = resident.matrix;
    stack->type =
        resident.derive ? derived_type(builder, resident.stored.type, stack->columns) : resident.stored.type;
    weights_keep(builder, resident);
    StoredMatrix used = {.type = stack->type,
                         .columns = stack->columns,
                         .rows = stack->rows,
                         .plane_count = 1,
                         .planes = {{.length = matrix_bytes(stack)}},
                         .height = stack->rows};
    weights_count_work(builder, (Workload){.matrix = used, .uses = 1, .kind = WORKLOAD_DENSE});
}

static void keep_stored_stack(NetworkBuilder *builder, const char *name, uint32_t heads, Matrix *stack) {
    StoredMatrix stored =
        weights_shaped(builder, name, (uint64_t[]){heads, stack->rows / heads, stack->columns}, 3);
    keep_stack(builder, (Resident){.stored = stored, .matrix = stack});
}

void mla_weights_init(MlaWeights *weights, NetworkBuilder *builder) {
    const MlaSpec *spec = &weights->spec;
    weights->keys = (Matrix){.rows = spec->heads * spec->latent_size, .columns = spec->plain_size};
    weights->values = (Matrix){.rows = spec->heads * spec->value_size, .columns = spec->latent_size};
    if (builder_reads_gguf(builder) && weights_exist(builder, "attn_k_b")) {
        keep_stored_stack(builder, "attn_k_b", spec->heads, &weights->keys);
        keep_stored_stack(builder, "attn_v_b", spec->heads, &weights->values);
        weights_skip(builder, JOINED_NAMES); /* some converters write both forms */
        return;
    }
    StoredMatrix joined =
        weights_stored(builder, JOINED_NAMES, first_joined_row(spec, spec->heads), spec->latent_size);
    keep_stack(
        builder,
        (Resident){.stored = joined, .matrix = &weights->keys, .derive = derive_keys, .context = weights});
    keep_stack(builder, (Resident){.stored = joined,
                                   .matrix = &weights->values,
                                   .derive = derive_values,
                                   .context = weights});
}
