/* Records a token's launches, runs them as graphs or one by one, and serves the mailbox.
 *
 * The launches are issued only a few layers ahead of the layer that the host is serving. So the GPU starts
 * before the later graphs have been brought up to date. And the driver's queue never fills, which would block
 * the host while the GPU waits for it. */
#include <stdlib.h>

#include "kernels/cuda/state.cuh"

/* A few layers take the GPU far longer than the host needs to launch the next piece. */
enum : uint32_t { PIECE_LAYERS = 8, LAYERS_AHEAD = 4, MOST_PIECES = GRAPH_MOST_LAYERS / PIECE_LAYERS };

/* No layer of one token takes nearly this long on a GPU that works. */
#define POST_TIMEOUT_SECONDS 10.0

struct RecordedLaunch {
    const void *kernel;
    Grid grid;
    PackedArguments arguments;
    cudaGraphNode_t node;
    uint64_t build; /* of the graph that has that node; 0 if there is none for this kernel */
    bool changed;   /* since the graph last got the grid and the arguments */
};

/* A graph of consecutive launches, each of which depends on the one before. */
struct GraphPiece {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    uint32_t first, end;
    uint64_t build;
};

static bool has_same_grid(const Grid &a, const Grid &b) {
    return a.blocks.x == b.blocks.x && a.blocks.y == b.blocks.y && a.blocks.z == b.blocks.z &&
           a.threads == b.threads && a.shared_bytes == b.shared_bytes;
}

void cuda_record_launch(Cuda *cuda, const void *kernel, const Grid &grid, const PackedArguments &arguments) {
    Recording *recording = &cuda->recording;
    if (recording->count == recording->capacity)
        recording->spoilt = true;
    if (recording->spoilt)
        return;
    RecordedLaunch *launch = &recording->launches[recording->count++];
    if (launch->kernel != kernel)
        launch->build = 0;
    else if (has_same_grid(launch->grid, grid) &&
             memcmp(launch->arguments.data, arguments.data, arguments.bytes) == 0)
        return;
    launch->kernel = kernel;
    launch->grid = grid;
    memcpy(&launch->arguments, &arguments, offsetof(PackedArguments, data) + arguments.bytes);
    launch->changed = true;
}

/* A launch in the form that CUDA takes. It points into itself, and into the launch. */
struct NodeParameters {
    cudaKernelNodeParams node;
    void *arguments[MOST_ARGUMENTS];

    explicit NodeParameters(RecordedLaunch *launch) : node() {
        for (uint32_t i = 0; i < launch->arguments.count; i++)
            arguments[i] = launch->arguments.data + launch->arguments.offsets[i];
        node.func = (void *)launch->kernel;
        node.gridDim = launch->grid.blocks;
        node.blockDim = dim3(launch->grid.threads);
        node.sharedMemBytes = (unsigned)launch->grid.shared_bytes;
        node.kernelParams = arguments;
    }
};

static void destroy_piece(Cuda *cuda, GraphPiece *piece) {
    if (piece->executable)
        (void)CUDA_TRY(cuda, cudaGraphExecDestroy, piece->executable);
    if (piece->graph)
        (void)CUDA_TRY(cuda, cudaGraphDestroy, piece->graph);
    *piece = {};
}

static cudaError_t build_piece(Cuda *cuda, GraphPiece *piece, uint32_t first, uint32_t end) {
    Recording *recording = &cuda->recording;
    destroy_piece(cuda, piece);
    uint64_t build = ++recording->builds;
    cudaError_t error = CUDA_TRY(cuda, cudaGraphCreate, &piece->graph, 0);
    for (uint32_t i = first; i < end && error == cudaSuccess; i++) {
        RecordedLaunch *launch = &recording->launches[i];
        NodeParameters parameters(launch);
        const cudaGraphNode_t *before = i > first ? &launch[-1].node : NULL;
        error = CUDA_TRY(cuda, cudaGraphAddKernelNode, &launch->node, piece->graph, before, before ? 1 : 0,
                         &parameters.node);
        launch->build = build;
        launch->changed = false;
    }
    if (error == cudaSuccess)
        error = CUDA_TRY(cuda, cudaGraphInstantiateWithFlags, &piece->executable, piece->graph, 0);
    piece->first = first;
    piece->end = end;
    piece->build = build;
    return error;
}

static cudaError_t update_piece(Cuda *cuda, GraphPiece *piece) {
    cudaError_t error = cudaSuccess;
    for (uint32_t i = piece->first; i < piece->end && error == cudaSuccess; i++) {
        RecordedLaunch *launch = &cuda->recording.launches[i];
        if (!launch->changed)
            continue;
        NodeParameters parameters(launch);
        error = CUDA_TRY(cuda, cudaGraphExecKernelNodeSetParams, piece->executable, launch->node,
                         &parameters.node);
        launch->changed = false;
    }
    return error;
}

static bool has_same_kernels(const Recording *recording, const GraphPiece *piece, uint32_t first,
                             uint32_t end) {
    if (!piece->executable || piece->first != first || piece->end != end)
        return false;
    for (uint32_t i = first; i < end; i++)
        if (recording->launches[i].build != piece->build)
            return false;
    return true;
}

/* Returns the first launch that follows a layer's post, or the end if there is no such layer. */
static uint32_t launch_after_post(const Recording *recording, uint32_t layer) {
    return layer < recording->layers ? recording->after_post[layer] : recording->count;
}

/* A graph that cannot be made has run nothing, so plain launches take over where it would have started. */
static void launch_next_piece(Cuda *cuda, cudaStream_t stream) {
    Recording *recording = &cuda->recording;
    GraphPiece *piece = &recording->pieces[recording->next_piece++];
    uint32_t first = recording->launched;
    uint32_t end = launch_after_post(recording, recording->next_piece * PIECE_LAYERS);
    cudaError_t error = has_same_kernels(recording, piece, first, end) ? update_piece(cuda, piece)
                                                                       : build_piece(cuda, piece, first, end);
    if (error == cudaSuccess) {
        (void)CUDA_CALL(cuda, cudaGraphLaunch, piece->executable, stream);
        recording->launched = end;
        return;
    }
    destroy_piece(cuda, piece);
    (void)in_context(cuda, cudaGetLastError);
    report_note("GPU %u cannot make a graph: %s; using plain launches", cuda->gpu.card.number,
                cudaGetErrorString(error));
    cuda->gpu.fast_paths[FAST_GRAPHS] = false;
    recording->uses_graphs = false;
}

static void launch_until(Cuda *cuda, uint32_t end) {
    Recording *recording = &cuda->recording;
    Queue *queue = &cuda->queues[GPU_COMPUTE];
    while (recording->launched < end && !cuda_has_failed(cuda)) {
        queue->has_new_work = true;
        if (recording->uses_graphs) {
            launch_next_piece(cuda, queue->stream);
            continue;
        }
        NodeParameters parameters(&recording->launches[recording->launched++]);
        const cudaKernelNodeParams &node = parameters.node;
        (void)CUDA_CALL(cuda, cudaLaunchKernel, (const void *)node.func, node.gridDim, node.blockDim,
                        node.kernelParams, (size_t)node.sharedMemBytes, queue->stream);
    }
}

void cuda_launch_recorded(Cuda *cuda) {
    if (cuda->recording.state == SERVING)
        launch_until(cuda, cuda->recording.count);
}

static size_t reserved_bytes(uint32_t most_launches) {
    return most_launches * sizeof(RecordedLaunch) + MOST_PIECES * sizeof(GraphPiece);
}

static Status reserve(Gpu *gpu, uint32_t most_launches) {
    Cuda *cuda = cuda_of(gpu);
    Recording *recording = &cuda->recording;
    for (uint32_t i = 0; recording->pieces && i < MOST_PIECES; i++)
        destroy_piece(cuda, &recording->pieces[i]);
    free(recording->launches);
    recording->launches = NULL;
    recording->pieces = NULL;
    recording->capacity = 0;
    if (most_launches == 0)
        return STATUS_OK;
    recording->launches = (RecordedLaunch *)calloc(1, reserved_bytes(most_launches));
    if (!recording->launches)
        return FAIL_NO_MEMORY();
    recording->pieces = (GraphPiece *)(recording->launches + most_launches);
    recording->capacity = most_launches;
    return STATUS_OK;
}

/* With the GPU idle, the mailbox and the staging ring can start afresh. That gives each token the same
 * arguments.
 */
static void begin(Gpu *gpu) {
    Cuda *cuda = cuda_of(gpu);
    Recording *recording = &cuda->recording;
    (void)gpu->ops->wait_for(gpu, gpu->ops->mark(gpu, GPU_COMPUTE));
    cuda->staging.segment = 0;
    cuda->staging.used = 0;
    cuda->input_copy.copied = {};
    recording->mailbox->posted = 0;
    recording->mailbox->gave_up = false;
    recording->mailbox->answered = 0;
    recording->mailbox->stopped = false;
    recording->state = RECORDING;
    recording->spoilt = false;
    recording->count = 0;
    recording->launched = 0;
    recording->next_piece = 0;
    recording->layers = 0;
    recording->awaited = 0;
    recording->top_k = 0;
}

/* The host's records may tell of uploads and encodings that were recorded and never ran. */
static void forget_recorded_work(Cuda *cuda) {
    cuda->kept.array_count = 0;
    cuda->kept.value_count = 0;
    for (OperandRecord &record : cuda->operands)
        record.operand = {};
}

static void drop_recording(Cuda *cuda) {
    cuda->recording.spoilt = true;
    cuda_launch_held(cuda);
    cuda->recording.state = NOT_RECORDING;
    forget_recorded_work(cuda);
}

static bool launch_recording(Gpu *gpu) {
    Cuda *cuda = cuda_of(gpu);
    Recording *recording = &cuda->recording;
    if (recording->state != RECORDING)
        return false;
    cuda_launch_held(cuda);
    if (recording->spoilt || recording->top_k != 0) {
        drop_recording(cuda);
        return false;
    }
    recording->state = SERVING;
    recording->uses_graphs = gpu->fast_paths[FAST_GRAPHS];
    launch_until(cuda, launch_after_post(recording, LAYERS_AHEAD));
    return true;
}

static uint32_t read_counter(const uint32_t *counter) {
    return __atomic_load_n(counter, __ATOMIC_ACQUIRE);
}

/* Asking about the stream shows a kernel's fault. It also sends off any launches that the driver has batched.
 */
static bool await_post(Cuda *cuda, uint32_t layer) {
    Device *device = &cuda->gpu.device;
    const Mailbox *mailbox = cuda->recording.mailbox;
    double deadline = clock_seconds() + POST_TIMEOUT_SECONDS;
    cudaError_t error = cudaErrorNotReady;
    while (read_counter(&mailbox->posted) <= layer) {
        if (error != cudaErrorNotReady || cuda_has_failed(cuda) || clock_seconds() > deadline)
            return false;
        if (device->poll)
            device->poll(device->poll_user);
        error = CUDA_TRY(cuda, cudaStreamQuery, cuda->queues[GPU_COMPUTE].stream);
        if (error != cudaErrorNotReady)
            cuda_check(cuda, error, "cudaStreamQuery");
    }
    return !cuda_has_failed(cuda) && !read_counter(&mailbox->gave_up);
}

static bool await_layer(Gpu *gpu, LayerPost *post) {
    Cuda *cuda = cuda_of(gpu);
    Recording *recording = &cuda->recording;
    uint32_t layer = recording->awaited;
    if (recording->state != SERVING || layer == recording->layers)
        return false;
    launch_until(cuda, launch_after_post(recording, layer + LAYERS_AHEAD));
    if (!await_post(cuda, layer))
        return false;
    recording->awaited++;
    const Mailbox *mailbox = recording->mailbox;
    if (mailbox->missed[layer])
        gpu->bytes_out += recording->input_widths[layer] * sizeof(float);
    *post = {mailbox->rankings[layer], mailbox->missed[layer],
             mailbox->missed[layer] ? mailbox->input : NULL};
    return true;
}

/* A layer without a miss waits for nothing, and the GPU may by now be waiting in a later one. */
static void answer(Gpu *gpu, const float *row) {
    Recording *recording = &cuda_of(gpu)->recording;
    if (recording->state != SERVING || recording->awaited == 0 ||
        !recording->mailbox->missed[recording->awaited - 1])
        return;
    size_t bytes = recording->answer_widths[recording->awaited - 1] * sizeof *row;
    memcpy(recording->mailbox->answer, row, bytes);
    gpu->bytes_in += bytes;
    __atomic_store_n(&recording->mailbox->answered, recording->awaited, __ATOMIC_RELEASE);
}

static Status end(Gpu *gpu, bool *completed) {
    Cuda *cuda = cuda_of(gpu);
    Recording *recording = &cuda->recording;
    bool served = recording->state == SERVING && recording->awaited == recording->layers;
    if (recording->state == RECORDING)
        drop_recording(cuda);
    recording->state = NOT_RECORDING;
    __atomic_store_n(&recording->mailbox->stopped, 1, __ATOMIC_RELEASE);
    Status status = gpu->device.ops->wait(&gpu->device);
    *completed = served && status == STATUS_OK && !read_counter(&recording->mailbox->gave_up);
    if (!*completed)
        forget_recorded_work(cuda);
    return status;
}

void cuda_fill_recording(GraphOps *ops) {
    ops->reserved_bytes = reserved_bytes;
    ops->reserve = reserve;
    ops->begin = begin;
    ops->launch = launch_recording;
    ops->await_layer = await_layer;
    ops->answer = answer;
    ops->end = end;
}
