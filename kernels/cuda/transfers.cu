/* Moves activations and small tables across the bus, through the staging ring. */
#include "kernels/cuda/fused/chain.cuh"

enum { SEGMENT_VALUES = SEGMENT_BYTES / sizeof(float), STAGING_ALIGNMENT = 128 };

/* Returns an offset into the ring. The kernel that uses it must be launched, or held back, before the next is
 * taken. */
static size_t take_room(Cuda *cuda, size_t bytes) {
    Staging *staging = &cuda->staging;
    Gpu *gpu = &cuda->gpu;
    bool is_full = staging->used + bytes > SEGMENT_BYTES;
    if (is_full && cuda->recording.state == RECORDING) {
        /* A recording starts with the whole ring free, and nothing of it is read before the recording ends.
         */
        staging->segment = (staging->segment + 1) % STAGING_SEGMENTS;
        staging->used = 0;
        if (staging->segment == 0)
            spoils_recording(cuda);
    } else if (is_full) {
        staging->left[staging->segment] = gpu->ops->mark(gpu, GPU_COMPUTE);
        /* The segments that a token has filled while it was recorded have no mark of their own. */
        for (size_t i = 0; cuda->recording.state == SERVING && i < staging->segment; i++)
            staging->left[i] = staging->left[staging->segment];
        staging->segment = (staging->segment + 1) % STAGING_SEGMENTS;
        staging->used = 0;
        gpu->ops->wait_for(gpu, staging->left[staging->segment]);
    }
    size_t offset = staging->segment * SEGMENT_BYTES + staging->used;
    staging->used += round_up(bytes, STAGING_ALIGNMENT);
    return offset;
}

/* Copies `count` values between `rows`, from value number `first` on, and pinned memory. */
static void move(Cuda *cuda, Rows rows, size_t first, uint32_t count, void *mapped, bool inward) {
    if (inward)
        cuda->gpu.bytes_in += count * sizeof(float);
    else
        cuda->gpu.bytes_out += count * sizeof(float);
    chain_each_value(cuda, 1, count, MoveValue{rows, first, (float *)mapped, inward});
}

Staged cuda_begin_staging(Cuda *cuda, size_t bytes) {
    size_t offset = take_room(cuda, bytes);
    return {cuda->staging.host + offset, cuda->staging.vram + offset, bytes};
}

void cuda_finish_staging(Cuda *cuda, Staged staged) {
    uint32_t words = staged.bytes / sizeof(float);
    move(cuda, {(float *)staged.vram, 1, words, words}, 0, words,
         cuda->staging.mapped + (staged.host - cuda->staging.host), true);
}

const void *cuda_stage(Cuda *cuda, const void *bytes, size_t count) {
    if (count > SEGMENT_BYTES) {
        cuda_fail(cuda, "an operation needs a table of %zu bytes, and the limit is %d", count, SEGMENT_BYTES);
        return NULL;
    }
    Staged staged = cuda_begin_staging(cuda, count);
    memcpy(staged.host, bytes, count);
    cuda_finish_staging(cuda, staged);
    return staged.vram;
}

static Status wait(Device *device) {
    Cuda *cuda = cuda_of(device);
    Queue *queue = &cuda->queues[GPU_COMPUTE];
    if (!spoils_recording(cuda))
        cuda_launch_held(cuda);
    if (!queue->has_new_work && queue->reached == queue->marked)
        return cuda_status(cuda);
    /* Any error that ends this loop is reported again by the call after it. */
    while (device->poll && !cuda_has_failed(cuda) &&
           CUDA_TRY(cuda, cudaStreamQuery, queue->stream) == cudaErrorNotReady)
        device->poll(device->poll_user);
    if (CUDA_CALL(cuda, cudaStreamSynchronize, queue->stream)) {
        queue->reached = queue->marked;
        queue->has_new_work = false;
    }
    return cuda_status(cuda);
}

static void upload(Device *device, Buffer to, const float *from) {
    Cuda *cuda = cuda_of(device);
    for (size_t first = 0, total = (size_t)to.rows * to.columns; first < total; first += SEGMENT_VALUES) {
        size_t count = min_u64(total - first, SEGMENT_VALUES);
        size_t offset = take_room(cuda, count * sizeof(float));
        memcpy(cuda->staging.host + offset, from + first, count * sizeof(float));
        move(cuda, rows_of(cuda, to), first, count, cuda->staging.mapped + offset, true);
    }
}

/* Downloads as many values as the ring holds at once, from number `first` on, with one wait. After a failure
 * it gives NaNs, so that the result cannot be taken for an answer. */
static size_t download_some(Cuda *cuda, float *to, Rows from, size_t first, size_t total) {
    size_t offsets[STAGING_SEGMENTS - 1];
    size_t count = min_u64(total - first, COUNT_OF(offsets) * SEGMENT_VALUES);
    for (size_t done = 0; done < count; done += SEGMENT_VALUES) {
        size_t part = min_u64(count - done, SEGMENT_VALUES);
        size_t offset = take_room(cuda, part * sizeof(float));
        move(cuda, from, first + done, part, cuda->staging.mapped + offset, false);
        offsets[done / SEGMENT_VALUES] = offset;
    }
    if (wait(&cuda->gpu.device) != STATUS_OK || spoils_recording(cuda)) {
        memset(to + first, 0xff, count * sizeof(float));
        return count;
    }
    for (size_t done = 0; done < count; done += SEGMENT_VALUES)
        memcpy(to + first + done, cuda->staging.host + offsets[done / SEGMENT_VALUES],
               min_u64(count - done, SEGMENT_VALUES) * sizeof(float));
    return count;
}

static void download(Device *device, float *to, Buffer from) {
    Cuda *cuda = cuda_of(device);
    InputCopy *copy = &cuda->input_copy;
    size_t total = (size_t)from.rows * from.columns;
    if (total == 0)
        return;
    if (has_same_rows(from, copy->copied) && !cuda_has_failed(cuda)) {
        memcpy(to, copy->host, total * sizeof *to);
        return;
    }
    Buffer wanted = copy->wanted;
    size_t wanted_values = (size_t)wanted.rows * wanted.columns;
    bool copies_input = fits_in_chain(cuda, wanted_values);
    if (copies_input)
        move(cuda, rows_of(cuda, wanted), 0, wanted_values, copy->mapped, false);
    for (size_t first = 0; first < total;)
        first += download_some(cuda, to, rows_of(cuda, from), first, total);
    copy->wanted = {};
    if (copies_input && !spoils_recording(cuda))
        copy->copied = wanted;
}

/* Kernels that were launched earlier have finished with the old arrays before any new one arrives. */
void cuda_make_room_to_keep(Cuda *cuda, uint32_t arrays, uint32_t values_of_each) {
    KeptArrays *kept = &cuda->kept;
    if (kept->array_count + arrays > KEPT_ARRAYS ||
        kept->value_count + arrays * values_of_each > KEPT_VALUES) {
        kept->array_count = 0;
        kept->value_count = 0;
    }
}

/* The caller may have freed an array and made another at its address, so the values are compared too. */
const float *cuda_keep(Cuda *cuda, const float *values, uint32_t count) {
    KeptArrays *kept = &cuda->kept;
    for (uint32_t i = 0; i < kept->array_count; i++) {
        uint32_t first = kept->arrays[i].first;
        if (kept->arrays[i].source == values && kept->arrays[i].count == count &&
            memcmp(kept->values + first, values, count * sizeof *values) == 0)
            return kept->vram + first;
    }
    uint32_t first = kept->value_count;
    kept->arrays[kept->array_count++] = {values, first, count};
    kept->value_count += count;
    memcpy(kept->values + first, values, count * sizeof *values);
    upload(&cuda->gpu.device, {(DeviceMemory *)(kept->vram + first), 1, count, count}, values);
    return kept->vram + first;
}

void cuda_fill_transfers(DeviceOps *ops) {
    ops->upload = upload;
    ops->download = download;
    ops->wait = wait;
}
