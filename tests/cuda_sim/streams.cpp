/* Streams run only while the host waits, and take one of the two most awkward legal orders. Forwards, a wait
 * runs nothing but what it depends on. Reversed, every other stream first runs as far ahead as it may. */
#include <deque>
#include <list>
#include <memory>
#include <vector>

#include "tests/cuda_sim/sim.h"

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
};

struct Operation {
    std::function<void()> run;
    Point after;
    double seconds;
};

/* Its clock is a fixed function of the work, so that decisions made by timing repeat. */
struct SimStream {
    std::deque<Operation> operations;
    size_t done;
    double clock;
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
    stream->clock += operation.seconds;
    if (operation.run)
        operation.run();
    stream->operations.pop_front();
    stream->done++;
    return true;
}

static void advance(Point goal) {
    while (!reached(goal)) {
        for (SimStream &other : streams)
            while (settings().reversed && &other != goal.stream && step(&other))
                continue;
        if (!step(goal.stream))
            advance(goal.stream->operations.front().after);
    }
}

static cudaError_t wait_for(Point goal) {
    if (!reached(goal)) {
        expose_device_memory(true);
        advance(goal);
        expose_device_memory(false);
    }
    return cudaSuccess;
}

static cudaError_t enqueue(SimStream *stream, Operation operation) {
    if (!stream)
        fail("the default stream is not modelled");
    stream->operations.push_back(std::move(operation));
    return cudaSuccess;
}

void sim::finish_all_streams() {
    for (SimStream &stream : streams)
        wait_for(end_of(&stream));
}

cudaError_t sim::launch(const cudaLaunchConfig_t &config, std::function<void()> thread) {
    dim3 grid = config.gridDim, block = config.blockDim;
    if (block.y != 1 || block.z != 1 || block.x % 32 != 0)
        fail("only blocks that are one row of whole warps are modelled");
    if (block.x == 0 || block.x > MAX_BLOCK_THREADS || grid.x == 0 || grid.y == 0 || grid.z == 0 ||
        grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 || config.dynamicSmemBytes > MAX_SHARED_BYTES)
        return cudaErrorInvalidConfiguration;
    if (injected_failure("launch"))
        return cudaErrorLaunchFailure;
    return enqueue(config.stream, {[config, thread] { run_grid(config, thread); }, {}, 5e-6});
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
    if (source == cudaMemoryTypeUnregistered) {
        std::vector<char> staged((const char *)from, (const char *)from + bytes);
        return enqueue(stream, {[to, staged] { memcpy(to, staged.data(), staged.size()); }, {}, seconds});
    }
    enqueue(stream, {[=] { memcpy(to, from, bytes); }, {}, seconds});
    return target == cudaMemoryTypeUnregistered ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    *stream = &streams.emplace_back();
    return cudaSuccess;
}

/* The stream stays, since events may still name it. */
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return cudaStreamSynchronize(stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return wait_for(end_of(stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    return settings().skip_waits ? cudaSuccess : enqueue(stream, {nullptr, event->point, 0});
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    *event = new SimEvent();
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    auto time = std::make_shared<double>();
    enqueue(stream, {[time, stream] { *time = stream->clock; }, {}, 0});
    *event = {end_of(stream), 0, time};
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    if (!reached(event->point) && !settings().reversed && event->queries++ < QUERIES_REFUSED)
        return cudaErrorNotReady;
    return wait_for(event->point);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return wait_for(event->point);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t first, cudaEvent_t last) {
    if (!first->time || !last->time)
        return cudaErrorInvalidValue;
    if (!reached(first->point) || !reached(last->point))
        return cudaErrorNotReady;
    *milliseconds = (float)((*last->time - *first->time) * 1e3);
    return cudaSuccess;
}
