/* One chunk of tokens on its way through the layers, and the scratch memory that it uses. */
#ifndef RUNTIME_PASS_H
#define RUNTIME_PASS_H

#include "cache/expert_cache.h"
#include "kernels/device.h"

typedef enum {
    WORK_ATTENTION,
    WORK_DENSE,
    WORK_EXPERTS,
    WORK_HEAD,
    WORK_ROUTING,
    WORK_WAITING,
    WORK_KINDS
} Work;

typedef struct {
    const char *model_path; /* for messages */
    Device *device;
    ExpertCache *cache;
    ReadQueue *queue;
    const Observer *observer;

    const int32_t *tokens;
    uint32_t token_count, position;
    void *const *states; /* the session's, by each layer's state_index */
    Buffer stream;       /* the residual stream, a row for each token */
    uint16_t *routes;    /* filled as the layers route: tokens x MoE layers x top-k */

    float *logits; /* receives the last token's, unless NULL */
    /* If set, every token's logits pass through `logits` to this. */
    void (*logits_ready)(void *user, const float *logits);
    /* Told after each step, unless NULL. */
    void (*step_done)(void *user, uint32_t done, uint32_t steps);
    void *user;

    /* With no memory the pass only measures: each layer takes its buffers and returns. */
    uint8_t *scratch;
    size_t scratch_used, scratch_peak;

    double seconds[WORK_KINDS], charged_until;
} Pass;

static inline bool pass_is_measuring(const Pass *pass) {
    return !pass->scratch;
}

/* What these return lasts until the calling layer does. */
void *pass_host_memory(Pass *pass, size_t bytes);
Buffer pass_buffer(Pass *pass, size_t rows, size_t columns);
/* Makes `values`, as they will be at its first product, the input of matrix products. */
Operand pass_operand(Pass *pass, Buffer values);

/* The error for a result, such as "a logit", that is infinite or not a number. */
Status pass_fail_not_finite(const Pass *pass, const char *what);

/* Books the time since the last charge. */
void pass_charge(Pass *pass, Work work);

#endif
