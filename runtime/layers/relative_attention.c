#include "runtime/layers/relative_attention.h"

#include <math.h>

#include "kernels/mixing.h"
#include "runtime/layers/attention/attend.h"
#include "runtime/layers/recurrent/residual_convolution.h"

/* The projections of the queries' input. */
enum { QUERIES, FEATURES, SINKS, GATES, QUERY_PROJECTIONS };
/* Keys and values are made in the same way. */
enum { KEYS, VALUES, CACHED_PARTS };

typedef struct {
    Matrix projection;
    Matrix tap_projection; /* has no rows unless the taps are dynamic */
    ShortConvolution convolution;
} CachedPart;

typedef struct {
    KvLayer kv;
    RelativeAttentionSpec spec;
    Matrix projections[QUERY_PROJECTIONS], output;
    CachedPart parts[CACHED_PARTS];
    Buffer query_weight, feature_weight; /* applied before the clipping */
    Buffer bias_table;
} RelativeAttention;

typedef struct {
    Operand inputs[ATTENTION_INPUTS], attended;
    Buffer projected[QUERY_PROJECTIONS];
    Buffer unconvolved[CACHED_PARTS], token_taps[CACHED_PARTS], cached[CACHED_PARTS];
    KvRoom room;
} RelativeAttentionScratch;

static bool has_own_reader(const RelativeAttentionSpec *spec, size_t input) {
    return input == INPUT_OF_QUERIES || spec->readers[input] != spec->readers[INPUT_OF_QUERIES];
}

static RelativeAttentionScratch take_scratch(const RelativeAttention *attention, Scratch *scratch,
                                             uint32_t rows) {
    RelativeAttentionScratch taken;
    for (size_t i = 0; i < ATTENTION_INPUTS; i++)
        taken.inputs[i] = has_own_reader(&attention->spec, i)
                              ? scratch_new_operand(scratch, rows, attention->spec.width)
                              : taken.inputs[INPUT_OF_QUERIES];
    for (size_t i = 0; i < QUERY_PROJECTIONS; i++)
        taken.projected[i] = scratch_buffer(scratch, rows, attention->projections[i].rows);
    for (size_t i = 0; i < CACHED_PARTS; i++) {
        const CachedPart *part = &attention->parts[i];
        taken.unconvolved[i] = scratch_buffer(scratch, rows, part->projection.rows);
        taken.token_taps[i] = scratch_buffer(scratch, rows, part->tap_projection.rows);
        taken.cached[i] = scratch_buffer(scratch, rows, part->projection.rows);
    }
    taken.attended = scratch_new_operand(scratch, rows, attention->output.columns);
    taken.room = kv_layer_room(&attention->kv, scratch, rows);
    return taken;
}

static void measure(const Layer *layer, Scratch *scratch, Buffer in) {
    const RelativeAttention *attention = (const RelativeAttention *)layer;
    RelativeAttentionScratch work = take_scratch(attention, scratch, in.rows);
    for (size_t i = 0; i < ATTENTION_INPUTS; i++)
        layer_measure(attention->spec.readers[i], scratch, in);
    for (size_t i = 0; i < CACHED_PARTS; i++)
        convolution_measure(scratch, work.unconvolved[i]);
}

static void project(const RelativeAttention *attention, Pass *pass, const RelativeAttentionScratch *work) {
    Device *device = pass->device;
    Product products[QUERY_PROJECTIONS];
    for (size_t i = 0; i < QUERY_PROJECTIONS; i++)
        products[i] = (Product){.weights = &attention->projections[i], .out = work->projected[i]};
    device->ops->multiply(device, &work->inputs[INPUT_OF_QUERIES], products, QUERY_PROJECTIONS);
    for (size_t i = 0; i < CACHED_PARTS; i++) {
        const CachedPart *part = &attention->parts[i];
        Product pair[] = {{.weights = &part->projection, .out = work->unconvolved[i]},
                          {.weights = &part->tap_projection, .out = work->token_taps[i]}};
        device->ops->multiply(device, &work->inputs[INPUT_OF_KEYS + i], pair,
                              attention->spec.dynamic_taps ? 2 : 1);
    }
    pass_add_time(pass, WORK_DENSE);
}

static void clip_heads(Pass *pass, Buffer x, HeadClip clip) {
    for (uint32_t s = 0; s < pass->request.sequence_count; s++) {
        const Sequence *sequence = &pass->request.sequences[s];
        clip.position = sequence->position;
        pass->device->ops->mixing->clip_heads(pass->device, sequence_rows(sequence, x), &clip);
    }
}

/* Convolves the keys and values, and bounds the length of every head. */
static void shape_heads(const RelativeAttention *attention, Pass *pass,
                        const RelativeAttentionScratch *work) {
    const RelativeAttentionSpec *spec = &attention->spec;
    for (size_t i = 0; i < CACHED_PARTS; i++)
        residual_convolution_apply(&attention->parts[i].convolution, pass, work->unconvolved[i],
                                   work->token_taps[i], work->cached[i]);
    pass->device->ops->rms_norm(pass->device, work->cached[VALUES], work->cached[VALUES],
                                (Buffer){.columns = spec->head_size}, spec->norm_epsilon);
    HeadClip clip = {
        .size = spec->head_size, .limit = spec->length_limit, .growth_start = spec->growth_start};
    clip_heads(pass, work->cached[KEYS], clip);
    clip.weight = attention->query_weight;
    clip.growth = spec->growth;
    clip_heads(pass, work->projected[QUERIES], clip);
    clip.size = spec->feature_size;
    clip.weight = attention->feature_weight;
    clip.limit = spec->feature_limit;
    clip_heads(pass, work->projected[FEATURES], clip);
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    const RelativeAttention *attention = (const RelativeAttention *)layer;
    const RelativeAttentionSpec *spec = &attention->spec;
    RelativeAttentionScratch work = take_scratch(attention, &pass->scratch, in.rows);
    for (size_t i = 0; i < ATTENTION_INPUTS; i++)
        if (has_own_reader(spec, i))
            TRY(layer_run(spec->readers[i], pass, in, work.inputs[i].values));
    project(attention, pass, &work);
    shape_heads(attention, pass, &work);
    AttentionArgs args = {.queries = work.projected[QUERIES],
                          .keys = work.cached[KEYS],
                          .values = work.cached[VALUES],
                          .out = work.attended.values,
                          .room = work.room,
                          .scale = 1 / sqrtf((float)spec->head_size),
                          .sinks = work.projected[SINKS],
                          .relative = {work.projected[FEATURES], attention->bias_table}};
    kv_layer_attend(&attention->kv, pass, &args);

    Device *device = pass->device;
    device->ops->sigmoid_gate(device, work.attended.values, work.projected[GATES]);
    device->ops->multiply(device, &work.attended, &(Product){.weights = &attention->output, .out = out}, 1);
    pass_add_time(pass, WORK_DENSE);
    return STATUS_OK;
}

/* A GGUF has a row for each distance, from 0 up. The kernels want a row for each feature, ending at distance
 * 0. */
static void table_from_gguf(const void *context, const Matrix *stored, void *to) {
    (void)context;
    for (size_t distance = 0; distance < stored->rows; distance++) {
        float features[MAX_HEAD_SIZE];
        matrix_decode_row(stored, distance, features);
        for (size_t i = 0; i < stored->columns; i++)
            ((float *)to)[(i + 1) * stored->rows - 1 - distance] = features[i];
    }
}

/* A checkpoint has a row for each feature, which starts at distance 0. */
static void table_from_checkpoint(const void *context, const Matrix *stored, void *to) {
    (void)context;
    for (size_t i = 0; i < stored->rows; i++) {
        float *row = (float *)to + i * stored->columns;
        matrix_decode_row(stored, i, row);
        for (size_t near = 0, far = stored->columns - 1; near < far; near++, far--) {
            float kept = row[near];
            row[near] = row[far];
            row[far] = kept;
        }
    }
}

static void keep_bias_table(RelativeAttention *attention, NetworkBuilder *builder) {
    const char *names = "attn_rel_bias|attn.rel_logits_proj.proj|self_attn.rel_logits_proj.proj";
    uint32_t features = attention->spec.feature_size;
    uint32_t extent = attention->spec.extent;
    attention->bias_table = (Buffer){.rows = features, .columns = extent, .stride = extent};
    Resident table = {.vector = &attention->bias_table};
    if (builder_reads_gguf(builder)) {
        table.stored = weights_stored(builder, names, extent, features);
        table.derive = table_from_gguf;
    } else {
        table.stored = weights_stored(builder, names, features, extent);
        table.derive = table_from_checkpoint;
    }
    weights_keep(builder, table);
}

/* Keeps a matrix with a row for each head as one long row. */
static void keep_head_weights(NetworkBuilder *builder, const char *names, uint32_t heads, uint32_t size,
                              Buffer *vector) {
    *vector = (Buffer){.rows = 1, .columns = heads * size, .stride = heads * size};
    weights_keep(builder,
                 (Resident){.stored = weights_stored(builder, names, heads, size), .vector = vector});
}

static void create_cached_parts(RelativeAttention *attention, NetworkBuilder *builder) {
    static const struct {
        const char *projection, *tap_projection;
        ResidualConvolutionNames convolution;
    } names[CACHED_PARTS] = {
        [KEYS] = {.projection = "attn_k|attn.wk_dv|self_attn.k_proj",
                  .tap_projection = "attn_k_conv_proj|attn.k_sconv.weight_proj|self_attn.k_sconv.weight_proj",
                  .convolution = {"attn_k_conv|attn.k_sconv|self_attn.k_sconv.conv1d",
                                  "attn_k_conv|attn.k_sconv.static_w|self_attn.k_sconv.static_weight"}},
        [VALUES] = {.projection = "attn_v|attn.wv_dv|self_attn.v_proj",
                    .tap_projection =
                        "attn_v_conv_proj|attn.v_sconv.weight_proj|self_attn.v_sconv.weight_proj",
                    .convolution = {"attn_v_conv|attn.v_sconv|self_attn.v_sconv.conv1d",
                                    "attn_v_conv|attn.v_sconv.static_w|self_attn.v_sconv.static_weight"}}};
    const RelativeAttentionSpec *spec = &attention->spec;
    uint32_t channels = spec->kv_heads * spec->head_size;
    for (size_t i = 0; i < CACHED_PARTS; i++) {
        CachedPart *part = &attention->parts[i];
        weights_matrix(builder, names[i].projection, channels, spec->width, &part->projection);
        residual_convolution_init(&part->convolution, builder, names[i].convolution, channels, spec->taps,
                                  spec->dynamic_taps ? spec->kv_heads : 0);
        if (spec->dynamic_taps)
            weights_matrix(builder, names[i].tap_projection, spec->kv_heads * spec->taps, spec->width,
                           &part->tap_projection);
    }
}

static void create_query_parts(RelativeAttention *attention, NetworkBuilder *builder) {
    const RelativeAttentionSpec *spec = &attention->spec;
    const struct {
        const char *names;
        uint32_t size; /* for each head */
    } parts[QUERY_PROJECTIONS] = {
        [QUERIES] = {"attn_q|attn.wq_du|self_attn.q_proj", spec->head_size},
        [FEATURES] = {"attn_rel|attn.wr_du|self_attn.r_proj", spec->feature_size},
        [SINKS] = {"attn_sink_proj|attn.attn_sink_proj|self_attn.sink_proj", 1},
        [GATES] = {"attn_gate|attn.gate_attn|self_attn.gate_proj", spec->head_size}};
    for (size_t i = 0; i < QUERY_PROJECTIONS; i++)
        weights_matrix(builder, parts[i].names, spec->heads * parts[i].size, spec->width,
                       &attention->projections[i]);
    keep_head_weights(builder, "attn_q_clip|attn.q_l2_clip.scale|self_attn.q_l2_clip.scale", spec->heads,
                      spec->head_size, &attention->query_weight);
    keep_head_weights(builder, "attn_rel_clip|attn.rel_l2_clip.scale|self_attn.rel_l2_clip.scale",
                      spec->heads, spec->feature_size, &attention->feature_weight);
}

const Layer *relative_attention_create(NetworkBuilder *builder, const RelativeAttentionSpec *spec) {
    if (spec->heads % spec->kv_heads != 0)
        builder_fail(builder, STATUS_DAMAGED, "its %u attention heads cannot share %u KV heads", spec->heads,
                     spec->kv_heads);
    if (spec->heads > MAX_HEADS || spec->feature_size > MAX_HEAD_SIZE)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "%u heads with %u features of relative position are beyond the limit, %d with %d",
                     spec->heads, spec->feature_size, MAX_HEADS, MAX_HEAD_SIZE);
    RelativeAttention *attention = builder_allocate(builder, sizeof *attention);
    if (!attention)
        return NULL;
    attention->kv.layer = (Layer){.forward = forward, .measure = measure};
    attention->spec = *spec;
    KvCache shape = {.type = builder->kv_type,
                     .heads = spec->kv_heads,
                     .key_size = spec->head_size,
                     .value_size = spec->head_size};
    kv_layer_init(&attention->kv, builder, shape, spec->window);

    uint32_t query_width = spec->heads * spec->head_size;
    create_query_parts(attention, builder);
    create_cached_parts(attention, builder);
    keep_bias_table(attention, builder);
    weights_matrix(builder, "attn_output|attn.wo_ud|self_attn.o_proj", spec->width, query_width,
                   &attention->output);
    kv_layer_use_dense_attention(&attention->kv, builder, spec->heads,
                                 (AttentionCase){.sinks = true,
                                                 .sinks_by_token = true,
                                                 .relative_size = spec->feature_size,
                                                 .relative_extent = spec->extent});
    builder_use_kernel(builder, (KernelCheck){.kind = CHECK_CLIP_AND_BYPASS,
                                              .rows = {.runs = spec->heads, .size = spec->head_size}});
    builder_count_attention(builder, 2 * (uint64_t)query_width, spec->window);
    return &attention->kv.layer;
}
