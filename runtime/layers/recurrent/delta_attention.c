#include "runtime/layers/recurrent/delta_attention.h"

#include "runtime/layers/recurrent/convolution.h"

enum { QUERY, KEY, VALUE, PARTS };
/* These are each made by two projections, through the size of one head. A gate of full rank has only the
 * `down` projection, which then gives all of its values. */
enum { DECAY, GATE, LOW_RANKS };

typedef struct {
    Layer layer;
    Linear projections[PARTS], strengths, down[LOW_RANKS], up[LOW_RANKS];
    ShortConvolution convolutions[PARTS];
    DeltaMemory memory;
} DeltaAttention;

typedef struct {
    Operand input, narrow[LOW_RANKS], answers;
    Buffer projected[PARTS], convolved[PARTS];
    DeltaInputs inputs;
} DeltaAttentionScratch;

static DeltaAttentionScratch take_scratch(const DeltaAttention *attention, Scratch *scratch, Buffer in) {
    const DeltaSpec *spec = &attention->memory.spec;
    DeltaAttentionScratch taken;
    taken.input = scratch_operand(scratch, in);
    for (size_t i = 0; i < PARTS; i++) {
        taken.projected[i] = scratch_buffer(scratch, in.rows, attention->projections[i].weights.rows);
        taken.convolved[i] = scratch_buffer(scratch, in.rows, taken.projected[i].columns);
    }
    for (size_t i = 0; i < LOW_RANKS; i++)
        taken.narrow[i] = scratch_new_operand(scratch, in.rows, attention->down[i].weights.rows);
    /* Once they are convolved, the projections' memory is free for the decays, the gates and the answers. */
    taken.inputs =
        (DeltaInputs){.queries = taken.convolved[QUERY],
                      .keys = taken.convolved[KEY],
                      .values = taken.convolved[VALUE],
                      .strengths = scratch_buffer(scratch, in.rows, spec->value_heads),
                      .decays = taken.projected[QUERY],
                      .gates = spec->full_rank_gate ? taken.narrow[GATE].values : taken.projected[KEY]};
    taken.answers = scratch_operand(scratch, taken.projected[VALUE]);
    return taken;
}

static void measure(const Layer *layer, Scratch *scratch, Buffer in) {
    DeltaAttentionScratch work = take_scratch((const DeltaAttention *)layer, scratch, in);
    for (size_t i = 0; i < PARTS; i++)
        convolution_measure(scratch, work.projected[i]);
    delta_memory_measure(scratch, &work.inputs);
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const DeltaAttention *attention = (const DeltaAttention *)layer;
    DeltaAttentionScratch work = take_scratch(attention, &pass->scratch, in);
    Product products[PARTS + LOW_RANKS + 1];
    size_t count = 0;
    for (size_t i = 0; i < PARTS; i++)
        products[count++] = linear_product(&attention->projections[i], work.projected[i]);
    for (size_t i = 0; i < LOW_RANKS; i++)
        products[count++] = linear_product(&attention->down[i], work.narrow[i].values);
    products[count++] = linear_product(&attention->strengths, work.inputs.strengths);
    pass->device->ops->multiply(pass->device, &work.input, products, count);
    pass_add_time(pass, WORK_DENSE);

    for (size_t i = 0; i < PARTS; i++)
        convolution_apply(&attention->convolutions[i], pass, work.projected[i], work.convolved[i]);
    pass_add_time(pass, WORK_ATTENTION);
    linear_apply(&attention->up[DECAY], pass, &work.narrow[DECAY], work.inputs.decays);
    if (!attention->memory.spec.full_rank_gate)
        linear_apply(&attention->up[GATE], pass, &work.narrow[GATE], work.inputs.gates);
    pass_add_time(pass, WORK_DENSE);
    delta_memory_apply(&attention->memory, pass, &work.inputs, &work.answers, out);
    return STATUS_OK;
}

const Layer *delta_attention_create(NetworkBuilder *builder, const DeltaSpec *spec) {
    static const DeltaNames names = {.rates = "ssm_a|self_attn.A_log",
                                     .decay_bias = "ssm_dt.bias|self_attn.dt_bias",
                                     .norm = "ssm_norm|self_attn.o_norm",
                                     .output = "attn_output|self_attn.o_proj"};
    static const char *const part_names[PARTS][2] = {
        {"attn_q|self_attn.q_proj", "ssm_conv1d_q|self_attn.q_conv1d"},
        {"attn_k|self_attn.k_proj", "ssm_conv1d_k|self_attn.k_conv1d"},
        {"attn_v|self_attn.v_proj", "ssm_conv1d_v|self_attn.v_conv1d"}};
    static const char *const low_rank_names[LOW_RANKS][2] = {
        {"ssm_f_a|self_attn.f_a_proj", "ssm_f_b|self_attn.f_b_proj"},
        {"ssm_g_a|self_attn.g_a_proj", "ssm_g_b|self_attn.g_b_proj"}};
    DeltaAttention *attention = builder_allocate(builder, sizeof *attention);
    if (!attention)
        return NULL;
    attention->layer = (Layer){.forward = forward, .measure = measure};
    delta_memory_init(&attention->memory, builder, spec, &names, spec->key_size);
    uint32_t inner = spec->key_heads * spec->key_size;
    for (size_t i = 0; i < PARTS; i++) {
        linear_init(&attention->projections[i], builder, part_names[i][0], inner, spec->width);
        convolution_init(&attention->convolutions[i], builder, part_names[i][1], inner, spec->taps, 1);
    }
    for (size_t i = 0; i < LOW_RANKS; i++) {
        if (i == GATE && spec->full_rank_gate) {
            linear_init(&attention->down[i], builder, "ssm_g|self_attn.g_proj", inner, spec->width);
            continue;
        }
        linear_init(&attention->down[i], builder, low_rank_names[i][0], spec->key_size, spec->width);
        linear_init(&attention->up[i], builder, low_rank_names[i][1], inner, spec->key_size);
    }
    linear_init(&attention->strengths, builder, "ssm_beta|self_attn.b_proj", spec->value_heads, spec->width);
    return &attention->layer;
}
