#include "runtime/layers/recurrent/mamba.h"

#include "runtime/layers/recurrent/convolution.h"

typedef struct {
    Layer layer;
    Linear projection;
    ShortConvolution convolution;
    DeltaMemory memory;
} Mamba;

typedef struct {
    Operand input, answers;
    /* A row of `projected` has the gates (z), the channels to convolve, and a decay (dt) for each head. */
    Buffer projected, channels;
    /* A row of `convolved` has the values (x), the keys (B) and the queries (C). */
    Buffer convolved;
    DeltaInputs inputs;
} MambaScratch;

static MambaScratch take_scratch(const Mamba *mamba, Scratch *scratch, Buffer in) {
    const DeltaSpec *spec = &mamba->memory.spec;
    size_t value_width = (size_t)spec->value_heads * spec->value_size;
    size_t key_width = (size_t)spec->key_heads * spec->key_size;
    size_t channels = mamba->convolution.weights.columns;
    MambaScratch taken;
    taken.input = scratch_operand(scratch, in);
    taken.projected = scratch_buffer(scratch, in.rows, mamba->projection.weights.rows);
    taken.channels = buffer_columns(taken.projected, value_width, channels);
    taken.convolved = scratch_buffer(scratch, in.rows, channels);
    taken.inputs =
        (DeltaInputs){.gates = buffer_columns(taken.projected, 0, value_width),
                      .decays = buffer_columns(taken.projected, value_width + channels, spec->value_heads),
                      .values = buffer_columns(taken.convolved, 0, value_width),
                      .keys = buffer_columns(taken.convolved, value_width, key_width),
                      .queries = buffer_columns(taken.convolved, value_width + key_width, key_width)};
    taken.answers = scratch_new_operand(scratch, in.rows, value_width);
    return taken;
}

static void measure(const Layer *layer, Scratch *scratch, Buffer in) {
    MambaScratch work = take_scratch((const Mamba *)layer, scratch, in);
    convolution_measure(scratch, work.channels);
    delta_memory_measure(scratch, &work.inputs);
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const Mamba *mamba = (const Mamba *)layer;
    MambaScratch work = take_scratch(mamba, &pass->scratch, in);
    linear_apply(&mamba->projection, pass, &work.input, work.projected);
    pass_add_time(pass, WORK_DENSE);
    convolution_apply(&mamba->convolution, pass, work.channels, work.convolved);
    delta_memory_apply(&mamba->memory, pass, &work.inputs, &work.answers, out);
    return STATUS_OK;
}

/* Published models leave their time steps between 0 and infinity. Infinity reaches us as null, or as the
 * object that transformers writes for it. */
static void refuse_step_limits(NetworkBuilder *builder) {
    const json_t *limits = config_value(builder, "mamba_dt_limit|time_step_limit");
    if (json_number_value(json_array_get(limits, 0)) > 0 || json_is_number(json_array_get(limits, 1)))
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "a time_step_limit other than 0 to infinity is not supported");
}

static uint32_t read_head_size(NetworkBuilder *builder, uint32_t width, uint32_t heads) {
    if (config_value(builder, "mamba_head_dim"))
        return config_count(builder, "mamba_head_dim");
    uint64_t inner = builder_reads_gguf(builder)
                         ? config_count(builder, "ssm.inner_size")
                         : (uint64_t)width * config_count_or(builder, "mamba_expand", 2);
    if (inner % heads != 0 || inner > MAX_DIMENSION)
        builder_fail(builder, STATUS_DAMAGED, "its Mamba layers' %llu values cannot be shared among %u heads",
                     (unsigned long long)inner, heads);
    return builder_ok(builder) ? (uint32_t)(inner / heads) : 1;
}

DeltaSpec mamba_read(NetworkBuilder *builder, uint32_t width, float norm_epsilon) {
    refuse_step_limits(builder);
    DeltaSpec spec = {
        .width = width, .state_space = true, .gate = NORM_GATE_SILU_FIRST, .norm_epsilon = norm_epsilon};
    spec.key_heads = config_count(builder, "mamba_n_groups|n_groups|ssm.group_count");
    spec.key_size = config_count(builder, "mamba_d_state|ssm_state_size|ssm.state_size");
    spec.value_heads = config_count(builder, "mamba_n_heads|mamba_num_heads|ssm.time_step_rank");
    spec.value_size = read_head_size(builder, width, spec.value_heads);
    spec.taps = config_count_or(builder, "mamba_d_conv|conv_kernel|ssm.conv_kernel", 4);
    return spec;
}

const Layer *mamba_create(NetworkBuilder *builder, const DeltaSpec *spec) {
    static const DeltaNames names = {.rates = "ssm_a|mixer.A_log|mamba.A_log",
                                     .decay_bias = "ssm_dt.bias|mixer.dt_bias|mamba.dt_bias",
                                     .skips = "ssm_d|mixer.D|mamba.D",
                                     .norm = "ssm_norm|mixer.norm|mamba.norm",
                                     .output = "ssm_out|mixer.out_proj|mamba.out_proj"};
    Mamba *mamba = builder_allocate(builder, sizeof *mamba);
    if (!mamba)
        return NULL;
    mamba->layer = (Layer){.forward = forward, .measure = measure};
    delta_memory_init(&mamba->memory, builder, spec, &names, 1);
    uint32_t value_width = spec->value_heads * spec->value_size;
    uint32_t channels = value_width + 2 * spec->key_heads * spec->key_size;
    linear_init(&mamba->projection, builder, "ssm_in|mixer.in_proj|mamba.in_proj",
                value_width + channels + spec->value_heads, spec->width);
    convolution_init(&mamba->convolution, builder, "ssm_conv1d|mixer.conv1d|mamba.conv1d", channels,
                     spec->taps, 1);
    return &mamba->layer;
}
