/* What a model's files say about generating with it: how to sample, and which tokens end a text. */
#ifndef RUNTIME_TEXT_GENERATION_CONFIG_H
#define RUNTIME_TEXT_GENERATION_CONFIG_H

#include "formats/source.h"
#include "runtime/offload.h"

enum { MAX_END_TOKENS = 64 };

typedef struct {
    offload_sampling sampling;
    int32_t ends[MAX_END_TOKENS];
    uint32_t end_count;
} Generation;

/* Reads the sampling defaults and the end tokens. If `vocab` is NULL, the end tokens come from the config. */
Status generation_read(const ModelSource *source, const offload_vocab *vocab, uint32_t vocab_size,
                       Generation *generation);
bool generation_is_end(const Generation *generation, int32_t token);

#endif
