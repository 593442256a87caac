/* A resident feed-forward layer: a dense model's own, or a shared expert. */
#ifndef RUNTIME_LAYERS_MLP_H
#define RUNTIME_LAYERS_MLP_H

#include "runtime/builder/builder.h"

typedef struct {
    const char *gate, *up, *down; /* the gate is NULL with ACTIVATION_RELU */
    const char *output_gate;      /* one row, whose sigmoid scales the output; NULL for none */
    const char *gate_up; /* in place of `gate` and `up`: one matrix, with the gate's rows first; or NULL */
} MlpNames;

extern const MlpNames dense_mlp_names, gated_shared_expert_names;

typedef struct {
    const MlpNames *names;
    uint32_t width;
    uint32_t inner_width; /* from the config; used only if the tensors do not show it */
    Activation activation;
} MlpSpec;

/* Reads SiTU's two caps from the config. */
Activation mlp_read_situ(NetworkBuilder *builder, const char *gate_cap_keys, const char *value_cap_keys);
const Layer *mlp_create(NetworkBuilder *builder, const MlpSpec *spec);

#endif
