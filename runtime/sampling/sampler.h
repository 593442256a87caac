/* Chooses the next token from its logits. It allocates only when it is created. */
#ifndef RUNTIME_SAMPLING_SAMPLER_H
#define RUNTIME_SAMPLING_SAMPLER_H

#include "runtime/text/generation_config.h"

/* `generation` must outlive the sampler. */
Status sampler_create(uint32_t vocab_size, const Generation *generation, const offload_sampling *settings,
                      offload_sampler **out);
size_t sampler_bytes(uint32_t vocab_size);
/* Samples as offload_sampler_sample does, with the biases added first. Their tokens must be in the
 * vocabulary. */
int32_t sampler_sample_biased(offload_sampler *sampler, const float *logits, const offload_logit_bias *biases,
                              size_t bias_count);
/* Writes a draft of at most `capacity` tokens that the sampler's grammar forces after the last sample, and
 * returns their number. The turn must have been given that sample. Their text is certain, but the model may
 * divide it into other tokens. Later samples do not depend on whether this was called. */
uint32_t sampler_forced_tokens(const offload_sampler *sampler, int32_t *tokens, uint32_t capacity);

#endif
