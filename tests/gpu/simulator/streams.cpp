/* Streams run only while the host waits, and take one of the two most awkward legal orders. Forwards, a wait
 * runs nothing but what it depends on. Reversed, every other stream first runs as far ahead as it may. */
#include <deque>
#include <list>
#include <memory>
#include <vector>

#include "tests/gpu/simulator/sim.h"

using namespace sim;

/* Forwards, an event is reached only when it is asked about for the third time. */
enum { QUERIES_REFUSED = 2 };

/* Reached when the stream has done `count` operations. */
struct Point {
    SimStream *stream;
    size_t count;
};

struct SimEvent {
    Point point;
    int queries;
    std::shared_ptr<double> time;
    bool keeps_time;
};

struct Operation {
    std::function<void()> run;
    Point after;
    double seconds;
    bool is_kernel = false;
};

/* Its clock is a fixed function of the work, so that decisions made by timing repeat. */
struct SimStream {
    std::deque<Operation> operations;
    size_t done;
    double clock;
    int queries;
};

static std::list<SimStream> streams;

static bool reached(Point point) {
    return !point.stream || point.stream->done >= point.count;
}

static Point end_of(SimStream *stream) {
    return {stream, stream->done + stream->operations.size()};
}

static bool step(SimStream *stream) {
    if (stream->operations.empty() || !reached(stream->operations.front().after))
        return false;
    const Operation &operation = stream->operations.front();
    if (operation.run && context_status() == cudaSuccess)
        operation.run();
    if (operation.is_kernel && kernel_sleeps())
        return false;
    stream->clock += operation.seconds;
    stream->operations.pop_front();
    stream->done++;
    return true;
}

/* A host that only asks gets its answer when a kernel sleeps, which may be to wait for it. Forwards, it also
 * gets it as soon as a kernel has told it something; reversed, the GPU first runs as far ahead as it can. */
static bool interrupts_query() {
    bool told = take_system_fence();
    return kernel_sleeps() || (told && !settings().reversed);
}

/* Returns false if `asking` and the goal has not been reached. */
static bool advance(Point goal, bool asking) {
    while (!reached(goal)) {
        for (SimStream &other : streams)
            while (settings().reversed && &other != goal.stream && step(&other))
                continue;
        if (!step(goal.stream) && !advance(goal.stream->operations.front().after, asking))
            return false;
        if (asking && interrupts_query())
            return reached(goal);
    }
    return true;
}

static cudaError_t wait_for(Point goal, bool asking = false) {
    bool arrived = reached(goal);
    if (!arrived) {
        expose_device_memory(true);
        arrived = advance(goal, asking);
        expose_device_memory(false);
    }
    return arrived ? context_status() : cudaErrorNotReady;
}

static cudaError_t stand_still_until(Point goal) {
    sim_counters()->idle_waits += !reached(goal);
    return wait_for(goal);
}

/* Forwards, the first queries are refused, so that the host gets to do what it does meanwhile. */
static cudaError_t query(Point goal, int *queries) {
    if (!reached(goal) && !settings().reversed && (*queries)++ < QUERIES_REFUSED)
        return cudaErrorNotReady;
    *queries = 0;
    return wait_for(goal, true);
}

static cudaError_t enqueue(SimStream *stream, Operation operation) {
    if (!stream)
        fail("the default stream is not modelled");
    if (context_status() == cudaSuccess)
        stream->operations.push_back(std::move(operation));
    return context_status();
}

void sim::finish_all_streams() {
    for (SimStream &stream : streams)
        wait_for(end_of(&stream));
}

cudaError_t sim::enqueue_kernel(cudaStream_t stream, std::function<void()> kernel) {
    return enqueue(stream, {std::move(kernel), {}, 5e-6, true});
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    cudaMemoryType target, source;
    if (!classify(to, bytes, &target) || !classify(from, bytes, &source) ||
        (target == cudaMemoryTypeDevice) != (kind != cudaMemcpyDeviceToHost) ||
        (source == cudaMemoryTypeDevice) != (kind != cudaMemcpyHostToDevice))
        return cudaErrorInvalidValue;
    if (kind == cudaMemcpyDeviceToDevice && (char *)to < (char *)from + bytes && from < (char *)to + bytes)
        fail("a copy overlaps itself");
    double seconds = 2e-6 + (double)bytes / (kind == cudaMemcpyDeviceToDevice ? 300e9 : settings().link_rate);
    sim_counters()->blocking_copies +=
        source == cudaMemoryTypeUnregistered || target == cudaMemoryTypeUnregistered;
    /* A spoilt copy loses its second half. */
    if (source == cudaMemoryTypeHost && injected_failure("copy"))
        bytes /= 2;
    if (source == cudaMemoryTypeUnregistered) {
        std::vector<char> staged((const char *)from, (const char *)from + bytes);
        return enqueue(stream, {[to, staged] { memcpy(to, staged.data(), staged.size()); }, {}, seconds});
    }
    enqueue(stream, {[=] { memcpy(to, from, bytes); }, {}, seconds});
    return target == cudaMemoryTypeUnregistered ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t stream) {
    cudaMemoryType type;
    if (!classify(to, bytes, &type) || type != cudaMemoryTypeDevice)
        return cudaErrorInvalidValue;
    return enqueue(stream, {[=] { memset(to, byte, bytes); }, {}, 2e-6});
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    *stream = &streams.emplace_back();
    return context_status();
}

/* The stream stays, since events may still name it. */
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return cudaStreamSynchronize(stream);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return query(end_of(stream), &stream->queries);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return stand_still_until(end_of(stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    return settings().skip_waits ? cudaSuccess : enqueue(stream, {nullptr, event->point, 0});
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = new SimEvent();
    (*event)->keeps_time = !(flags & cudaEventDisableTiming);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    auto time = std::make_shared<double>();
    enqueue(stream, {[time, stream] { *time = stream->clock; }, {}, 0});
    *event = {end_of(stream), 0, time, event->keeps_time};
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return query(event->point, &event->queries);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return stand_still_until(event->point);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t first, cudaEvent_t last) {
    if (!first->time || !last->time || !first->keeps_time || !last->keeps_time)
        return cudaErrorInvalidValue;
    if (!reached(first->point) || !reached(last->point))
        return cudaErrorNotReady;
    *milliseconds = (float)((*last->time - *first->time) * 1e3);
    return cudaSuccess;
}
