/* What Qwen3-Next and its descendants share: Gated DeltaNet in most layers and gated attention in the others,
 * norms whose stored weights are offsets from 1, and a shared expert behind a sigmoid gate. */
#ifndef RUNTIME_MODELS_COMMON_QWEN_HYBRID_H
#define RUNTIME_MODELS_COMMON_QWEN_HYBRID_H

#include "runtime/layers/recurrent/delta_net.h"
#include "runtime/models/common/decoder.h"

Decoder qwen_hybrid_read(NetworkBuilder *builder, float rotated_share);
/* Sets the routed experts and the shared one, which a dense model lacks. */
void qwen_hybrid_read_experts(NetworkBuilder *builder, Decoder *decoder);
DeltaSpec qwen_hybrid_read_delta(NetworkBuilder *builder, const Decoder *decoder);
/* Whether the current layer has Gated DeltaNet. `other_kind` is what layer_types may call the rest, besides
 * "full_attention". */
bool qwen_hybrid_layer_is_linear(NetworkBuilder *builder, const char *other_kind);

#endif
