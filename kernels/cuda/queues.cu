/* The two queues (CUDA streams), their marks (CUDA events) and copies, and the record of the first
 * failure. */
#include <stdarg.h>
#include <stdio.h>

#include "kernels/cuda/state.cuh"

void cuda_fail(Cuda *cuda, const char *format, ...) {
    if (cuda_has_failed(cuda))
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cuda->failure, sizeof cuda->failure, format, arguments);
    va_end(arguments);
    /* From now on every mark counts as reached, so nothing may still be using the caller's memory. */
    for (Queue &queue : cuda->queues)
        if (queue.stream)
            (void)CUDA_TRY(cuda, cudaStreamSynchronize, queue.stream);
}

bool cuda_check(Cuda *cuda, cudaError_t error, const char *what) {
    if (error != cudaSuccess)
        cuda_fail(cuda, "%s: %s", what, cudaGetErrorString(error));
    return error == cudaSuccess;
}

Status cuda_status(Cuda *cuda) {
    if (cuda_has_failed(cuda))
        return FAIL(STATUS_IO, "GPU %u failed: %s", cuda->gpu.card.number, cuda->failure);
    return STATUS_OK;
}

static void copy(Gpu *gpu, GpuQueue queue, void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    Cuda *cuda = cuda_of(gpu);
    cuda->input_copy.copied = unless_written(cuda->input_copy.copied, to, bytes);
    if (bytes == 0 || (queue == GPU_COMPUTE && spoils_recording(cuda)))
        return;
    cudaStream_t stream = stream_for_work(cuda, queue);
    (void)CUDA_CALL(cuda, cudaMemcpyAsync, to, from, bytes, kind, stream);
}

/* CUDA refuses a copy that crosses the edge of a pinned range, so copies are cut wherever one may lie. */
static size_t bytes_before_edge(const Gpu *gpu, const void *host, size_t bytes) {
    return min_u64(bytes, gpu->pin_step - (uintptr_t)host % gpu->pin_step);
}

static void copy_in(Gpu *gpu, GpuQueue queue, DeviceMemory *to, const void *from, size_t bytes) {
    gpu->bytes_in += bytes;
    for (size_t done = 0, part; done < bytes; done += part) {
        const char *host = (const char *)from + done;
        part = bytes_before_edge(gpu, host, bytes - done);
        copy(gpu, queue, (char *)to + done, host, part, cudaMemcpyHostToDevice);
    }
}

static void copy_out(Gpu *gpu, GpuQueue queue, void *to, const DeviceMemory *from, size_t bytes) {
    gpu->bytes_out += bytes;
    for (size_t done = 0, part; done < bytes; done += part) {
        char *host = (char *)to + done;
        part = bytes_before_edge(gpu, host, bytes - done);
        copy(gpu, queue, host, (const char *)from + done, part, cudaMemcpyDeviceToHost);
    }
}

static void copy_within(Gpu *gpu, GpuQueue queue, DeviceMemory *to, const DeviceMemory *from, size_t bytes) {
    copy(gpu, queue, to, from, bytes, cudaMemcpyDeviceToDevice);
}

static MarkEvents *events_of(Cuda *cuda, GpuMark mark) {
    return &cuda->queues[mark.queue].events[mark.number % RECENT_MARKS];
}

static cudaEvent_t event_of(Cuda *cuda, GpuMark mark) {
    const MarkEvents *events = events_of(cuda, mark);
    return events->is_timed ? events->timed : events->plain;
}

static bool known_reached(Cuda *cuda, GpuMark mark) {
    return mark.number <= cuda->queues[mark.queue].reached;
}

static bool reached(Gpu *gpu, GpuMark mark) {
    Cuda *cuda = cuda_of(gpu);
    if (known_reached(cuda, mark) || cuda_has_failed(cuda))
        return true;
    cudaError_t error = CUDA_TRY(cuda, cudaEventQuery, event_of(cuda, mark));
    if (error == cudaErrorNotReady)
        return false;
    if (cuda_check(cuda, error, "cudaEventQuery"))
        cuda->queues[mark.queue].reached = mark.number;
    return true;
}

static Status wait_for(Gpu *gpu, GpuMark mark) {
    Cuda *cuda = cuda_of(gpu);
    while (gpu->device.poll && !reached(gpu, mark))
        gpu->device.poll(gpu->device.poll_user);
    if (!known_reached(cuda, mark) && CUDA_CALL(cuda, cudaEventSynchronize, event_of(cuda, mark)))
        cuda->queues[mark.queue].reached = mark.number;
    return cuda_status(cuda);
}

static GpuMark record_mark(Gpu *gpu, GpuQueue which, bool timed) {
    Cuda *cuda = cuda_of(gpu);
    Queue *queue = &cuda->queues[which];
    cudaStream_t stream = stream_for_work(cuda, which);
    GpuMark next = {++queue->marked, which};
    /* The event is reused from an older mark, which must be reached first so that it no longer needs one. */
    if (next.number > RECENT_MARKS)
        wait_for(gpu, {next.number - RECENT_MARKS, which});
    events_of(cuda, next)->is_timed = timed;
    (void)CUDA_CALL(cuda, cudaEventRecord, event_of(cuda, next), stream);
    queue->has_new_work = false;
    return next;
}

/* Without new work, the latest mark will do. That is usual: each layer marks the queue just after it has
 * waited for its routing, when every call would leave the GPU idle for longer. */
static GpuMark mark(Gpu *gpu, GpuQueue which) {
    if (which == GPU_COMPUTE && !spoils_recording(cuda_of(gpu)))
        cuda_launch_held(cuda_of(gpu));
    const Queue *queue = &cuda_of(gpu)->queues[which];
    return queue->has_new_work ? record_mark(gpu, which, false) : GpuMark{queue->marked, which};
}

static GpuMark timed_mark(Gpu *gpu, GpuQueue which) {
    return record_mark(gpu, which, true);
}

static void hold_until(Gpu *gpu, GpuQueue queue, GpuMark mark) {
    Cuda *cuda = cuda_of(gpu);
    if (mark.queue == queue || known_reached(cuda, mark))
        return;
    cudaStream_t stream = stream_for_work(cuda, queue);
    (void)CUDA_CALL(cuda, cudaStreamWaitEvent, stream, event_of(cuda, mark), 0);
}

static bool has_time(Gpu *gpu, GpuMark mark) {
    return mark.number > 0 && mark.number + RECENT_MARKS > cuda_of(gpu)->queues[mark.queue].marked &&
           events_of(cuda_of(gpu), mark)->is_timed && reached(gpu, mark);
}

static double seconds_between(Gpu *gpu, GpuMark first, GpuMark last) {
    Cuda *cuda = cuda_of(gpu);
    float milliseconds;
    if (has_time(gpu, first) && has_time(gpu, last) &&
        CUDA_CALL(cuda, cudaEventElapsedTime, &milliseconds, event_of(cuda, first), event_of(cuda, last)))
        return milliseconds / 1e3;
    return 0;
}

void cuda_fill_queues(GpuOps *ops) {
    ops->copy_in = copy_in;
    ops->copy_out = copy_out;
    ops->copy_within = copy_within;
    ops->mark = mark;
    ops->timed_mark = timed_mark;
    ops->hold_until = hold_until;
    ops->reached = reached;
    ops->wait_for = wait_for;
    ops->seconds_between = seconds_between;
}
