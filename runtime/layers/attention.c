#include "runtime/layers/attention.h"

#include "runtime/layers/kv_state.h"
#include "runtime/layers/linear.h"
#include "runtime/layers/norm.h"

typedef struct {
    KvLayer kv;
    AttentionSpec spec;
    Linear query, key, value, output;
    const Norm *query_norm, *key_norm;
} Attention;

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const Attention *attention = (const Attention *)layer;
    const AttentionSpec *spec = &attention->spec;
    Buffer queries = pass_buffer(pass, in.rows, spec->heads * spec->head_size);
    Buffer keys = pass_buffer(pass, in.rows, spec->kv_heads * spec->head_size);
    Buffer values = pass_buffer(pass, in.rows, keys.columns);
    Operand input = pass_operand(pass, in);
    Operand attended = pass_operand(pass, pass_buffer(pass, in.rows, queries.columns));
    if (pass_is_measuring(pass))
        return STATUS_OK;

    Device *device = pass->device;
    Product projections[] = {linear_product(&attention->query, queries),
                             linear_product(&attention->key, keys),
                             linear_product(&attention->value, values)};
    device->ops->multiply(device, &input, projections, COUNT_OF(projections));
    pass_charge(pass, WORK_DENSE);
    if (attention->query_norm) {
        norm_apply(attention->query_norm, pass, queries, queries);
        norm_apply(attention->key_norm, pass, keys, keys);
    }
    for (size_t i = 0; spec->clamp > 0 && i < COUNT_OF(projections); i++)
        device->ops->clamp(device, projections[i].out, spec->clamp);
    rope_apply(spec->rope, pass, queries, spec->head_size);
    rope_apply(spec->rope, pass, keys, spec->head_size);

    KvCache cache = kv_layer_cache(&attention->kv, pass);
    device->ops->kv_store(device, &cache, pass->position, keys, values);
    device->ops->attend(
        device, attended.values, queries, &cache,
        (AttentionSpan){.position = pass->position, .window = spec->window, .scale = spec->scale});
    pass_charge(pass, WORK_ATTENTION);
    linear_apply(&attention->output, pass, &attended, out);
    pass_charge(pass, WORK_DENSE);
    return STATUS_OK;
}

const Layer *attention_create(Builder *builder, const AttentionSpec *spec) {
    if (spec->heads % spec->kv_heads != 0)
        builder_fail(builder, STATUS_DAMAGED, "its %u attention heads cannot share %u KV heads", spec->heads,
                     spec->kv_heads);
    if (spec->head_size == 0 || spec->head_size > MAX_HEAD_SIZE)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "attention heads of %u values are not supported, only 1 to %d", spec->head_size,
                     MAX_HEAD_SIZE);
    Attention *attention = builder_allocate(builder, sizeof *attention);
    if (!attention)
        return NULL;
    attention->kv.layer.forward = forward;
    attention->spec = *spec;
    kv_layer_init(&attention->kv, builder, spec->kv_heads, spec->head_size, spec->head_size);

    uint32_t query_width = spec->heads * spec->head_size, kv_width = spec->kv_heads * spec->head_size;
    linear_init(&attention->query, builder, "attn_q|self_attn.q_proj", query_width, spec->width);
    linear_init(&attention->key, builder, "attn_k|self_attn.k_proj", kv_width, spec->width);
    linear_init(&attention->value, builder, "attn_v|self_attn.v_proj", kv_width, spec->width);
    linear_init(&attention->output, builder, "attn_output|self_attn.o_proj", spec->width, query_width);
    if (spec->qk_norm != QK_NORM_NONE) {
        bool whole = spec->qk_norm == QK_NORM_WHOLE;
        attention->query_norm = norm_create(builder, "attn_q_norm|self_attn.q_norm",
                                            whole ? query_width : spec->head_size, spec->norm_epsilon);
        attention->key_norm = norm_create(builder, "attn_k_norm|self_attn.k_norm",
                                          whole ? kv_width : spec->head_size, spec->norm_epsilon);
    }
    builder->network->attention_width += 2 * (uint64_t)query_width;
    return &attention->kv.layer;
}
