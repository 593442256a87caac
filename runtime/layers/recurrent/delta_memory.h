/* The part that Gated DeltaNet, Kimi Delta Attention and Mamba-2 share: a matrix of memory for each head,
 * kept by a DeltaRule, whose answers are normalised, gated and projected. */
#ifndef RUNTIME_LAYERS_RECURRENT_DELTA_MEMORY_H
#define RUNTIME_LAYERS_RECURRENT_DELTA_MEMORY_H

#include "kernels/recurrent.h"
#include "runtime/layers/linear.h"
#include "runtime/layers/recurrent/recurrent_state.h"

typedef struct {
    uint32_t width;
    uint32_t key_heads, value_heads, key_size, value_size;
    uint32_t taps;       /* of the convolutions */
    bool tiled;          /* as in DeltaRule */
    float lower_bound;   /* likewise */
    bool state_space;    /* likewise */
    bool full_rank_gate; /* of Kimi Delta Attention: one projection makes the gates, not two */
    NormGate gate;
    float norm_epsilon;
} DeltaSpec;

typedef struct {
    const char *rates, *decay_bias, *norm, *output;
    const char *skips; /* only for Mamba-2 */
} DeltaNames;

typedef struct {
    DeltaSpec spec;
    RecurrentState states;
    Buffer rates, decay_bias, skips, norm;
    Linear output;
} DeltaMemory;

/* The first five are as in DeltaRule. `gates` has an entry for each value, for the gated norm. */
typedef struct {
    Buffer queries, keys, values, strengths, decays, gates;
} DeltaInputs;

/* `memory` lies in memory from builder_allocate. A head has one decay, or key_size. */
void delta_memory_init(DeltaMemory *memory, NetworkBuilder *builder, const DeltaSpec *spec,
                       const DeltaNames *names, uint32_t decays_per_head);
/* Runs all of the pass's sequences. `answers` is room for as many values as the inputs have. */
void delta_memory_apply(const DeltaMemory *memory, Pass *pass, const DeltaInputs *inputs,
                        const Operand *answers, Buffer out);
void delta_memory_measure(Scratch *scratch, const DeltaInputs *inputs);

#endif
