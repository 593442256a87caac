/* One chunk of tokens on its way through the layers, and the scratch memory that it uses. */
#ifndef RUNTIME_FORWARD_PASS_H
#define RUNTIME_FORWARD_PASS_H

#include "cache/vram/vram_cache.h"
#include "runtime/memory_watch.h"

typedef enum {
    WORK_ATTENTION,
    WORK_DENSE,
    WORK_EXPERTS,
    WORK_HEAD,
    WORK_ROUTING,
    WORK_WAITING,
    WORK_KINDS
} Work;

typedef enum { ON_CPU, ON_GPU, PLACE_COUNT } Place;

/* What a GPU has done that the CPU might not. */
typedef enum {
    GPU_FAULT_NONE,
    GPU_FAULT_ERROR,      /* a CUDA call failed */
    GPU_FAULT_MISMATCH,   /* a result differs from the CPU's */
    GPU_FAULT_NOT_FINITE, /* which may yet be the model's own doing */
} GpuFault;

typedef struct SpotCheck SpotCheck;

/* A session's part of a pass. */
typedef struct {
    uint32_t first_row, rows;
    uint32_t position;   /* of its first row */
    void *const *states; /* by each layer's state_index */
} Sequence;

typedef struct {
    size_t bytes[PLACE_COUNT];
} ScratchSize;

#define OBSERVER_POLL_SECONDS 0.02

enum { MAX_BATCH = 64, MAX_SHARED_ROWS = 16 };

typedef struct {
    Buffer *rows;
    Buffer elsewhere; /* where they go when the pass changes device */
} SharedRows;

typedef struct {
    const char *model_path; /* for messages */
    Device *device;         /* of the running layer */
    Place place;            /* likewise */
    Device *cpu;
    Gpu *gpu;   /* or NULL */
    bool split; /* some steps run on each device */
    const struct Network *network;
    ExpertCache *cache;
    VramCache *vram_cache;     /* NULL unless routed experts run on the GPU */
    SpotCheck *spot_check;     /* likewise */
    GpuFault gpu_fault;        /* set with a failure that the GPU may have caused */
    MemoryWatch *memory_watch; /* may be NULL */
    ReadQueue *queue;
    const Observer *observer;
    double next_observer_poll;

    /* One sequence with any number of tokens, or several that decode one each. None while measuring. */
    const Sequence *sequences;
    uint32_t sequence_count;
    const int32_t *tokens;
    uint32_t token_count;
    Buffer stream;    /* the residual stream, a row for each token */
    uint16_t *routes; /* filled as the layers route: tokens x MoE layers x top-k */
    SharedRows shared[MAX_SHARED_ROWS];
    uint32_t shared_count;

    float *logits; /* receives the last token's, unless NULL */
    /* If set, every token's logits pass through `logits` to this. */
    void (*logits_ready)(void *user, const float *logits);
    /* Told after each step, unless NULL. */
    void (*step_done)(void *user, uint32_t done, uint32_t steps);
    void *user;

    /* With no memory the pass only measures: each layer takes its buffers and returns. */
    uint8_t *scratch[PLACE_COUNT];
    ScratchSize scratch_used, scratch_peak;

    double seconds[WORK_KINDS], charged_until;
} Pass;

static inline bool pass_is_measuring(const Pass *pass) {
    return !pass->scratch[ON_CPU];
}

static inline bool pass_is_batch(const Pass *pass) {
    return pass->sequence_count > 1;
}

/* Of the token in this row, within its own sequence. */
static inline uint32_t pass_position(const Pass *pass, uint32_t row) {
    return pass_is_batch(pass) ? pass->sequences[row].position : pass->sequences[0].position + row;
}

/* What these return lasts until the calling layer does. The first two give host memory. */
void *pass_host_memory(Pass *pass, size_t bytes);
/* Aligned for direct reads. */
uint8_t *pass_read_room(Pass *pass, size_t bytes);
Buffer pass_buffer(Pass *pass, size_t rows, size_t columns);
/* Makes `values`, as they will be at its first product, the input of matrix products. */
Operand pass_operand(Pass *pass, Buffer values);

/* For a preparation's buffer with a row for each token. The pass keeps *rows pointing at the running
 * layer's tokens, on that layer's device. */
void pass_share_rows(Pass *pass, Buffer *rows);
/* Takes later scratch and operations from this device, and moves nothing. */
void pass_use(Pass *pass, Place place);
/* Likewise, and brings the shared rows along. */
void pass_move(Pass *pass, Place place);

/* STATUS_CANCELLED if a cancel has made the CPU drop some of its work. Call it before believing a result. */
Status pass_check_abandoned(const Pass *pass);
/* The same, and asks the observer too. */
Status pass_check(const Pass *pass);
/* For the CPU's poll. It asks the observer now and then, so that a cancel need not wait for a long operation.
 */
void pass_poll_observer(Pass *pass);

/* The error for a result, such as "a logit", that is infinite or not a number. */
Status pass_fail_not_finite(Pass *pass, const char *what);

/* Books the time since the last charge. */
void pass_add_time(Pass *pass, Work work);

#endif
