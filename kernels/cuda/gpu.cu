/* Opens and closes a GPU, and hands out its memory. */
#include <stdlib.h>

#include "kernels/cuda/graph/expert_steps.cuh"

enum {
    BFLOAT_CAPABILITY = 80,
    SCRATCH_PER_PROCESSOR = 256 << 10, /* attention splits its work as widely as there are processors */
    LEAST_SCRATCH = 2 << 20,
    /* RAM is pinned in pieces of this size. That is small beside the 0.75 GiB that WSL2 may stop at, and
     * large enough that few experts lie across the edge between two pieces. */
    PIN_STEP = 32 << 20,
};

const ListedKernel *ListedKernel::first;

static Status free_bytes(Gpu *gpu, uint64_t *bytes) {
    size_t available = 0;
    size_t total;
    (void)CUDA_CALL(cuda_of(gpu), cudaMemGetInfo, &available, &total);
    *bytes = available;
    return cuda_status(cuda_of(gpu));
}

/* Reports that memory was refused, which leaves the GPU usable. The runtime's last error is cleared, since
 * the program that uses this library may consult it. */
static Status refused(Cuda *cuda, cudaError_t error, const char *verb, size_t bytes, const char *memory) {
    (void)in_context(cuda, cudaGetLastError);
    return FAIL(STATUS_NO_MEMORY, "cannot %s %zu bytes of %s: %s", verb, bytes, memory,
                cudaGetErrorString(error));
}

static Status allocate(Gpu *gpu, size_t bytes, DeviceMemory **memory) {
    Cuda *cuda = cuda_of(gpu);
    *memory = NULL;
    TRY(cuda_status(cuda));
    /* Kernels read the whole aligned word in which a matrix ends. */
    cudaError_t error =
        CUDA_TRY(cuda, cudaMalloc, (void **)memory, max_u64(bytes, round_up(bytes, GPU_ALIGNMENT)));
    if (error == cudaErrorMemoryAllocation)
        return refused(cuda, error, "allocate", bytes, "VRAM");
    cuda_check(cuda, error, "cudaMalloc");
    return cuda_status(cuda);
}

/* Frees or unpins memory once both queues are idle. Unlike other calls, this one is made even after a
 * failure. */
static void give_back(Cuda *cuda, cudaError_t (*function)(void *), const char *name, void *memory) {
    if (!memory)
        return;
    if (!spoils_recording(cuda))
        cuda_launch_held(cuda);
    for (Queue &queue : cuda->queues)
        if (queue.stream)
            (void)CUDA_CALL(cuda, cudaStreamSynchronize, queue.stream);
    cuda_check(cuda, CUDA_TRY(cuda, function, memory), name);
}

static void release(Gpu *gpu, DeviceMemory *memory) {
    InputCopy *copy = &cuda_of(gpu)->input_copy;
    copy->last_multiplied = {};
    copy->wanted = {};
    copy->copied = {};
    give_back(cuda_of(gpu), cudaFree, "cudaFree", memory);
}

static Status pin(Gpu *gpu, void *start, size_t bytes) {
    Cuda *cuda = cuda_of(gpu);
    TRY(cuda_status(cuda));
    /* Drivers have several errors for memory that they will not lock. A broken GPU fails the next call too.
     */
    cudaError_t error = CUDA_TRY(cuda, cudaHostRegister, start, bytes, cudaHostRegisterDefault);
    return error == cudaSuccess ? STATUS_OK : refused(cuda, error, "pin", bytes, "RAM");
}

static void unpin(Gpu *gpu, void *start) {
    give_back(cuda_of(gpu), cudaHostUnregister, "cudaHostUnregister", start);
}

static bool has_weight_type(WeightType type) {
    return FloatTypes::has(type) || CodedTypes::has(type);
}

static bool has_kv_type(KvType type) {
    return type < KV_TYPE_COUNT;
}

static void destroy_event(Cuda *cuda, cudaEvent_t event) {
    if (event)
        cuda_check(cuda, CUDA_TRY(cuda, cudaEventDestroy, event), "cudaEventDestroy");
}

static void destroy(Device *device) {
    Cuda *cuda = cuda_of(device);
    (void)cuda->graph_ops.reserve(&cuda->gpu, 0);
    give_back(cuda, cudaFreeHost, "cudaFreeHost", cuda->staging.host);
    release(&cuda->gpu, (DeviceMemory *)cuda->staging.vram);
    for (Queue &queue : cuda->queues) {
        for (const MarkEvents &events : queue.events) {
            destroy_event(cuda, events.plain);
            destroy_event(cuda, events.timed);
        }
        cudaStream_t stream = queue.stream;
        queue.stream = NULL;
        if (stream)
            cuda_check(cuda, CUDA_TRY(cuda, cudaStreamDestroy, stream), "cudaStreamDestroy");
    }
    free(cuda);
}

static void fill_tables(Cuda *cuda) {
    GpuOps *ops = &cuda->gpu_ops;
    ops->free_bytes = free_bytes;
    ops->allocate = allocate;
    ops->release = release;
    ops->pin = pin;
    ops->unpin = unpin;
    ops->has_weight_type = has_weight_type;
    ops->has_kv_type = has_kv_type;
    cuda_fill_queues(ops);
    cuda->device_ops.destroy = destroy;
    cuda_fill_transfers(&cuda->device_ops);
    cuda_fill_multiply(&cuda->device_ops);
    cuda_fill_routing(&cuda->device_ops);
    cuda_fill_rows(&cuda->device_ops);
    cuda_fill_kv(&cuda->device_ops);
    cuda_fill_attention(&cuda->device_ops, &cuda->sparse_ops);
    cuda_fill_recurrent(&cuda->recurrent_ops);
    cuda_fill_sparse_rows(&cuda->sparse_ops);
    cuda_fill_choice(&cuda->sparse_ops);
    cuda_fill_layer_steps(cuda);
    cuda->device_ops.recurrent = &cuda->recurrent_ops;
    cuda->device_ops.sparse = &cuda->sparse_ops;
    cuda_fill_recording(&cuda->graph_ops);
    cuda_fill_slot_experts(&cuda->graph_ops);
    cuda->gpu.graph = &cuda->graph_ops;
    cuda->gpu.ops = ops;
    cuda->gpu.device.ops = &cuda->device_ops;
    cuda->gpu.device.name = "cuda";
}

static Status create_queues(Cuda *cuda) {
    for (Queue &queue : cuda->queues) {
        (void)CUDA_CALL(cuda, cudaStreamCreateWithFlags, &queue.stream, cudaStreamNonBlocking);
        for (MarkEvents &events : queue.events) {
            (void)CUDA_CALL(cuda, cudaEventCreateWithFlags, &events.plain, cudaEventDisableTiming);
            (void)CUDA_CALL(cuda, cudaEventCreateWithFlags, &events.timed, cudaEventDefault);
        }
    }
    return cuda_status(cuda);
}

static Status take_memory(Cuda *cuda) {
    Staging *staging = &cuda->staging;
    size_t ring_bytes = STAGING_SEGMENTS * SEGMENT_BYTES;
    cuda->scratch_bytes = max_u64(cuda->gpu.card.processors * SCRATCH_PER_PROCESSOR, LEAST_SCRATCH);
    size_t table_bytes = sizeof(Codebooks) + sizeof cuda->kept.values +
                         ARRIVAL_COUNTERS * sizeof *cuda->arrivals + sizeof(LayerJobs);
    TRY(allocate(&cuda->gpu, ring_bytes + cuda->scratch_bytes + table_bytes,
                 (DeviceMemory **)&staging->vram));
    cuda->scratch = staging->vram + ring_bytes;
    cuda->codebooks = (Codebooks *)(cuda->scratch + cuda->scratch_bytes);
    cuda->kept.vram = (float *)(cuda->codebooks + 1);
    cuda->arrivals = (uint32_t *)(cuda->kept.vram + KEPT_VALUES);
    cuda->recording.jobs = (LayerJobs *)(cuda->arrivals + ARRIVAL_COUNTERS);
    (void)CUDA_CALL(cuda, cudaMemsetAsync, cuda->arrivals, 0, ARRIVAL_COUNTERS * sizeof *cuda->arrivals,
                    cuda->queues[GPU_COMPUTE].stream);

    size_t pinned_bytes = ring_bytes + MOST_STEP_VALUES * sizeof(float) + sizeof(Mailbox);
    cudaError_t error =
        CUDA_TRY(cuda, cudaHostAlloc, (void **)&staging->host, pinned_bytes, cudaHostAllocMapped);
    if (error != cudaSuccess)
        return refused(cuda, error, "pin", pinned_bytes, "RAM");
    if (CUDA_CALL(cuda, cudaHostGetDevicePointer, (void **)&staging->mapped, staging->host, 0)) {
        cuda->input_copy.host = (float *)(staging->host + ring_bytes);
        cuda->input_copy.mapped = (float *)(staging->mapped + ring_bytes);
        cuda->recording.mailbox = (Mailbox *)(cuda->input_copy.host + MOST_STEP_VALUES);
        cuda->recording.mapped_mailbox = (Mailbox *)(cuda->input_copy.mapped + MOST_STEP_VALUES);
    }
    return cuda_status(cuda);
}

/* Asking about a kernel loads it. This also shows that the build has code for the card. */
static Status load_kernels(Cuda *cuda) {
    for (const ListedKernel *kernel = ListedKernel::first; kernel; kernel = kernel->next) {
        cudaFuncAttributes attributes;
        (void)CUDA_CALL(cuda, cudaFuncGetAttributes, &attributes, kernel->function);
    }
    return cuda_status(cuda);
}

static Status send_codebooks(Cuda *cuda) {
    Codebooks codebooks;
    memcpy(codebooks.iq1, codebook_iq1, sizeof codebooks.iq1);
    memcpy(codebooks.iq2_s, codebook_iq2_s, sizeof codebooks.iq2_s);
    memcpy(codebooks.iq2_xs, codebook_iq2_xs, sizeof codebooks.iq2_xs);
    memcpy(codebooks.iq2_xxs, codebook_iq2_xxs, sizeof codebooks.iq2_xxs);
    memcpy(codebooks.iq3_s, codebook_iq3_s, sizeof codebooks.iq3_s);
    memcpy(codebooks.iq3_xxs, codebook_iq3_xxs, sizeof codebooks.iq3_xxs);
    for (int bits = 2; bits <= 4; bits++)
        memcpy(codebooks.kv_levels[bits - 2], kv_levels(bits), sizeof codebooks.kv_levels[0]);
    memcpy(codebooks.key_signs, kv_key_signs, sizeof codebooks.key_signs);
    memcpy(codebooks.value_signs, kv_value_signs, sizeof codebooks.value_signs);
    Device *device = &cuda->gpu.device;
    uint32_t words = sizeof codebooks / sizeof(float);
    device->ops->upload(device, {(DeviceMemory *)cuda->codebooks, 1, words, words},
                        (const float *)&codebooks);
    return device->ops->wait(device);
}

static Status start(Cuda *cuda) {
    TRY(cuda_attach(cuda));
    TRY(load_kernels(cuda));
    TRY(create_queues(cuda));
    TRY(take_memory(cuda));
    return send_codebooks(cuda);
}

Status gpu_open(uint32_t number, Gpu **gpu) {
    *gpu = NULL;
    GpuCard card;
    TRY(gpu_find(number, &card));
    Cuda *cuda = (Cuda *)calloc(1, sizeof *cuda);
    if (!cuda)
        return FAIL_NO_MEMORY();
    cuda->gpu.card = card;
    cuda->gpu.pin_step = PIN_STEP;
    cuda->has_bfloat_tiles = card.capability >= BFLOAT_CAPABILITY;
    fill_tables(cuda);
    Status status = start(cuda);
    if (status == STATUS_OK)
        *gpu = &cuda->gpu;
    else
        destroy(&cuda->gpu.device);
    return status;
}
