#include "runtime/layers/attention/attention.h"

#include "runtime/layers/attention/kv_calibration.h"
#include "runtime/layers/attention/qkv_shards.h"
#include "runtime/layers/linear.h"
#include "runtime/layers/norm.h"

enum { MAX_PROJECTIONS = 4 };

typedef struct {
    KvLayer kv;
    AttentionSpec spec;
    Linear query, key, value, gate, output; /* those that it lacks have no rows */
    const Norm *query_norm, *key_norm, *value_norm;
    Buffer sinks;
    Matrix *slices; /* of a fused projection, in place of `query` */
    uint32_t slice_count;
} Attention;

typedef struct {
    Buffer first; /* what the query projection gives */
    Buffer queries, keys, values, gates;
} Heads;

static Heads take_heads(const Attention *attention, Scratch *scratch, uint32_t tokens) {
    const AttentionSpec *spec = &attention->spec;
    size_t query_width = spec->heads * spec->head_size;
    size_t key_width = spec->kv_heads * spec->head_size;
    size_t value_width = spec->kv_heads * spec->value_size;
    size_t first_width = spec->fused ? query_width + key_width + value_width : attention->query.weights.rows;
    bool with_gates = spec->gate == GATE_WITH_QUERIES;
    Heads heads = {.first = scratch_buffer(scratch, tokens, first_width)};
    heads.queries = with_gates ? scratch_buffer(scratch, tokens, query_width)
                               : buffer_columns(heads.first, 0, query_width);
    heads.keys = spec->fused ? buffer_columns(heads.first, query_width, key_width)
                             : scratch_buffer(scratch, tokens, key_width);
    heads.values = spec->fused ? buffer_columns(heads.first, query_width + key_width, value_width)
                               : scratch_buffer(scratch, tokens, value_width);
    heads.gates = scratch_buffer(scratch, tokens, attention->gate.weights.rows);
    return heads;
}

/* Returns the queries (part 0) or the gates (part 1) of a projection that gives both, a row for each head. */
static Buffer part_of_heads(const AttentionSpec *spec, const Heads *heads, uint32_t part) {
    return buffer_columns(buffer_split(heads->first, 2 * spec->head_size), part * spec->head_size,
                          spec->head_size);
}

static void project(const Attention *attention, Pass *pass, const Operand *input, const Heads *heads) {
    const AttentionSpec *spec = &attention->spec;
    const Linear *linears[MAX_PROJECTIONS] = {&attention->query, &attention->key, &attention->value,
                                              &attention->gate};
    const Buffer outs[MAX_PROJECTIONS] = {heads->first, heads->keys, heads->values, heads->gates};
    Product products[MAX_QKV_SLICES + MAX_PROJECTIONS];
    size_t count = 0;
    for (size_t i = 0, column = 0; i < attention->slice_count; i++) {
        const Matrix *slice = &attention->slices[i];
        products[count++] =
            (Product){.weights = slice, .out = buffer_columns(heads->first, column, slice->rows)};
        column += slice->rows;
    }
    for (size_t i = 0; i < MAX_PROJECTIONS; i++)
        if (linears[i]->weights.rows > 0)
            products[count++] = linear_product(linears[i], outs[i]);
    Device *device = pass->device;
    device->ops->multiply(device, input, products, count);
    if (spec->gate == GATE_WITH_QUERIES)
        device->ops->copy(device, buffer_split(heads->queries, spec->head_size),
                          part_of_heads(spec, heads, 0));
    pass_add_time(pass, WORK_DENSE);
}

static void norm_and_rotate(const Attention *attention, Pass *pass, const Heads *heads) {
    const AttentionSpec *spec = &attention->spec;
    Device *device = pass->device;
    if (spec->keys_as_values)
        device->ops->copy(device, heads->values, heads->keys);
    const Norm *norms[] = {attention->query_norm, attention->key_norm, attention->value_norm};
    const Buffer parts[] = {heads->queries, heads->keys, heads->values};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        if (norms[i])
            norm_apply(norms[i], pass, parts[i], parts[i]);
        if (spec->clamp > 0)
            device->ops->clamp(device, parts[i], spec->clamp);
    }
    if (spec->value_scale != 0)
        device->ops->scale(device, heads->values, spec->value_scale);
    if (spec->rope) {
        rope_apply(spec->rope, pass, heads->queries, spec->head_size);
        rope_apply(spec->rope, pass, heads->keys, spec->head_size);
    }
}

typedef struct {
    Heads heads;
    Operand input, attended;
    KvRoom room;
} AttentionBuffers;

static AttentionBuffers take_scratch(const Attention *attention, Scratch *scratch, Buffer in) {
    AttentionBuffers taken;
    taken.heads = take_heads(attention, scratch, in.rows);
    taken.input = scratch_operand(scratch, in);
    taken.attended = scratch_new_operand(scratch, in.rows, attention->output.weights.columns);
    taken.room = kv_layer_room(&attention->kv, scratch, in.rows);
    return taken;
}

static void measure(const Layer *layer, Scratch *scratch, Buffer in) {
    const Attention *attention = (const Attention *)layer;
    const KeySelector *selector = attention->spec.selector;
    take_scratch(attention, scratch, in);
    if (selector)
        selector->measure(selector, scratch, in.rows);
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const Attention *attention = (const Attention *)layer;
    const AttentionSpec *spec = &attention->spec;
    AttentionBuffers work = take_scratch(attention, &pass->scratch, in);
    project(attention, pass, &work.input, &work.heads);
    norm_and_rotate(attention, pass, &work.heads);
    AttentionArgs args = {.queries = work.heads.queries,
                          .keys = work.heads.keys,
                          .values = work.heads.values,
                          .out = work.attended.values,
                          .room = work.room,
                          .scale = spec->scale,
                          .sinks = attention->sinks,
                          .selector = spec->selector};
    if (spec->selector)
        args.chosen = spec->selector->select(spec->selector, pass, &work.input, &work.input);
    kv_layer_attend(&attention->kv, pass, &args);

    Device *device = pass->device;
    if (spec->gate == GATE_WITH_QUERIES)
        device->ops->sigmoid_gate(device, buffer_split(work.attended.values, spec->head_size),
                                  part_of_heads(spec, &work.heads, 1));
    else if (spec->gate != GATE_NONE)
        device->ops->sigmoid_gate(device, work.attended.values, work.heads.gates);
    linear_apply(&attention->output, pass, &work.attended, out);
    pass_add_time(pass, WORK_DENSE);
    return STATUS_OK;
}

static void keep_slices(Attention *attention, NetworkBuilder *builder, const QkvSlices *found) {
    attention->spec.fused = true;
    attention->slices = builder_allocate(builder, found->count * sizeof *attention->slices);
    for (size_t i = 0; attention->slices && i < found->count; i++) {
        StoredMatrix stored = found->slices[i];
        Matrix *slice = &attention->slices[attention->slice_count++];
        *slice = (Matrix){.type = stored.type, .rows = (uint32_t)stored.rows, .columns = stored.columns};
        weights_keep(builder, (Resident){.stored = stored, .matrix = slice});
        weights_count_work(builder, (Workload){.matrix = stored, .uses = 1, .kind = WORKLOAD_DENSE});
    }
}

static void create_projections(Attention *attention, NetworkBuilder *builder, uint32_t query_width,
                               uint32_t key_width) {
    const AttentionSpec *spec = &attention->spec;
    uint32_t value_width = spec->kv_heads * spec->value_size;
    uint32_t attended_width = spec->heads * spec->value_size;
    QkvSlices found;
    qkv_shards_find(builder,
                    (QkvShape){.shards = spec->fp8_shards,
                               .query_rows = query_width,
                               .key_rows = key_width,
                               .value_rows = value_width,
                               .columns = spec->width},
                    &found);
    if (found.count > 0) {
        keep_slices(attention, builder, &found);
    } else if (spec->fused) {
        linear_init(&attention->query, builder, "attn_qkv|self_attn.q_k_v_proj|self_attn.qkv_proj",
                    query_width + key_width + value_width, spec->width);
    } else {
        linear_init(&attention->query, builder, "attn_q|self_attn.q_proj|mixer.q_proj",
                    spec->gate == GATE_WITH_QUERIES ? 2 * query_width : query_width, spec->width);
        linear_init(&attention->key, builder, "attn_k|self_attn.k_proj|mixer.k_proj", key_width, spec->width);
        if (!spec->keys_as_values)
            linear_init(&attention->value, builder, "attn_v|self_attn.v_proj|mixer.v_proj", value_width,
                        spec->width);
    }
    if (spec->gate == GATE_PER_VALUE || spec->gate == GATE_PER_HEAD)
        linear_init(&attention->gate, builder, "attn_gate|self_attn.gate_proj|self_attn.g_proj",
                    spec->gate == GATE_PER_HEAD ? spec->heads : attended_width, spec->width);
    linear_init(&attention->output, builder, "attn_output|self_attn.o_proj|self_attn.out_proj|mixer.o_proj",
                spec->width, attended_width);
}

static const Norm *create_qk_norm(NetworkBuilder *builder, const AttentionSpec *spec, const char *names,
                                  uint32_t whole_width) {
    if (spec->qk_norm == QK_NORM_NONE)
        return NULL;
    return norm_create_mapped(builder, spec->qk_norm == QK_NORM_BARE ? NULL : names,
                              spec->qk_norm == QK_NORM_WHOLE ? whole_width : spec->head_size,
                              spec->norm_epsilon, 1, spec->norm_offset);
}

const Layer *attention_create(NetworkBuilder *builder, const AttentionSpec *spec) {
    if (spec->kv_heads == 0 || spec->heads % spec->kv_heads != 0)
        builder_fail(builder, STATUS_DAMAGED, "its %u attention heads cannot share %u KV heads", spec->heads,
                     spec->kv_heads);
    if (rope_width(spec->rope) > spec->head_size)
        builder_fail(builder, STATUS_DAMAGED, "it rotates %u values of heads that have %u",
                     rope_width(spec->rope), spec->head_size);
    Attention *attention = builder_allocate(builder, sizeof *attention);
    if (!attention)
        return NULL;
    attention->kv.layer = (Layer){.forward = forward, .measure = measure};
    attention->spec = *spec;
    uint32_t value_size = spec->value_size ? spec->value_size : spec->head_size;
    attention->spec.value_size = value_size;
    KvCache shape = {.type = builder->kv_type,
                     .heads = spec->kv_heads,
                     .key_size = spec->head_size,
                     .value_size = value_size,
                     .scattered = spec->selector != NULL};
    kv_layer_init(&attention->kv, builder, shape, spec->window);
    kv_layer_calibrate(&attention->kv, builder, spec->heads, spec->rope);

    uint32_t query_width = spec->heads * spec->head_size;
    uint32_t key_width = spec->kv_heads * spec->head_size;
    create_projections(attention, builder, query_width, key_width);
    attention->query_norm = create_qk_norm(builder, spec, "attn_q_norm|self_attn.q_norm", query_width);
    attention->key_norm = create_qk_norm(builder, spec, "attn_k_norm|self_attn.k_norm", key_width);
    if (spec->norms_values)
        attention->value_norm = norm_create(builder, NULL, value_size, spec->norm_epsilon);
    if (spec->has_sinks)
        weights_vector(builder, "attn_sinks|self_attn.sinks|self_attn.attention_sink_bias", spec->heads,
                       &attention->sinks);
    if (spec->gate == GATE_WITH_QUERIES || spec->keys_as_values)
        NETWORK_NEEDS(builder->network, builder->layer, copy);
    kv_layer_use_attention(&attention->kv, builder, spec->heads, spec->has_sinks, spec->selector);
    builder_count_attention(builder, (uint64_t)spec->heads * (spec->head_size + value_size),
                            spec->selector ? spec->selector->reach : spec->window);
    return &attention->kv.layer;
}
