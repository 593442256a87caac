/* Records a layer whose experts the GPU finds in a slot table. */
#include "kernels/cuda/fused/chain.cuh"

static bool can_record(const Recording *recording, const SlotExperts *layer) {
    uint32_t widest = max_u64(max_u64(layer->up->columns, layer->up->rows), layer->down->rows);
    return recording->top_k == 0 && recording->layers < GRAPH_MOST_LAYERS && widest <= GRAPH_MOST_WIDTH &&
           layer->top_k > 0 && layer->top_k <= MAX_TOP_K &&
           layer->ranking.rows * layer->ranking.columns <= GRAPH_MOST_RANKING_VALUES;
}

static ProductJob describe_first(Cuda *cuda, const Product &product) {
    ProductJob job = cuda_describe_product(cuda, &product);
    job.tokens = 1;
    job.out = rows_of(cuda, product.out).values;
    return job;
}

static PostStep describe_post(Cuda *cuda, const SlotExperts *layer) {
    Product up = {};
    up.weights = layer->up;
    up.gate = layer->gate;
    up.bias = layer->up_biases;
    up.gate_bias = layer->gate_biases;
    up.activation = layer->activation;
    up.out = layer->inner.values;
    Product down = {};
    down.weights = layer->down;
    down.bias = layer->down_biases;
    down.out = layer->outputs;

    PostStep post = {};
    post.ranking = rows_of(cuda, layer->ranking);
    post.top_k = layer->top_k;
    post.experts = layer->experts;
    post.layer = cuda->recording.layers;
    post.width = layer->input.values.columns;
    post.table = in_vram<const uint8_t *const>(cuda, layer->table);
    post.slot = (const uint8_t *)layer->slot;
    post.up = describe_first(cuda, up);
    post.down = describe_first(cuda, down);
    post.down.has_factors = true;
    post.bias_strides[0] = layer->up_biases.stride;
    post.bias_strides[1] = layer->gate_biases.stride;
    post.bias_strides[2] = layer->down_biases.stride;
    post.input = rows_of(cuda, layer->input.values).values;
    post.jobs = cuda->recording.jobs;
    post.mailbox = cuda->recording.mapped_mailbox;
    return post;
}

static void launch_jobs(Cuda *cuda, const Input &input, const ProductJob *jobs, uint32_t count, uint32_t rows,
                        const Input &next) {
    Products products = {};
    products.input = input;
    products.codebooks = cuda->codebooks;
    products.jobs.far = jobs;
    JobExtent extent = {};
    extent.jobs = count;
    extent.most_rows = rows;
    extent.most_tokens = 1;
    cuda_launch_gemv(cuda, products, extent, next);
}

static void start_experts(Gpu *gpu, const SlotExperts *layer) {
    static_assert(GRAPH_MOST_WIDTH <= MOST_HELD_CHUNKS * CHUNK, "the GEMV can encode the inner rows");
    Cuda *cuda = cuda_of(gpu);
    Recording *recording = &cuda->recording;
    if (recording->state != RECORDING)
        return cuda_fail(cuda, "experts were started outside a recording");
    if (!can_record(recording, layer)) {
        recording->spoilt = true;
        return;
    }
    PostStep post = describe_post(cuda, layer);
    /* The GEMV encodes only what it has activated. */
    if (post.down.reads_codes() && !post.up.is_activated())
        recording->spoilt = true;
    /* The host should hear of a miss as soon as it can, so the post comes before any encoding. */
    cuda_append(cuda, post, post.width);
    if (post.up.reads_codes())
        cuda_require_codes(cuda, &layer->input);
    cuda_launch_held(cuda);
    recording->after_post[recording->layers] = recording->count;
    recording->answer_widths[recording->layers] = layer->down->rows;
    recording->input_widths[recording->layers] = post.width;
    recording->layers++;
    gpu->bytes_out += (size_t)post.ranking.rows * post.ranking.columns * sizeof(float);
    recording->top_k = layer->top_k;

    /* Only the GPU knows which inner rows get encoded, so the host's record must claim none. */
    gpu->device.ops->reset_operand(&gpu->device, &layer->inner);
    Input inner = cuda_describe_input(cuda, &layer->inner);
    launch_jobs(cuda, cuda_describe_input(cuda, &layer->input), recording->jobs->ups, layer->top_k,
                layer->up->rows, post.down.reads_codes() ? inner : Input{});
    launch_jobs(cuda, inner, recording->jobs->downs, layer->top_k, layer->down->rows, Input{});
    cuda->input_copy.wanted = {};
}

static void sum_experts(Gpu *gpu, Buffer sum) {
    Cuda *cuda = cuda_of(gpu);
    Recording *recording = &cuda->recording;
    if (recording->state != RECORDING)
        return cuda_fail(cuda, "experts were summed outside a recording");
    if (recording->top_k == 0 || sum.columns != recording->answer_widths[recording->layers - 1]) {
        recording->spoilt = true;
        return;
    }
    ExpertSumStep step = {};
    step.sum = rows_of(cuda, sum).values;
    step.top_k = recording->top_k;
    step.layer = recording->layers - 1;
    step.width = sum.columns;
    step.jobs = recording->jobs;
    step.mailbox = recording->mapped_mailbox;
    cuda_append(cuda, step, sum.columns);
    recording->top_k = 0;
}

void cuda_fill_slot_experts(GraphOps *ops) {
    ops->start_experts = start_experts;
    ops->sum_experts = sum_experts;
}
