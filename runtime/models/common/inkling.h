/* The parts of Inkling-2 that its formats store in different ways: what reads the stream, and the experts. */
#ifndef RUNTIME_MODELS_COMMON_INKLING_H
#define RUNTIME_MODELS_COMMON_INKLING_H

#include "runtime/layers/block_residuals.h"
#include "runtime/layers/relative_attention.h"
#include "runtime/models/common/decoder.h"

/* The norms of blocks and messages have this epsilon whatever the config says. */
#define INKLING_MIX_EPSILON 1e-6f

enum { INPUT_OF_EXPERTS = ATTENTION_INPUTS, INKLING_INPUTS };

/* Each turns rows of the stream into one of a layer's inputs. */
typedef struct {
    const Layer *of_input[INKLING_INPUTS];
} InklingReaders;

/* What a layer's first run leaves for its later ones. */
typedef struct {
    InklingReaders later_readers;
    const Layer *experts;
    WeightsMark end;
} InklingFirstRun;

/* A Decoder's `family` points at this. */
typedef struct {
    BlockSpec blocks;
    uint32_t core_start, core_end; /* the looped layers, of which there may be none */
    uint32_t loops, gate_rank;
    BlockRange core, previous_core; /* their blocks in this loop, and in the one before */
    InklingFirstRun first_runs[MAX_LAYERS];
} Inkling;

/* Creates the current layer's readers for its first run. In the core, it also creates those for later loops.
 */
void inkling_create_readers(NetworkBuilder *builder, const Decoder *decoder, bool slides,
                            InklingReaders *first, InklingReaders *later);
const Layer *inkling_create_head_reader(NetworkBuilder *builder, const Decoder *decoder);
/* Sets the names of the current layer's experts and routing bias. */
void inkling_find_experts(NetworkBuilder *builder, MoeSpec *moe);

#endif
