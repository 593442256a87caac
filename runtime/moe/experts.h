/* The routed experts of one MoE layer: where they lie on disk, and what stays resident of them. */
#ifndef RUNTIME_MOE_EXPERTS_H
#define RUNTIME_MOE_EXPERTS_H

#include "runtime/builder/builder.h"

typedef struct {
    const char *gate, *up, *down; /* the gate is NULL with ACTIVATION_RELU */
    const char *gate_up;     /* a stack in which each expert's gate rows come before its up rows; or NULL */
    const char *alternating; /* a stack whose gate and up rows alternate; transposed unless quantised */
    bool never_transposed;   /* even if that stack is not quantised */
    /* Stacks of biases, or all NULL. The last goes with `alternating`. */
    const char *gate_bias, *up_bias, *down_bias, *alternating_bias;
} ExpertNames;

typedef enum { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN, EXPERT_MATRICES } ExpertMatrix;

typedef enum {
    EXPERTS_PLAIN,
    /* In these, the stored gate matrix holds the up matrix too, which has no planes of its own. */
    EXPERTS_ALTERNATING, /* even rows are the gate's */
    EXPERTS_TRANSPOSED,  /* even columns are, and only multiply_transposed takes the matrices */
} ExpertStorage;

typedef struct {
    uint32_t width, inner_width;
    ExpertStorage storage;
    Activation activation;
    StoredMatrix matrices[EXPERT_MATRICES]; /* of the first expert; the others differ only in place */
    Buffer biases[EXPERT_MATRICES];         /* resident, a row for each expert; no memory if there are none */
    LayerExperts on_disk;
} Experts;

/* Adds the layer to the network's MoE layers. */
void experts_init(Experts *experts, NetworkBuilder *builder, const ExpertNames *names, uint32_t width,
                  uint32_t inner_width, Activation activation);
/* Fills in an expert's matrices, given that its extents lie at these addresses. */
void experts_matrices_at(const Experts *experts, const uint8_t *const *extents,
                         Matrix matrices[EXPERT_MATRICES]);

/* Returns the gate among an expert's matrices, or NULL if it has none. */
static inline const Matrix *expert_gate(const Matrix matrices[EXPERT_MATRICES]) {
    return matrices[EXPERT_GATE].rows > 0 ? &matrices[EXPERT_GATE] : NULL;
}

#endif
