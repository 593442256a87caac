/* DeepSeek's sparse attention: an indexer with a key for every token chooses the tokens that latent attention
 * sees. In GLM's pooled form, it has a key for every run of tokens, and chooses runs. A layer without an
 * indexer goes by the last choice that was made. */
#ifndef RUNTIME_LAYERS_SPARSE_TOKEN_CHOICE_H
#define RUNTIME_LAYERS_SPARSE_TOKEN_CHOICE_H

#include "runtime/layers/attention/attend.h"
#include "runtime/layers/sparse/indexer.h"

/* What the layers of a model share. */
typedef struct TokenChoice TokenChoice;

/* `pool` is the number of tokens in a run, or 0 if keys are not pooled. */
TokenChoice *token_choice_create(NetworkBuilder *builder, const IndexerSpec *spec, uint32_t pool);
/* Returns the selector for the layer that is being built. */
const KeySelector *token_choice_selector(NetworkBuilder *builder, TokenChoice *choice);

#endif
