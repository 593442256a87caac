/* A forward pass: some tokens on their way through the layers. The caller says what it is in a PassRequest,
 * and the executor runs it. Everything that lasts only as long as the pass lives in the Pass, so the network
 * itself is constant. */
#ifndef RUNTIME_FORWARD_PASS_H
#define RUNTIME_FORWARD_PASS_H

#include "cache/vram/vram_cache.h"
#include "runtime/forward/scratch.h"
#include "runtime/memory_watch.h"
#include "runtime/offload.h"

enum {
    MAX_BATCH = 64,       /* sequences in a pass */
    MAX_VERIFY_ROWS = 64, /* in all; no more than a KV page, so that a window keeps every one of them */
    MAX_PREPARATIONS = 8,
};

/* A session's part of a pass. The sequences' rows follow each other. */
typedef struct {
    uint32_t first_row, rows;
    uint32_t position;   /* of its first row, within the session */
    uint32_t text;       /* the id under which the cache policy tracks its routing */
    void *const *states; /* by each layer's state_index */
    float *logits;       /* receives each wanted row's in turn */
} Sequence;

typedef enum { LOGITS_NONE, LOGITS_OF_LAST_ROWS, LOGITS_OF_ALL_ROWS } LogitsWanted;

typedef struct {
    LogitsWanted logits;
    /* Optional. It is called when a sequence's `logits` hold those of one of its rows. In a verify pass,
     * false means that this row is the last to be kept: the sequence's later rows are rolled back. */
    bool (*logits_ready)(void *user, uint32_t sequence, uint32_t row);
    /* Optional. It is called after each step of the network. */
    void (*step_done)(void *user, uint32_t done, uint32_t steps);
    void *user;
} PassOutputs;

typedef struct {
    PassKind kind;
    const Sequence *sequences;
    uint32_t sequence_count;
    const int32_t *tokens; /* one for each row */
    uint32_t rows;
    uint32_t piece_rows; /* unless 0, the most rows that a step takes at a time: see pieces.h */
    bool recorded;       /* only for one decoded token: see recording.h */
    PassOutputs outputs;
    const Observer *observer; /* may cancel the pass */
    /* Optional, and only for a pass that decodes one token. Each MoE layer fills in its entry. */
    offload_routing_detail *routing_details;
} PassRequest;

typedef struct Network Network;
typedef struct ScratchPlan ScratchPlan;
typedef struct SpotCheck SpotCheck;

/* The parts of an open model that a pass works with. */
typedef struct {
    const char *model_path; /* for messages */
    const Network *network;
    const ScratchPlan *scratch_plan;
    Device *cpu;
    Gpu *gpu; /* or NULL */
    Arena *arenas[PLACE_COUNT];
    ReadQueue *queue;
    ExpertCache *cache;        /* NULL for a dense model */
    VramCache *vram_cache;     /* NULL unless routed experts run on the GPU */
    SpotCheck *spot_check;     /* likewise */
    MemoryWatch *memory_watch; /* may be NULL */
} PassResources;

/* The kinds of work that the statistics divide a pass's time into. */
typedef enum {
    WORK_ATTENTION,
    WORK_DENSE,
    WORK_EXPERTS,
    WORK_HEAD,
    WORK_ROUTING,
    WORK_WAITING,
    WORK_KINDS
} Work;

/* The kinds of failure that a GPU may have caused, and that the CPU might therefore avoid. */
typedef enum {
    GPU_FAULT_NONE,
    GPU_FAULT_ERROR,      /* a CUDA call failed */
    GPU_FAULT_MISMATCH,   /* a result differs from the CPU's */
    GPU_FAULT_NOT_FINITE, /* a result is not finite, which the model itself may have caused */
} GpuFault;

/* What one of the network's preparations has made for this pass. */
typedef struct {
    SharedRows rows; /* none unless the preparation takes them */
    void *data;
} Prepared;

typedef struct Replay Replay;
typedef struct RecordedLayer RecordedLayer;

typedef struct {
    PassRequest request;
    PassResources resources;

    Device *device; /* of the running layer */
    Scratch scratch;
    SharedRows stream; /* the residual stream */
    Prepared prepared[MAX_PREPARATIONS];
    Replay *replays;                  /* see rollback.h */
    uint32_t rows_before, rows_after; /* in other pieces, while a step works on one */
    void *state_backup;               /* see pieces.h */
    RecordedLayer **next_recorded;    /* NULL unless the GPU is recording */
    double timed_until, next_observer_poll;

    /* The results, which the caller reads afterwards. */
    uint16_t *routes;              /* rows x MoE layers x top-k, in the scratch */
    uint32_t kept_rows[MAX_BATCH]; /* by sequence: all its rows, unless some were rolled back */
    double seconds[WORK_KINDS];
    GpuFault gpu_fault;  /* set with a failure that the GPU may have caused */
    bool recording_lost; /* set with a failure that a pass without recording would not have */
} Pass;

/* Takes later scratch and operations from this device. It moves no data. */
void pass_use(Pass *pass, Place place);

void pass_begin_preparations(Pass *pass);

/* Returns STATUS_CANCELLED if a cancel has made the CPU drop some of its work. Call it before believing a
 * result. */
Status pass_check_abandoned(const Pass *pass);
/* Does the same, and asks the observer too. */
Status pass_check(const Pass *pass);

/* Returns the error for a result, such as "a logit", that is infinite or not a number. */
Status pass_fail_not_finite(Pass *pass, const char *what);

/* Counts the time since the last call as this kind of work. */
void pass_add_time(Pass *pass, Work work);

/* Some consecutive rows of a pass. */
typedef struct {
    uint32_t first, count;
} RowRange;

/* Returns the rows of a range that belong to the sequence, of which there may be none. */
RowRange sequence_rows_within(const Sequence *sequence, RowRange range);

/* Returns the sequence's part of a buffer that has a row for each token of the pass. */
static inline Buffer sequence_rows(const Sequence *sequence, Buffer buffer) {
    return buffer_rows(buffer, sequence->first_row, sequence->rows);
}

#endif
