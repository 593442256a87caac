#include "runtime/layers/recurrent/delta_attention.h"

#include "runtime/layers/recurrent/convolution.h"

enum { QUERY, KEY, VALUE, PARTS };
/* These are each made by two projections, through the size of one head. */
enum { DECAY, GATE, LOW_RANKS };

typedef struct {
    Layer layer;
    Linear projections[PARTS], strengths, down[LOW_RANKS], up[LOW_RANKS];
    ShortConvolution convolutions[PARTS];
    DeltaMemory memory;
} DeltaAttention;

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const DeltaAttention *attention = (const DeltaAttention *)layer;
    const DeltaSpec *spec = &attention->memory.spec;
    Operand input = pass_operand(pass, in), narrow[LOW_RANKS];
    Buffer projected[PARTS], convolved[PARTS], strengths = pass_buffer(pass, in.rows, spec->value_heads);
    Product products[PARTS + LOW_RANKS + 1] = {[PARTS + LOW_RANKS] =
                                                   linear_product(&attention->strengths, strengths)};
    for (size_t i = 0; i < PARTS; i++) {
        projected[i] = pass_buffer(pass, in.rows, attention->projections[i].weights.rows);
        convolved[i] = pass_buffer(pass, in.rows, projected[i].columns);
        products[i] = linear_product(&attention->projections[i], projected[i]);
    }
    for (size_t i = 0; i < LOW_RANKS; i++) {
        narrow[i] = pass_operand(pass, pass_buffer(pass, in.rows, spec->key_size));
        products[PARTS + i] = linear_product(&attention->down[i], narrow[i].values);
    }
    /* Once they are convolved, the projections' memory is free. */
    DeltaInputs inputs = {convolved[QUERY],           convolved[KEY],         convolved[VALUE], strengths,
                          .decays = projected[QUERY], .gates = projected[KEY]};
    Operand answers = pass_operand(pass, projected[VALUE]);
    if (pass_is_measuring(pass))
        return STATUS_OK;

    pass->device->ops->multiply(pass->device, &input, products, COUNT_OF(products));
    pass_add_time(pass, WORK_DENSE);
    for (size_t i = 0; i < PARTS; i++)
        convolution_apply(&attention->convolutions[i], pass, projected[i], convolved[i]);
    pass_add_time(pass, WORK_ATTENTION);
    linear_apply(&attention->up[DECAY], pass, &narrow[DECAY], inputs.decays);
    linear_apply(&attention->up[GATE], pass, &narrow[GATE], inputs.gates);
    pass_add_time(pass, WORK_DENSE);
    delta_memory_apply(&attention->memory, pass, &inputs, &answers, out);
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
    attention->layer.forward = forward;
    delta_memory_init(&attention->memory, builder, spec, &names, spec->key_size);
    uint32_t inner = spec->key_heads * spec->key_size;
    for (size_t i = 0; i < PARTS; i++) {
        linear_init(&attention->projections[i], builder, part_names[i][0], inner, spec->width);
        convolution_init(&attention->convolutions[i], builder, part_names[i][1], inner, spec->taps, 1);
    }
    for (size_t i = 0; i < LOW_RANKS; i++) {
        linear_init(&attention->down[i], builder, low_rank_names[i][0], spec->key_size, spec->width);
        linear_init(&attention->up[i], builder, low_rank_names[i][1], inner, spec->key_size);
    }
    linear_init(&attention->strengths, builder, "ssm_beta|self_attn.b_proj", spec->value_heads, spec->width);
    return &attention->layer;
}
