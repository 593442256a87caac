/* Decodes a token on the GPU without waiting for the host between layers: see kernels/gpu_graph.h.
 *
 * The steps run as ever, but the GPU only records their operations. A MoE layer cannot know its experts yet,
 * so it leaves a function, which is called for its choice while the GPU runs the recording. */
#ifndef RUNTIME_FORWARD_RECORDING_H
#define RUNTIME_FORWARD_RECORDING_H

#include "kernels/gpu_graph.h"
#include "runtime/forward/network.h"

/* A layer's own record starts with this, and lies in lasting scratch. */
struct RecordedLayer {
    RecordedLayer *next;
    /* Tells the cache of the layer's choice, and answers it if some experts are not in VRAM. */
    Status (*serve)(const RecordedLayer *layer, Pass *pass, const LayerPost *post);
};

/* Some consecutive steps of a network. */
typedef struct {
    uint32_t first, end;
} StepRange;

/* Returns the steps that a recording holds: those up to the end of the last layer, as far back as they are on
 * the GPU. */
StepRange recording_steps(const Network *network);
uint32_t recording_most_launches(const Network *network);

void recording_add_layer(Pass *pass, RecordedLayer *layer);
/* Records and runs the steps, and the preparations too if the steps are the first. If that cannot be done, or
 * the GPU gives up waiting for the host, it fails and sets pass->recording_lost. The pass may then be
 * repeated without recording. */
Status recording_run(Pass *pass, StepRange steps);

#endif
