/* The state of an open GPU, and the host's ways to use it: checked calls, launches, and small tables for
 * kernels. */
#ifndef KERNELS_CUDA_STATE_CUH
#define KERNELS_CUDA_STATE_CUH

#include <cuda_runtime.h>

#include "kernels/cuda/c_headers.h"

enum { RECENT_MARKS = 1024, STAGING_SEGMENTS = 4, SEGMENT_BYTES = 512 << 10, MAX_GRID_HEIGHT = 65535 };

/* The constants that kernels look up, in VRAM. */
struct Codebooks {
    uint2 iq1[2048], iq2_s[1024], iq2_xs[512], iq2_xxs[256];
    uint32_t iq3_s[512], iq3_xxs[256];
    float kv_levels[3][KV_MAX_LEVELS]; /* for 2, 3 and 4 bits */
    uint32_t key_signs[KV_MAX_ROTATED / 32], value_signs[KV_MAX_ROTATED / 32];
};

/* The events of one mark. Only one of the two is recorded. */
struct MarkEvents {
    cudaEvent_t plain, timed;
    bool is_timed;
};

struct Queue {
    cudaStream_t stream;
    MarkEvents events[RECENT_MARKS]; /* of mark n, at n % RECENT_MARKS */
    uint64_t marked, reached;
    bool has_new_work; /* since its latest mark, and since the host last waited for all of it */
};

/* A ring of pinned memory, and a ring of the same size in VRAM. Kernels move the bytes across the bus, so
 * that small transfers never wait for a copy engine that is busy with an expert. */
struct Staging {
    char *host, *mapped, *vram;
    size_t segment, used;
    GpuMark left[STAGING_SEGMENTS]; /* follows the last kernel that used the segment */
};

/* Bytes that are on their way to VRAM. The caller fills them in at `host`. */
struct Staged {
    char *host, *vram;
    size_t bytes;
};

enum RowEncoding : uint8_t { NOT_ENCODED, AS_CODES, AS_HALVES, AS_BFLOATS };

/* A layer has few operands in use at once. Rows beyond the limit are encoded whenever they are needed. */
enum { RECORDED_OPERANDS = 4, RECORDED_ROWS = 16384 };

/* Says what an operand's workspace holds for each row. */
struct OperandRecord {
    Operand operand; /* has no workspace if the record is unused */
    uint64_t last_use;
    RowEncoding rows[RECORDED_ROWS];
};

/* There is room for the biases of 128 routers of 1,024 experts. */
enum { KEPT_VALUES = 128 << 10, KEPT_ARRAYS = 512 };

/* Host arrays that are used again and again, and their copies in VRAM. */
struct KeptArrays {
    struct {
        const float *source;
        uint32_t first, count;
    } arrays[KEPT_ARRAYS];
    uint32_t array_count, value_count;
    float *vram;
    float values[KEPT_VALUES]; /* what `vram` holds */
};

/* The limits of fusion (see fused/chain.cuh). A step has the values of one token in the widest models. A held
 * kernel encodes rows of up to 16,384 values, for up to MAX_TOP_K products. */
enum {
    MOST_STEP_VALUES = 8192,
    CHAIN_BYTES = 2560,
    MOST_HELD_ROWS = 32,
    MOST_HELD_CHUNKS = 512,
    ARRIVAL_COUNTERS = MAX_TOP_K * MOST_HELD_CHUNKS,
    PARAMETER_BYTES = 4096,
};

/* The small operations that have been held back, each as a StepHeader and its arguments. */
struct Chain {
    uint32_t bytes, threads;
    alignas(16) char steps[CHAIN_BYTES];
};

struct Cuda;
struct Input;

/* A kernel that has been held back, since it can also do what may follow it. It comes before the chain. */
struct HeldKernel {
    /* NULL if none is held. Unless `next` has no workspace, the kernel encodes its `rows` into that input. */
    void (*launch)(Cuda *cuda, const void *arguments, const Input &next);
    const float *rows[MOST_HELD_ROWS];
    uint32_t row_count, columns;
    alignas(16) char arguments[PARAMETER_BYTES];
};

/* The CPU needs a router's input if it has to run an expert. So that leaves with the next download, which is
 * the router's choice, and a second download then needs no wait. */
struct InputCopy {
    Buffer last_multiplied, wanted, copied; /* each has no memory if there is none */
    float *host, *mapped;                   /* MOST_STEP_VALUES of pinned memory */
};

/* What the GPU and the host tell each other during a recorded token. It is in pinned RAM. Each word has one
 * writer, and what a counter announces is written before the counter. */
struct Mailbox {
    alignas(128) uint32_t posted;   /* layers */
    uint32_t gave_up;               /* a wait has ended without its answer */
    alignas(128) uint32_t answered; /* the latest layer that the host has answered, plus one */
    uint32_t stopped;               /* the host will answer no more */
    alignas(128) uint32_t missed[GRAPH_MOST_LAYERS];
    float rankings[GRAPH_MOST_LAYERS][GRAPH_MOST_RANKING_VALUES];
    /* One of each is enough, since the GPU does not pass a layer with a miss until it is answered. */
    float input[GRAPH_MOST_WIDTH], answer[GRAPH_MOST_WIDTH];
};

enum RecordingState { NOT_RECORDING, RECORDING, SERVING };

struct RecordedLaunch;
struct GraphPiece;
struct LayerJobs;

/* The launches of one token (see gpu_graph.h). The next token's are written over them. */
struct Recording {
    RecordingState state;
    bool spoilt, uses_graphs;
    RecordedLaunch *launches;
    uint32_t capacity, count, launched;
    GraphPiece *pieces;
    uint32_t next_piece;
    uint64_t builds;
    uint32_t layers, awaited;
    uint32_t after_post[GRAPH_MOST_LAYERS]; /* the first launch that follows each layer's post */
    uint32_t top_k; /* of the layer that has been started and not summed; otherwise 0 */
    uint32_t input_widths[GRAPH_MOST_LAYERS], answer_widths[GRAPH_MOST_LAYERS];
    Mailbox *mailbox, *mapped_mailbox;
    LayerJobs *jobs; /* in VRAM */
};

struct Cuda {
    Gpu gpu;
    GpuOps gpu_ops;
    GraphOps graph_ops;
    DeviceOps device_ops;
    RecurrentOps recurrent_ops;
    SparseOps sparse_ops;
    /* What cuda_fill_layer_steps has replaced. */
    decltype(DeviceOps::kv_store) plain_kv_store;
    decltype(RecurrentOps::gated_norm) plain_gated_norm;
    CudaDriver driver;
    void *context; /* the card's primary one */
    bool has_bfloat_tiles;
    Queue queues[GPU_QUEUE_COUNT];
    Staging staging;
    Codebooks *codebooks;
    char *scratch; /* for use within one operation */
    size_t scratch_bytes;
    OperandRecord operands[RECORDED_OPERANDS];
    uint64_t operand_uses;
    KeptArrays kept;
    Chain chain;
    HeldKernel held;
    InputCopy input_copy;
    Recording recording;
    uint32_t *arrivals; /* ARRIVAL_COUNTERS in VRAM, which are 0 between kernels */
    char failure[256];  /* the first; empty while all is well */
};

static inline Cuda *cuda_of(Device *device) {
    return (Cuda *)device;
}

static inline Cuda *cuda_of(Gpu *gpu) {
    return (Cuda *)gpu;
}

/* Records a failure, unless there has been one already. Later calls and launches then do nothing, and
 * cuda_status reports it. */
void cuda_fail(Cuda *cuda, const char *format, ...) PRINTF_LIKE(2);
bool cuda_check(Cuda *cuda, cudaError_t error, const char *what);
Status cuda_status(Cuda *cuda);
/* Fills cuda->driver and cuda->context. */
Status cuda_attach(Cuda *cuda);

static inline bool cuda_has_failed(const Cuda *cuda) {
    return cuda->failure[0] != '\0';
}

/* Makes a call of the runtime in this GPU's context, and then gives the thread its own context back. */
template <class Call> cudaError_t in_context(Cuda *cuda, const Call &call) {
    cudaError_t error = (cudaError_t)cuda->driver.push_context(cuda->context);
    if (error != cudaSuccess)
        return error;
    error = call();
    void *popped;
    cuda->driver.pop_context(&popped);
    return error;
}

/* Makes the call whatever has failed, and gives its result. */
#define CUDA_TRY(cuda, function, ...) in_context(cuda, [&] { return function(__VA_ARGS__); })

/* Makes the call unless something has failed, and is true if it succeeded. */
#define CUDA_CALL(cuda, function, ...)                                                                       \
    (!cuda_has_failed(cuda) && cuda_check(cuda, CUDA_TRY(cuda, function, __VA_ARGS__), #function))

/* Every address that a kernel gets from a caller passes through here. */
template <class T> T *in_vram(Cuda *cuda, const void *address) {
#ifdef CHECK_ADDRESSES
    cudaPointerAttributes attributes;
    if (address && CUDA_CALL(cuda, cudaPointerGetAttributes, &attributes, address) &&
        attributes.type != cudaMemoryTypeDevice)
        cuda_fail(cuda, "an operation was given the address %p, which is not in VRAM", address);
#endif
    (void)cuda;
    return (T *)address;
}

static inline bool is_fusing(const Cuda *cuda) {
    return cuda->gpu.fast_paths[FAST_FUSION];
}

/* Launches all that has been held back. It must come before anything else that touches the compute queue. */
void cuda_launch_held(Cuda *cuda);

/* Call this before any use of the compute queue that is not a launch. While a token is being recorded, that
 * spoils the recording, and the result is true. */
static inline bool spoils_recording(Cuda *cuda) {
    if (cuda->recording.state == RECORDING)
        cuda->recording.spoilt = true;
    return cuda->recording.state == RECORDING;
}

/* Returns a queue's stream to a caller who is about to put something into it. */
static inline cudaStream_t stream_for_work(Cuda *cuda, GpuQueue queue) {
    if (queue == GPU_COMPUTE && !spoils_recording(cuda))
        cuda_launch_held(cuda);
    cuda->queues[queue].has_new_work = true;
    return cuda->queues[queue].stream;
}

static inline bool has_same_rows(Buffer a, Buffer b) {
    return a.memory == b.memory && a.rows == b.rows && a.columns == b.columns && a.stride == b.stride;
}

/* Returns the bytes from a buffer's first value to the end of its last. */
static inline size_t buffer_span(Buffer buffer) {
    return buffer.rows > 0 ? ((size_t)(buffer.rows - 1) * buffer.stride + buffer.columns) * sizeof(float) : 0;
}

/* Any kernel discards the input copy, since it may have changed those rows. An operation that knows what it
 * writes may put the copy back afterwards. This returns `copied`, or no buffer if the write overlaps it. */
static inline Buffer unless_written(Buffer copied, const void *start, size_t bytes) {
    uintptr_t first = (uintptr_t)copied.memory;
    bool overlaps = (uintptr_t)start < first + buffer_span(copied) && first < (uintptr_t)start + bytes;
    return overlaps ? Buffer{} : copied;
}

/* A Buffer, as kernels see it. */
struct Rows {
    float *values;
    uint32_t rows, columns, stride;

    __device__ float *operator[](size_t row) const {
        return values + row * stride;
    }
};

static inline Rows rows_of(Cuda *cuda, Buffer buffer) {
    return {in_vram<float>(cuda, buffer.rows > 0 ? buffer.memory : NULL), buffer.rows, buffer.columns,
            buffer.stride};
}

struct Grid {
    dim3 blocks;
    uint32_t threads;
    size_t shared_bytes;
};

/* CUDA loads a kernel into VRAM at its first launch, when the plan has already taken what was free. So every
 * kernel that some `launch` names joins this list as the program starts, and opening a GPU loads them all. */
struct ListedKernel {
    static const ListedKernel *first;
    const ListedKernel *next;
    const void *function;

    explicit ListedKernel(const void *kernel) : next(first), function(kernel) {
        first = this;
    }
};

/* The simulator defines this itself, to learn the types of a kernel's parameters. */
#ifndef KERNEL_ADDRESS
#define KERNEL_ADDRESS(kernel) ((const void *)kernel)
#endif

template <auto KERNEL> struct Listing { static inline const ListedKernel entry{KERNEL_ADDRESS(KERNEL)}; };

enum { MOST_ARGUMENTS = 12, ARGUMENT_ALIGNMENT = 16 };

/* A kernel's arguments, without their types. */
struct PackedArguments {
    uint32_t count, bytes;
    uint16_t offsets[MOST_ARGUMENTS];
    alignas(ARGUMENT_ALIGNMENT) char data[PARAMETER_BYTES + MOST_ARGUMENTS * ARGUMENT_ALIGNMENT];

    template <class Parameter> void add(const Parameter &value) {
        static_assert(alignof(Parameter) <= ARGUMENT_ALIGNMENT, "each argument is aligned");
        size_t room = round_up(sizeof value, ARGUMENT_ALIGNMENT);
        offsets[count++] = (uint16_t)bytes;
        memcpy(data + bytes, &value, sizeof value);
        memset(data + bytes + sizeof value, 0, room - sizeof value);
        bytes += room;
    }
};

void cuda_record_launch(Cuda *cuda, const void *kernel, const Grid &grid, const PackedArguments &arguments);
/* Launches all that remains of a token that is being served. */
void cuda_launch_recorded(Cuda *cuda);

template <class... Parameters, class... Arguments>
void record_launch(Cuda *cuda, void (*kernel)(Parameters...), const Grid &grid,
                   const Arguments &...arguments) {
    static_assert(sizeof...(Parameters) <= MOST_ARGUMENTS, "the kernel has too many parameters");
    PackedArguments packed;
    packed.count = 0;
    packed.bytes = 0;
    (packed.add<Parameters>(arguments), ...);
    cuda_record_launch(cuda, (const void *)kernel, grid, packed);
}

/* Launches a kernel ahead of whatever is held back. It is for launching just that. */
template <auto KERNEL, class... Arguments>
void launch_now(Cuda *cuda, Grid grid, const Arguments &...arguments) {
    /* Naming the entry is what creates it. */
    (void)&Listing<KERNEL>::entry;
    if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0)
        return;
    if (cuda->recording.state == RECORDING)
        return record_launch(cuda, KERNEL, grid, arguments...);
    cudaLaunchConfig_t config = {};
    config.gridDim = grid.blocks;
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = cuda->queues[GPU_COMPUTE].stream;
    cuda->queues[GPU_COMPUTE].has_new_work = true;
    (void)CUDA_CALL(cuda, cudaLaunchKernelEx, &config, KERNEL, arguments...);
}

/* Launches a kernel on the compute queue. An empty grid launches nothing. */
template <auto KERNEL, class... Arguments> void launch(Cuda *cuda, Grid grid, const Arguments &...arguments) {
    cuda_launch_held(cuda);
    cuda->input_copy.copied = {};
    launch_now<KERNEL>(cuda, grid, arguments...);
}

/* Copies up to SEGMENT_BYTES, a multiple of 4, to VRAM and returns their address. They stay there while
 * two more segments are staged. */
const void *cuda_stage(Cuda *cuda, const void *bytes, size_t count);
/* The same in two steps, for bytes that depend on their own address. Nothing may be staged in between. */
Staged cuda_begin_staging(Cuda *cuda, size_t bytes);
void cuda_finish_staging(Cuda *cuda, Staged staged);
/* Returns the address of a copy in VRAM, which is made only if the array is new or has changed. Call
 * cuda_make_room_to_keep first, for all the arrays of one launch together. */
const float *cuda_keep(Cuda *cuda, const float *values, uint32_t count);
void cuda_make_room_to_keep(Cuda *cuda, uint32_t arrays, uint32_t values_of_each);

/* A host array for a kernel. Up to NEAR items are passed among the parameters, which saves a launch; more
 * are staged in VRAM. Declare the parameter __grid_constant__, or each thread copies it. */
template <class T, size_t NEAR> struct Table {
    const T *far;
    T near[NEAR];

    __device__ const T &operator[](size_t index) const {
        return (far ? far : near)[index];
    }

    void fill(Cuda *cuda, const T *items, size_t count) {
        far = count > NEAR ? (const T *)cuda_stage(cuda, items, count * sizeof(T)) : NULL;
        if (count > 0 && count <= NEAR)
            memcpy(near, items, count * sizeof(T));
    }
};

void cuda_fill_queues(GpuOps *ops);
void cuda_fill_recording(GraphOps *ops);
void cuda_fill_slot_experts(GraphOps *ops);
void cuda_fill_transfers(DeviceOps *ops);
void cuda_fill_multiply(DeviceOps *ops);
void cuda_fill_routing(DeviceOps *ops);
void cuda_fill_rows(DeviceOps *ops);
void cuda_fill_kv(DeviceOps *ops);
void cuda_fill_attention(DeviceOps *ops, SparseOps *sparse);
void cuda_fill_recurrent(RecurrentOps *ops);
void cuda_fill_sparse_rows(SparseOps *ops);
void cuda_fill_choice(SparseOps *ops);
/* Puts steps in front of some operations that have been filled in already. */
void cuda_fill_layer_steps(Cuda *cuda);

#endif
