/* Writes the caller's RoPE options into a model's config before the network is built from it. The model's
 * identity is a hash of that config, so sessions saved under other options are refused. */
#ifndef RUNTIME_LOAD_ROPE_OVERRIDES_H
#define RUNTIME_LOAD_ROPE_OVERRIDES_H

#include "runtime/builder/builder.h"
#include "runtime/offload.h"

bool rope_is_overridden(const offload_model_options *options);
Status rope_override_config(const offload_model_options *options, ModelSource *source);
/* Returns the context that the model can handle under these options, given the one that its config states. */
uint32_t rope_extended_context(const offload_model_options *options, const ModelSource *source,
                               uint32_t stated);

#endif
