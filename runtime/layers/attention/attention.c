#include "runtime/layers/attention/attention.h"

#include "runtime/layers/linear.h"
#include "runtime/layers/norm.h"

enum { MAX_PROJECTIONS = 4 };

typedef struct {
    KvLayer kv;
    AttentionSpec spec;
    Linear query, key, value, gate, output; /* those that it lacks have no rows */
    const Norm *query_norm, *key_norm, *value_norm;
    Buffer sinks;
} Attention;

typedef struct {
    Buffer first; /* what the query projection gives */
    Buffer queries, keys, values, gates;
} Heads;

static Heads take_heads(const Attention *attention, Scratch *scratch, uint32_t tokens) {
    const AttentionSpec *spec = &attention->spec;
    size_t query_width = spec->heads * spec->head_size;
    size_t kv_width = spec->kv_heads * spec->head_size;
    bool with_gates = spec->gate == GATE_WITH_QUERIES;
    Heads heads = {.first = scratch_buffer(scratch, tokens, attention->query.weights.rows)};
    heads.queries = with_gates ? scratch_buffer(scratch, tokens, query_width)
                               : buffer_columns(heads.first, 0, query_width);
    heads.keys = spec->fused ? buffer_columns(heads.first, query_width, kv_width)
                             : scratch_buffer(scratch, tokens, kv_width);
    heads.values = spec->fused ? buffer_columns(heads.first, query_width + kv_width, kv_width)
                               : scratch_buffer(scratch, tokens, kv_width);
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
    Product products[MAX_PROJECTIONS];
    size_t count = 0;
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
    taken.attended = scratch_new_operand(scratch, in.rows, taken.heads.queries.columns);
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

static void create_projections(Attention *attention, NetworkBuilder *builder, uint32_t query_width,
                               uint32_t kv_width) {
    const AttentionSpec *spec = &attention->spec;
    if (spec->fused) {
        linear_init(&attention->query, builder, "attn_qkv|self_attn.q_k_v_proj", query_width + 2 * kv_width,
                    spec->width);
    } else {
        linear_init(&attention->query, builder, "attn_q|self_attn.q_proj",
                    spec->gate == GATE_WITH_QUERIES ? 2 * query_width : query_width, spec->width);
        linear_init(&attention->key, builder, "attn_k|self_attn.k_proj", kv_width, spec->width);
        if (!spec->keys_as_values)
            linear_init(&attention->value, builder, "attn_v|self_attn.v_proj", kv_width, spec->width);
    }
    if (spec->gate == GATE_PER_VALUE || spec->gate == GATE_PER_HEAD)
        linear_init(&attention->gate, builder, "attn_gate|self_attn.gate_proj|self_attn.g_proj",
                    spec->gate == GATE_PER_HEAD ? spec->heads : query_width, spec->width);
    linear_init(&attention->output, builder, "attn_output|self_attn.o_proj|self_attn.out_proj", spec->width,
                query_width);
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
    KvCache shape = {.type = builder->kv_type,
                     .heads = spec->kv_heads,
                     .key_size = spec->head_size,
                     .value_size = spec->head_size,
                     .scattered = spec->selector != NULL};
    kv_layer_init(&attention->kv, builder, shape, spec->window);

    uint32_t query_width = spec->heads * spec->head_size;
    uint32_t kv_width = spec->kv_heads * spec->head_size;
    create_projections(attention, builder, query_width, kv_width);
    attention->query_norm = create_qk_norm(builder, spec, "attn_q_norm|self_attn.q_norm", query_width);
    attention->key_norm = create_qk_norm(builder, spec, "attn_k_norm|self_attn.k_norm", kv_width);
    if (spec->norms_values)
        attention->value_norm = norm_create(builder, NULL, spec->head_size, spec->norm_epsilon);
    if (spec->has_sinks)
        weights_vector(builder, "attn_sinks|self_attn.sinks", spec->heads, &attention->sinks);
    if (spec->gate == GATE_WITH_QUERIES || spec->keys_as_values)
        NETWORK_NEEDS(builder->network, builder->layer, copy);
    kv_layer_use_attention(&attention->kv, builder, spec->heads, spec->has_sinks, spec->selector);
    builder_count_attention(builder, 2 * (uint64_t)query_width,
                            spec->selector ? spec->selector->reach : spec->window);
    return &attention->kv.layer;
}
