#include "runtime/layers/recurrent/delta_net.h"

#include "runtime/layers/recurrent/convolution.h"

/* Two projections of the input. If they are fused, the first is both. */
typedef struct {
    bool fused;
    Linear linears[2];
} ProjectionPair;

typedef struct {
    Layer layer;
    ProjectionPair qkv_and_gates, strengths_and_decays;
    ShortConvolution convolution;
    DeltaMemory memory;
} DeltaNet;

static size_t pair_products(const ProjectionPair *pair, Buffer fused, Buffer first, Buffer second,
                            Product *products) {
    products[0] = linear_product(&pair->linears[0], pair->fused ? fused : first);
    products[1] = linear_product(&pair->linears[1], second);
    return pair->fused ? 1 : 2;
}

/* Copies a fused projection's output into its parts. A row of `fused` has, for each key head in turn, that
 * head's share of every part. A part with gaps between its rows is put together in `spare`. */
static void separate(Device *device, Buffer fused, uint32_t key_heads, const Buffer *parts, size_t count,
                     Buffer spare) {
    Buffer by_head = buffer_split(fused, fused.columns / key_heads);
    uint32_t column = 0;
    for (const Buffer *part = parts; part < parts + count; part++) {
        uint32_t share = part->columns / key_heads;
        bool has_gaps = part->stride != part->columns;
        Buffer whole = has_gaps ? (Buffer){.memory = spare.memory,
                                           .rows = part->rows,
                                           .columns = part->columns,
                                           .stride = part->columns}
                                : *part;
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

typedef struct {
    Operand input, answers;
    Buffer qkv, convolved;
    DeltaInputs inputs;  /* whose queries, keys and values are the parts of `convolved` */
    Buffer wide, narrow; /* what the two fused projections give; without rows where they are not fused */
} DeltaNetScratch;

static DeltaNetScratch take_scratch(const DeltaNet *net, Scratch *scratch, Buffer in) {
    const DeltaSpec *spec = &net->memory.spec;
    uint32_t channels = net->convolution.weights.columns;
    uint32_t value_width = spec->value_heads * spec->value_size;
    DeltaNetScratch taken;
    taken.input = scratch_operand(scratch, in);
    taken.qkv = scratch_buffer(scratch, in.rows, channels);
    taken.convolved = scratch_buffer(scratch, in.rows, channels);
    split_qkv(spec, taken.convolved, &taken.inputs);
    taken.inputs.gates = scratch_buffer(scratch, in.rows, value_width);
    taken.inputs.strengths = scratch_buffer(scratch, in.rows, spec->value_heads);
    taken.inputs.decays = scratch_buffer(scratch, in.rows, spec->value_heads);
    taken.wide = scratch_buffer(scratch, net->qkv_and_gates.fused ? in.rows : 0, channels + value_width);
    taken.narrow =
        scratch_buffer(scratch, net->strengths_and_decays.fused ? in.rows : 0, 2 * (size_t)spec->value_heads);
    /* Once `qkv` is convolved, its memory is free. */
    Buffer answers = {
        .memory = taken.qkv.memory, .rows = in.rows, .columns = value_width, .stride = value_width};
    taken.answers = scratch_operand(scratch, answers);
    return taken;
}

static void measure(const Layer *layer, Scratch *scratch, Buffer in) {
    DeltaNetScratch work = take_scratch((const DeltaNet *)layer, scratch, in);
    convolution_measure(scratch, work.qkv);
    delta_memory_measure(scratch, &work.inputs);
}

/* Fills `qkv`, and the gates, strengths and decays of the inputs. */
static void project(const DeltaNet *net, Pass *pass, const DeltaNetScratch *work) {
    const DeltaSpec *spec = &net->memory.spec;
    Device *device = pass->device;
    DeltaInputs parts = work->inputs;
    split_qkv(spec, work->qkv, &parts);
    Product products[4];
    size_t count = pair_products(&net->qkv_and_gates, work->wide, work->qkv, parts.gates, products);
    count += pair_products(&net->strengths_and_decays, work->narrow, parts.strengths, parts.decays,
                           products + count);
    device->ops->multiply(device, &work->input, products, count);
    pass_add_time(pass, WORK_DENSE);
    if (net->qkv_and_gates.fused)
        separate(device, work->wide, spec->key_heads,
                 (Buffer[]){parts.queries, parts.keys, parts.values, parts.gates}, 4, work->convolved);
    if (net->strengths_and_decays.fused)
        separate(device, work->narrow, spec->key_heads, (Buffer[]){parts.strengths, parts.decays}, 2,
                 work->convolved);
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const DeltaNet *net = (const DeltaNet *)layer;
    DeltaNetScratch work = take_scratch(net, &pass->scratch, in);
    project(net, pass, &work);
    convolution_apply(&net->convolution, pass, work.qkv, work.convolved);
    delta_memory_apply(&net->memory, pass, &work.inputs, &work.answers, out);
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
    net->layer = (Layer){.forward = forward, .measure = measure};
    delta_memory_init(&net->memory, builder, spec, &names, 1);
    uint32_t heads = spec->value_heads;
    uint32_t value_width = heads * spec->value_size;
    uint32_t channels = 2 * spec->key_heads * spec->key_size + value_width;
    convolution_init(&net->convolution, builder, "ssm_conv1d|linear_attn.conv1d", channels, spec->taps, 1);

    Linear *wide = net->qkv_and_gates.linears;
    Linear *narrow = net->strengths_and_decays.linears;
    net->qkv_and_gates.fused = fusion.qkv_and_gates;
    if (fusion.qkv_and_gates) {
        linear_init(wide, builder, "ssm_in|linear_attn.in_proj_qkvz", channels + value_width, spec->width);
    } else {
        linear_init(wide, builder, "attn_qkv|linear_attn.in_proj_qkv", channels, spec->width);
        linear_init(&wide[1], builder, "attn_gate|linear_attn.in_proj_z", value_width, spec->width);
    }
    net->strengths_and_decays.fused = fusion.strengths_and_decays;
    if (fusion.strengths_and_decays) {
        linear_init(narrow, builder, "ssm_ba|linear_attn.in_proj_ba", 2 * heads, spec->width);
    } else {
        linear_init(narrow, builder, "ssm_beta|linear_attn.in_proj_b", heads, spec->width);
        linear_init(&narrow[1], builder, "ssm_alpha|linear_attn.in_proj_a", heads, spec->width);
    }
    return &net->layer;
}
