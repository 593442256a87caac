/* Moves activations and small tables across the bus, through the staging ring. */
#include "kernels/cuda/threads.cuh"

enum { SEGMENT_VALUES = SEGMENT_BYTES / sizeof(float), STAGING_ALIGNMENT = 128 };

/* Returns an offset into the ring. The kernel that uses it must be launched before the next is taken. */
static size_t take_room(Cuda *cuda, size_t bytes) {
    Staging *staging = &cuda->staging;
    Gpu *gpu = &cuda->gpu;
    if (staging->used + bytes > SEGMENT_BYTES) {
        staging->left[staging->segment] = gpu->ops->mark(gpu, GPU_COMPUTE);
        staging->segment = (staging->segment + 1) % STAGING_SEGMENTS;
        staging->used = 0;
        gpu->ops->wait_for(gpu, staging->left[staging->segment]);
    }
    size_t offset = staging->segment * SEGMENT_BYTES + staging->used;
    staging->used += round_up(bytes, STAGING_ALIGNMENT);
    return offset;
}

/* Copies `count` values between a packed array and `rows`, from value number `first` on. `inward` is
 * towards `rows`. */
static __global__ void move_values(Rows rows, size_t first, uint32_t count, float *packed, bool inward) {
    uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= count)
        return;
    float *value = rows[(first + index) / rows.columns] + (first + index) % rows.columns;
    if (inward)
        *value = packed[index];
    else
        packed[index] = *value;
}

static void move(Cuda *cuda, Rows rows, size_t first, uint32_t count, size_t offset, bool inward) {
    if (inward)
        cuda->gpu.bytes_in += count * sizeof(float);
    else
        cuda->gpu.bytes_out += count * sizeof(float);
    launch<move_values>(cuda, {dim3(divide_up(count, VALUE_THREADS)), VALUE_THREADS, 0}, rows, first, count,
                        (float *)(cuda->staging.mapped + offset), inward);
}

const void *cuda_stage(Cuda *cuda, const void *bytes, size_t count) {
    if (count > SEGMENT_BYTES) {
        cuda_fail(cuda, "an operation needs a table of %zu bytes, and the limit is %d", count, SEGMENT_BYTES);
        return NULL;
    }
    size_t offset = take_room(cuda, count);
    uint32_t words = count / sizeof(float);
    float *staged = (float *)(cuda->staging.vram + offset);
    memcpy(cuda->staging.host + offset, bytes, count);
    move(cuda, {staged, 1, words, words}, 0, words, offset, true);
    return staged;
}

static Status wait(Device *device) {
    Cuda *cuda = cuda_of(device);
    Queue *queue = &cuda->queues[GPU_COMPUTE];
    /* Any error that ends this loop is reported again by the call after it. */
    while (device->poll && !cuda_has_failed(cuda) &&
           CUDA_TRY(cuda, cudaStreamQuery, queue->stream) == cudaErrorNotReady)
        device->poll(device->poll_user);
    if (CUDA_CALL(cuda, cudaStreamSynchronize, queue->stream))
        queue->reached = queue->marked;
    return cuda_status(cuda);
}

static void upload(Device *device, Buffer to, const float *from) {
    Cuda *cuda = cuda_of(device);
    for (size_t first = 0, total = (size_t)to.rows * to.columns; first < total; first += SEGMENT_VALUES) {
        size_t count = min_u64(total - first, SEGMENT_VALUES);
        size_t offset = take_room(cuda, count * sizeof(float));
        memcpy(cuda->staging.host + offset, from + first, count * sizeof(float));
        move(cuda, rows_of(cuda, to), first, count, offset, true);
    }
}

/* After a failure this gives NaNs, so that the result cannot be taken for an answer. */
static void download(Device *device, float *to, Buffer from) {
    Cuda *cuda = cuda_of(device);
    for (size_t first = 0, total = (size_t)from.rows * from.columns; first < total; first += SEGMENT_VALUES) {
        size_t count = min_u64(total - first, SEGMENT_VALUES);
        size_t offset = take_room(cuda, count * sizeof(float));
        move(cuda, rows_of(cuda, from), first, count, offset, false);
        if (wait(device) == STATUS_OK)
            memcpy(to + first, cuda->staging.host + offset, count * sizeof(float));
        else
            memset(to + first, 0xff, count * sizeof(float));
    }
}

void cuda_fill_transfers(DeviceOps *ops) {
    ops->upload = upload;
    ops->download = download;
    ops->wait = wait;
}
