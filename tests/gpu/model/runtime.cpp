/* A CUDA runtime that runs nothing. It counts calls, and keeps a clock for each stream and for the bus. */
#include <deque>
#include <map>
#include <sys/mman.h>

#include "tests/gpu/model/machine.h"
#include "tests/gpu/model/token.h"
#include "tests/gpu/model/work.h"
#include "tests/gpu/simulator/sim.h"

/* A host that polls looks up from its wait this often. The length of the wait does not depend on it. */
#define SPIN_SECONDS 20e-6

struct QueuedKernel {
    double ready_at, seconds;
    TokenRole role;
};

struct SimStream {
    double free_at;
    std::deque<QueuedKernel>
        stalled; /* from one that waits for the host's answer on; free_at leaves them out */
};

struct SimEvent {
    double reached_at;
};

static const MachineConstants &constants = modelled.constants;
static MachineCounters &counters = modelled.counters;
static std::deque<SimStream> streams;
static std::map<void *, size_t> allocations;
static size_t vram_used;
static double bus_free_at[2]; /* towards the GPU, and from it */

/* A host that asks the same thing this many times, and does nothing in between, is taken to be waiting. */
enum { QUERIES_OF_A_WAIT = 8 };

/* The latest query that failed. */
static struct {
    const void *subject;
    double at;
    uint64_t repeats;
} refused;

char *sim::map_guarded(size_t) {
    fail("the modelled GPU runs no kernel");
}

void sim::forget_kernels() {
}

void sim::note_graph_call() {
    counters.graph_calls++;
    modelled.now += constants.launch;
}

/* Gives kernels their times, up to the first that waits for an answer which the host has yet to give. */
static void schedule(cudaStream_t stream) {
    for (; !stream->stalled.empty(); stream->stalled.pop_front()) {
        const QueuedKernel &kernel = stream->stalled.front();
        double start = fmax(stream->free_at, kernel.ready_at);
        if (kernel.role.awaited_layer != NO_TOKEN_LAYER)
            start = fmax(start, token_answer_time(kernel.role.awaited_layer));
        if (start == INFINITY)
            return;
        if (kernel.role.posted_layer != NO_TOKEN_LAYER)
            token_note_post(kernel.role.posted_layer, stream->free_at);
        stream->free_at = start + kernel.seconds;
    }
}

static double end_of(cudaStream_t stream) {
    schedule(stream);
    if (!stream->stalled.empty())
        sim::fail("the host marked or waited for a stream that is waiting for the host");
    return stream->free_at;
}

/* The host pays for putting something into a stream. Returns the time at which the stream can start it. */
static double enqueue(cudaStream_t stream) {
    modelled.now += constants.launch;
    return fmax(end_of(stream), modelled.now + constants.start_latency);
}

/* A graph's kernels cost the host nothing more, but are no faster on the GPU. */
cudaError_t sim::launch(const cudaLaunchConfig_t &config, const void *, const void *first_argument,
                        std::function<void()>) {
    TokenRole role = token_next_role();
    double seconds = constants.shortest_kernel + role.seconds;
    if (!role.runs_experts)
        seconds += work_seconds(config, first_argument);
    counters.kernels++;
    counters.kernel_seconds += seconds;
    if (!config.in_graph)
        modelled.now += constants.launch;
    config.stream->stalled.push_back({modelled.now + constants.start_latency, seconds, role});
    schedule(config.stream);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *, const void *, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    double start = enqueue(stream);
    if (kind == cudaMemcpyDeviceToDevice) {
        stream->free_at = start + 2 * (double)bytes / constants.vram_rate;
        return cudaSuccess;
    }
    double &bus = bus_free_at[kind == cudaMemcpyHostToDevice ? 0 : 1];
    double seconds = (double)bytes / constants.bus_rate;
    counters.bus_seconds += seconds;
    bus = fmax(bus, start) + seconds;
    stream->free_at = bus;
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *, int, size_t bytes, cudaStream_t stream) {
    stream->free_at = enqueue(stream) + (double)bytes / constants.vram_rate;
    return cudaSuccess;
}

static cudaError_t wait_until(double time) {
    if (time > modelled.now)
        modelled.now = time + constants.wake;
    return cudaSuccess;
}

/* Returns cudaErrorNotReady before `time`. If this query begins a wait, it adds one to `*waits`. */
static cudaError_t query(const void *subject, double time, uint64_t *waits) {
    uint64_t repeats = refused.subject == subject && refused.at == modelled.now ? refused.repeats + 1 : 0;
    if (repeats == QUERIES_OF_A_WAIT && waits)
        ++*waits;
    if (repeats >= QUERIES_OF_A_WAIT && modelled.now + SPIN_SECONDS >= time)
        wait_until(time);
    else if (repeats >= QUERIES_OF_A_WAIT)
        modelled.now += SPIN_SECONDS;
    if (time <= modelled.now) {
        refused = {};
        return cudaSuccess;
    }
    refused = {subject, modelled.now, repeats};
    return cudaErrorNotReady;
}

/* Polling a stream ends either with a post, or in cudaStreamSynchronize, which counts the wait. */
cudaError_t cudaStreamQuery(cudaStream_t stream) {
    schedule(stream);
    double post_time = token_show_posts();
    query(stream, post_time < INFINITY ? post_time : end_of(stream), nullptr);
    token_show_posts();
    return stream->stalled.empty() && stream->free_at <= modelled.now ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    counters.host_syncs++;
    return wait_until(end_of(stream));
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return query(event, event->reached_at, &counters.host_syncs);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    counters.host_syncs++;
    return wait_until(event->reached_at);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    event->reached_at = enqueue(stream);
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    stream->free_at = fmax(enqueue(stream), event->reached_at);
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t first, cudaEvent_t last) {
    *milliseconds = (float)((last->reached_at - first->reached_at) * 1e3);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    *event = new SimEvent();
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    *stream = &streams.emplace_back();
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t) {
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *, const void *) {
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *total_bytes = sim::settings().vram_bytes;
    *free_bytes = *total_bytes - vram_used;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    *memory =
        bytes <= sim::settings().vram_bytes - vram_used ? reserve_addresses(bytes, sim::PAGE_BYTES) : nullptr;
    if (!*memory)
        return cudaErrorMemoryAllocation;
    allocations[*memory] = bytes;
    vram_used += bytes;
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    vram_used -= allocations[memory];
    munmap(memory, allocations[memory]);
    allocations.erase(memory);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) {
    *memory = malloc(bytes);
    return *memory ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeHost(void *memory) {
    free(memory);
    return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void **mapped, void *memory, unsigned) {
    *mapped = memory;
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *, size_t, unsigned) {
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *) {
    return cudaSuccess;
}

/* Checking addresses is the simulator's job. */
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *) {
    attributes->type = cudaMemoryTypeDevice;
    return cudaSuccess;
}
