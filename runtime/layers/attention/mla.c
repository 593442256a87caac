#include "runtime/layers/attention/mla.h"

#include <math.h>

#include "runtime/layers/attention/mla_weights.h"
#include "runtime/layers/linear.h"
#include "runtime/layers/norm.h"

/* Tokens go through the heads in blocks, to bound the scratch: DeepSeek-V3's heads take a megabyte a token.
 */
enum { BLOCK_TOKENS = 256 };
/* This many heads' products go to the device in one call. It sizes two arrays on the stack. */
enum { HEADS_AT_ONCE = 64 };

typedef struct {
    KvLayer kv;
    MlaWeights weights;
    Linear query_down, query, kv_down, gate, output;
    const Norm *query_norm, *latent_norm;
} Mla;

/* The scratch for one block of tokens. `plain_queries` and `latents` have a row for each head of each token.
 */
typedef struct {
    Buffer queries, absorbed, attended, gates;
    Operand plain_queries, latents, values;
    uint32_t *head_rows; /* heads x tokens: the operands' rows of each head */
} HeadBlock;

static HeadBlock take_block(const MlaSpec *spec, Scratch *scratch, uint32_t tokens) {
    uint32_t query_size = spec->plain_size + spec->shared_size;
    HeadBlock block;
    block.queries = scratch_buffer(scratch, tokens, spec->heads * query_size);
    block.absorbed = scratch_buffer(scratch, tokens, spec->heads * (spec->latent_size + spec->shared_size));
    block.attended = scratch_buffer(scratch, tokens, spec->heads * spec->latent_size);
    block.gates = scratch_buffer(scratch, tokens, spec->gated ? spec->heads * spec->value_size : 0);
    block.plain_queries = scratch_operand(
        scratch, buffer_columns(buffer_split(block.queries, query_size), 0, spec->plain_size));
    block.latents = scratch_operand(scratch, buffer_split(block.attended, spec->latent_size));
    block.values = scratch_operand(scratch, scratch_buffer(scratch, tokens, spec->heads * spec->value_size));
    block.head_rows = scratch_host_memory(scratch, (size_t)spec->heads * tokens * sizeof *block.head_rows);
    return block;
}

typedef struct {
    Operand input;
    Operand query_input; /* the queries' latents, or the input itself if they have none */
    Buffer keys;
    HeadBlock block;
} MlaScratch;

static MlaScratch take_scratch(const Mla *mla, Scratch *scratch, Buffer in) {
    const MlaSpec *spec = &mla->weights.spec;
    MlaScratch taken;
    taken.input = scratch_operand(scratch, in);
    taken.query_input =
        spec->query_rank ? scratch_new_operand(scratch, in.rows, spec->query_rank) : taken.input;
    taken.keys = scratch_buffer(scratch, in.rows, mla->kv.shape.key_size);
    taken.block = take_block(spec, scratch, min_u64(in.rows, BLOCK_TOKENS));
    return taken;
}

static void measure(const Layer *layer, Scratch *scratch, Buffer in) {
    const Mla *mla = (const Mla *)layer;
    const KeySelector *selector = mla->weights.spec.selector;
    take_scratch(mla, scratch, in);
    if (selector)
        selector->measure(selector, scratch, in.rows);
}

static void list_head_rows(const MlaSpec *spec, const HeadBlock *block) {
    uint32_t tokens = block->queries.rows;
    for (uint32_t head = 0; head < spec->heads; head++)
        for (uint32_t token = 0; token < tokens; token++)
            block->head_rows[head * tokens + token] = token * spec->heads + head;
}

/* Applies each head's matrix of the stack to that head's rows, and writes the start of its part of `out`. */
static void multiply_heads(Device *device, uint32_t heads, const HeadBlock *block, const Matrix *stack,
                           const Operand *input, Buffer out) {
    size_t rows = stack->rows / heads;
    device->ops->reset_operand(device, input);
    for (uint32_t first = 0; first < heads; first += HEADS_AT_ONCE) {
        Matrix matrices[HEADS_AT_ONCE];
        Product products[HEADS_AT_ONCE];
        size_t count = min_u64(HEADS_AT_ONCE, heads - first);
        for (size_t i = 0, head = first; i < count; i++, head++) {
            matrices[i] = matrix_rows(stack, head * rows, rows);
            products[i] = (Product){.weights = &matrices[i],
                                    .input_rows = block->head_rows + head * block->queries.rows,
                                    .out = buffer_columns(out, head * (out.columns / heads), rows)};
        }
        device->ops->multiply(device, input, products, count);
    }
}

/* Projects each query into the latent's space and appends its shared part, so that it can be multiplied with
 * the cached rows directly. */
static void absorb_queries(const Mla *mla, Pass *pass, const HeadBlock *block, const Operand *input,
                           const AttentionArgs *work) {
    const MlaSpec *spec = &mla->weights.spec;
    Device *device = pass->device;
    uint32_t query_size = spec->plain_size + spec->shared_size;
    uint32_t key_size = mla->kv.shape.key_size;
    Buffer queries = buffer_rows(block->queries, 0, work->queries.rows);
    Product product = linear_product(&mla->query, queries);
    product.first_row = work->first_row;
    device->ops->multiply(device, input, &product, 1);
    if (spec->rope)
        rope_apply_from(spec->rope, pass,
                        buffer_columns(queries, spec->plain_size, queries.columns - spec->plain_size),
                        query_size, work->first_row);
    multiply_heads(device, spec->heads, block, &mla->weights.keys, &block->plain_queries, work->queries);
    if (spec->shared_size > 0)
        device->ops->copy(
            device,
            buffer_columns(buffer_split(work->queries, key_size), spec->latent_size, spec->shared_size),
            buffer_columns(buffer_split(queries, query_size), spec->plain_size, spec->shared_size));
    pass_add_time(pass, WORK_DENSE);
}

/* Turns each head's attended latent into its values, gates them, and applies the output projection. The block
 * starts at `first_row` of the layer's input. */
static void expand_outputs(const Mla *mla, Pass *pass, const HeadBlock *block, const Operand *input,
                           uint32_t first_row, Buffer out) {
    Buffer values = buffer_rows(block->values.values, 0, out.rows);
    multiply_heads(pass->device, mla->weights.spec.heads, block, &mla->weights.values, &block->latents,
                   values);
    if (mla->weights.spec.gated) {
        Product product = linear_product(&mla->gate, buffer_rows(block->gates, 0, out.rows));
        product.first_row = first_row;
        pass->device->ops->multiply(pass->device, input, &product, 1);
        pass->device->ops->sigmoid_gate(pass->device, values, product.out);
    }
    pass->device->ops->reset_operand(pass->device, &block->values);
    linear_apply(&mla->output, pass, &block->values, out);
    pass_add_time(pass, WORK_DENSE);
}

/* Computes the rows that the cache takes, and the queries' latents if they have any. */
static void compress(const Mla *mla, Pass *pass, const Operand *input, Buffer keys, Buffer query_latents) {
    const MlaSpec *spec = &mla->weights.spec;
    Product products[] = {linear_product(&mla->kv_down, keys),
                          linear_product(&mla->query_down, query_latents)};
    pass->device->ops->multiply(pass->device, input, products, spec->query_rank ? 2 : 1);
    if (spec->query_rank)
        norm_apply(mla->query_norm, pass, query_latents, query_latents);
    Buffer latents = buffer_columns(keys, 0, spec->latent_size);
    norm_apply(mla->latent_norm, pass, latents, latents);
    if (spec->rope)
        rope_apply(spec->rope, pass, buffer_columns(keys, spec->latent_size, spec->shared_size),
                   spec->shared_size);
    pass_add_time(pass, WORK_DENSE);
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const Mla *mla = (const Mla *)layer;
    const MlaSpec *spec = &mla->weights.spec;
    MlaScratch work = take_scratch(mla, &pass->scratch, in);
    list_head_rows(spec, &work.block);
    compress(mla, pass, &work.input, work.keys, work.query_input.values);
    float scale = rope_score_factor(spec->rope) / sqrtf((float)(spec->plain_size + spec->shared_size));
    AttentionArgs args = {.scale = scale, .selector = spec->selector};
    if (spec->selector)
        args.chosen = spec->selector->select(spec->selector, pass, &work.input, &work.query_input);

    for (; args.first_row < in.rows; args.first_row += BLOCK_TOKENS) {
        uint32_t count = min_u64(BLOCK_TOKENS, in.rows - args.first_row);
        args.queries = buffer_rows(work.block.absorbed, 0, count);
        args.keys = buffer_rows(work.keys, args.first_row, count);
        args.out = buffer_rows(work.block.attended, 0, count);
        TRY(pass_check(pass));
        absorb_queries(mla, pass, &work.block, &work.query_input, &args);
        kv_layer_attend(&mla->kv, pass, &args);
        expand_outputs(mla, pass, &work.block, &work.input, args.first_row,
                       buffer_rows(out, args.first_row, count));
    }
    return STATUS_OK;
}

MlaSpec mla_read(NetworkBuilder *builder, uint32_t width) {
    MlaSpec spec = {.width = width, .norm_epsilon = 1e-6f};
    spec.heads = config_count(builder, "num_attention_heads|attention.head_count");
    spec.query_rank = config_count_or(builder, "q_lora_rank|attention.q_lora_rank", 0);
    spec.latent_size = config_count(builder, "kv_lora_rank|attention.kv_lora_rank");
    /* A model without RoPE may state that its heads share nothing. */
    const char *shared = "qk_rope_head_dim|rope.dimension_count";
    spec.shared_size = config_value(builder, shared) && config_count_or(builder, shared, 0) == 0
                           ? 0
                           : config_count(builder, shared);
    /* GGUFs that hold kv_b whole lack the keys that end in _mla. */
    spec.value_size = config_count(builder, "v_head_dim|attention.value_length_mla|attention.value_length");
    spec.plain_size = config_count(builder, "qk_nope_head_dim|attention.key_length_mla|attention.key_length");
    if (builder_reads_gguf(builder))
        spec.plain_size -= min_u64(spec.plain_size, spec.shared_size);
    return spec;
}

const Layer *mla_create(NetworkBuilder *builder, const MlaSpec *spec) {
    uint32_t query_size = spec->plain_size + spec->shared_size;
    uint32_t key_size = spec->latent_size + spec->shared_size;
    if (spec->plain_size == 0 || query_size > MAX_HEAD_SIZE || spec->value_size > MAX_HEAD_SIZE ||
        spec->heads > MAX_HEADS)
        builder_fail(
            builder, STATUS_UNSUPPORTED,
            "latent attention with %u heads, keys of %u + %u values and values of %u is not supported",
            spec->heads, spec->plain_size, spec->shared_size, spec->value_size);
    Mla *mla = builder_allocate(builder, sizeof *mla);
    if (!mla)
        return NULL;
    mla->kv.layer = (Layer){.forward = forward, .measure = measure};
    mla->weights.spec = *spec;
    kv_layer_init(&mla->kv, builder,
                  (KvCache){.type = builder->kv_type,
                            .heads = 1,
                            .key_size = key_size,
                            .value_size = spec->latent_size,
                            .latent = true,
                            .scattered = spec->selector != NULL},
                  0);
    if (spec->query_rank) {
        linear_init(&mla->query_down, builder, "attn_q_a|self_attn.q_a_proj", spec->query_rank, spec->width);
        mla->query_norm = norm_create(builder, "attn_q_a_norm|self_attn.q_a_layernorm", spec->query_rank,
                                      spec->norm_epsilon);
        linear_init(&mla->query, builder, "attn_q_b|self_attn.q_b_proj", spec->heads * query_size,
                    spec->query_rank);
    } else {
        linear_init(&mla->query, builder, "attn_q|self_attn.q_proj", spec->heads * query_size, spec->width);
    }
    linear_init(&mla->kv_down, builder, "attn_kv_a_mqa|self_attn.kv_a_proj_with_mqa", key_size, spec->width);
    mla->latent_norm = norm_create(builder, "attn_kv_a_norm|self_attn.kv_a_layernorm", spec->latent_size,
                                   spec->norm_epsilon);
    mla_weights_init(&mla->weights, builder);
    if (spec->gated)
        linear_init(&mla->gate, builder, "attn_gate|self_attn.g_proj", spec->heads * spec->value_size,
                    spec->width);
    linear_init(&mla->output, builder, "attn_output|self_attn.o_proj", spec->width,
                spec->heads * spec->value_size);
    NETWORK_NEEDS(builder->network, builder->layer, copy);
    kv_layer_use_attention(&mla->kv, builder, spec->heads, false, spec->selector);
    builder_count_attention(builder, (uint64_t)spec->heads * (key_size + spec->latent_size),
                            spec->selector ? spec->selector->reach : 0);
    return &mla->kv.layer;
}
