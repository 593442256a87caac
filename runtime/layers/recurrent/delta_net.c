#include "runtime/layers/recurrent/delta_net.h"

#include "runtime/layers/recurrent/convolution.h"

/* Two projections of the input. If they are fused, the first is both. */
typedef struct {
    bool fused;
    Linear linears[2];
} Pair;

typedef struct {
    Layer layer;
    Pair qkv_and_gates, strengths_and_decays;
    ShortConvolution convolution;
    DeltaMemory memory;
} DeltaNet;

static size_t pair_products(const Pair *pair, Buffer fused, Buffer first, Buffer second, Product *products) {
    products[0] = linear_product(&pair->linears[0], pair->fused ? fused : first);
    products[1] = linear_product(&pair->linears[1], second);
    return pair->fused ? 1 : 2;
}

/* A row of `fused` has, for each key head in turn, that head's share of every part. A part with gaps between
 * its rows is put together in `spare`. */
static void separate(Device *device, Buffer fused, uint32_t key_heads, const Buffer *parts, size_t count,
                     Buffer spare) {
    Buffer by_head = buffer_split(fused, fused.columns / key_heads);
    uint32_t column = 0;
    for (const Buffer *part = parts; part < parts + count; part++) {
        uint32_t share = part->columns / key_heads;
        bool has_gaps = part->stride != part->columns;
        Buffer whole = has_gaps ? (Buffer){spare.memory, part->rows, part->columns, part->columns} : *part;
        device->ops->copy(device, buffer_split(whole, share), buffer_columns(by_head, column, share));
        if (has_gaps)
            device->ops->copy(device, *part, whole);
        column += share;
    }
}

static void split_qkv(const DeltaSpec *spec, Buffer qkv, DeltaInputs *inputs) {
    size_t key_width = (size_t)spec->key_heads * spec->key_size;
    inputs->queries = buffer_columns(qkv, 0, key_width);
    inputs->keys = buffer_columns(qkv, key_width, key_width);
    inputs->values = buffer_columns(qkv, 2 * key_width, qkv.columns - 2 * key_width);
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const DeltaNet *net = (const DeltaNet *)layer;
    const DeltaSpec *spec = &net->memory.spec;
    uint32_t channels = net->convolution.weights.columns, value_width = spec->value_heads * spec->value_size;
    Operand input = pass_operand(pass, in);
    Buffer qkv = pass_buffer(pass, in.rows, channels), convolved = pass_buffer(pass, in.rows, channels);
    DeltaInputs inputs;
    inputs.gates = pass_buffer(pass, in.rows, value_width);
    inputs.strengths = pass_buffer(pass, in.rows, spec->value_heads);
    inputs.decays = pass_buffer(pass, in.rows, spec->value_heads);
    Buffer wide = pass_buffer(pass, net->qkv_and_gates.fused ? in.rows : 0, channels + value_width);
    Buffer narrow =
        pass_buffer(pass, net->strengths_and_decays.fused ? in.rows : 0, 2 * (size_t)spec->value_heads);
    /* Once `qkv` is convolved, its memory is free. */
    Operand answers = pass_operand(pass, (Buffer){qkv.memory, in.rows, value_width, value_width});
    if (pass_is_measuring(pass))
        return STATUS_OK;

    Device *device = pass->device;
    Product products[4];
    size_t count = pair_products(&net->qkv_and_gates, wide, qkv, inputs.gates, products);
    count +=
        pair_products(&net->strengths_and_decays, narrow, inputs.strengths, inputs.decays, products + count);
    device->ops->multiply(device, &input, products, count);
    pass_add_time(pass, WORK_DENSE);
    split_qkv(spec, qkv, &inputs);
    if (net->qkv_and_gates.fused)
        separate(device, wide, spec->key_heads,
                 (Buffer[]){inputs.queries, inputs.keys, inputs.values, inputs.gates}, 4, convolved);
    if (net->strengths_and_decays.fused)
        separate(device, narrow, spec->key_heads, (Buffer[]){inputs.strengths, inputs.decays}, 2, convolved);

    convolution_apply(&net->convolution, pass, qkv, convolved);
    split_qkv(spec, convolved, &inputs);
    delta_memory_apply(&net->memory, pass, &inputs, &answers, out);
    return STATUS_OK;
}

const Layer *delta_net_create(NetworkBuilder *builder, const DeltaSpec *spec, DeltaNetFusion fusion) {
    static const DeltaNames names = {.rates = "ssm_a|linear_attn.A_log",
                                     .decay_bias = "ssm_dt.bias|linear_attn.dt_bias",
                                     .norm = "ssm_norm|linear_attn.norm",
                                     .output = "ssm_out|linear_attn.out_proj"};
    DeltaNet *net = builder_allocate(builder, sizeof *net);
    if (!net)
        return NULL;
    net->layer.forward = forward;
    delta_memory_init(&net->memory, builder, spec, &names, 1);
    uint32_t heads = spec->value_heads, value_width = heads * spec->value_size;
    uint32_t channels = 2 * spec->key_heads * spec->key_size + value_width;
    convolution_init(&net->convolution, builder, "ssm_conv1d|linear_attn.conv1d", channels, spec->taps, 1);

    Linear *wide = net->qkv_and_gates.linears, *narrow = net->strengths_and_decays.linears;
    net->qkv_and_gates.fused = fusion.qkv_and_gates;
    if (fusion.qkv_and_gates) {
        linear_init(wide, builder, "ssm_in|linear_attn.in_proj_qkvz", channels + value_width, spec->width);
    } else {
        linear_init(wide, builder, "attn_qkv|linear_attn.in_proj_qkv", channels, spec->width);
        linear_init(wide + 1, builder, "attn_gate|linear_attn.in_proj_z", value_width, spec->width);
    }
    net->strengths_and_decays.fused = fusion.strengths_and_decays;
    if (fusion.strengths_and_decays) {
        linear_init(narrow, builder, "ssm_ba|linear_attn.in_proj_ba", 2 * heads, spec->width);
    } else {
        linear_init(narrow, builder, "ssm_beta|linear_attn.in_proj_b", heads, spec->width);
        linear_init(narrow + 1, builder, "ssm_alpha|linear_attn.in_proj_a", heads, spec->width);
    }
    return &net->layer;
}
