#include "runtime/layers/block_residuals.h"

#include "kernels/mixing.h"

static Buffer stream_blocks(Buffer stream, uint32_t width, BlockRange blocks) {
    return buffer_columns(stream, (size_t)blocks.first * width, (size_t)blocks.count * width);
}

BlockRange blocks_of_layers(const BlockSpec *spec, uint32_t layers) {
    return (BlockRange){0, 1 + (uint32_t)divide_up(layers, spec->layers_per_block)};
}

void blocks_widen_stream(NetworkBuilder *builder, const BlockSpec *spec, uint32_t spare) {
    uint32_t count = blocks_of_layers(spec, builder->network->layer_count).count + spare;
    if (count > MAX_RESIDUAL_BLOCKS)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "attention over %u earlier residuals is beyond the limit, %d", count,
                     MAX_RESIDUAL_BLOCKS);
    else
        builder->network->stream_width = count * spec->width;
}

typedef struct {
    Layer layer;
    BlockRange blocks;
    BlockQuery query;
} BlockMix;

static Status run_mix(const Layer *layer, Pass *pass, Buffer stream, Buffer out) {
    const BlockMix *mix = (const BlockMix *)layer;
    pass->device->ops->mixing->attend_blocks(pass->device, out,
                                             stream_blocks(stream, out.columns, mix->blocks), &mix->query);
    return STATUS_OK;
}

const Layer *block_mix_create(NetworkBuilder *builder, const BlockSpec *spec, BlockRange blocks,
                              StoredMatrix query, const char *key_norm_names) {
    BlockMix *mix = builder_allocate(builder, sizeof *mix);
    if (!mix)
        return NULL;
    *mix = (BlockMix){.layer = {.forward = run_mix},
                      .blocks = blocks,
                      .query = {.query = {.rows = 1, .columns = spec->width, .stride = spec->width},
                                .epsilon = spec->epsilon,
                                .scale = spec->scale,
                                .normalises_values = spec->normalises_values}};
    weights_keep(builder, (Resident){.stored = query, .vector = &mix->query.query});
    if (key_norm_names)
        weights_vector(builder, key_norm_names, spec->width, &mix->query.key_weight);
    NETWORK_NEEDS(builder->network, builder->layer, mixing);
    builder_use_kernel(builder, (KernelCheck){.kind = CHECK_BLOCK_ATTENTION,
                                              .rows = {.runs = blocks.count, .size = spec->width}});
    return &mix->layer;
}

static Status copy_embedding(const Layer *layer, Pass *pass, Buffer stream, Buffer out) {
    (void)layer;
    pass->device->ops->copy(pass->device, out, buffer_columns(stream, 0, out.columns));
    return STATUS_OK;
}

const Layer *block_embedding_create(NetworkBuilder *builder) {
    static const Layer layer = {.forward = copy_embedding};
    NETWORK_NEEDS(builder->network, builder->layer, copy);
    return &layer;
}

typedef struct {
    Layer layer;
    const Layer *reader, *inner;
    uint32_t width, block;
} BlockStep;

typedef struct {
    Buffer input, change; /* of the inner layer */
} BlockStepScratch;

static BlockStepScratch take_scratch(const BlockStep *step, Scratch *scratch, Buffer stream) {
    BlockStepScratch taken;
    taken.input = step->reader ? scratch_buffer(scratch, stream.rows, step->width) : stream;
    taken.change = scratch_buffer(scratch, stream.rows, step->width);
    return taken;
}

static void measure_step(const Layer *layer, Scratch *scratch, Buffer stream) {
    const BlockStep *step = (const BlockStep *)layer;
    BlockStepScratch work = take_scratch(step, scratch, stream);
    if (step->reader)
        layer_measure(step->reader, scratch, stream);
    layer_measure(step->inner, scratch, work.input);
}

static Status run_step(const Layer *layer, Pass *pass, Buffer in, Buffer stream) {
    const BlockStep *step = (const BlockStep *)layer;
    BlockStepScratch work = take_scratch(step, &pass->scratch, in);
    if (step->reader)
        TRY(layer_run(step->reader, pass, in, work.input));
    TRY(layer_run(step->inner, pass, work.input, work.change));
    pass->device->ops->add(pass->device, stream_blocks(stream, step->width, (BlockRange){step->block, 1}),
                           work.change, 1);
    return STATUS_OK;
}

const Layer *block_step_create(NetworkBuilder *builder, const BlockSpec *spec, const Layer *reader,
                               const Layer *inner) {
    BlockStep *step = builder_allocate(builder, sizeof *step);
    if (!step)
        return NULL;
    *step = (BlockStep){.layer = {.forward = run_step, .measure = measure_step},
                        .reader = reader,
                        .inner = inner,
                        .width = spec->width,
                        .block = 1 + (uint32_t)builder->layer / spec->layers_per_block};
    return &step->layer;
}

typedef struct {
    Layer layer;
    uint32_t width;
    BlockRange from, to;
} BlockMove;

static Status run_move(const Layer *layer, Pass *pass, Buffer in, Buffer stream) {
    (void)in;
    const BlockMove *move = (const BlockMove *)layer;
    Buffer from = stream_blocks(stream, move->width, move->from);
    pass->device->ops->copy(pass->device, stream_blocks(stream, move->width, move->to), from);
    pass->device->ops->mixing->clear(pass->device, from);
    return STATUS_OK;
}

const Layer *block_move_create(NetworkBuilder *builder, const BlockSpec *spec, BlockRange from, uint32_t to) {
    BlockMove *move = builder_allocate(builder, sizeof *move);
    if (!move)
        return NULL;
    *move = (BlockMove){
        .layer = {.forward = run_move}, .width = spec->width, .from = from, .to = {to, from.count}};
    NETWORK_NEEDS(builder->network, builder->layer, copy);
    NETWORK_NEEDS(builder->network, builder->layer, mixing);
    return &move->layer;
}
