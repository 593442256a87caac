/* The state of a layer that keeps every token's keys and values, in pages from the arena. */
#ifndef RUNTIME_LAYERS_KV_STATE_H
#define RUNTIME_LAYERS_KV_STATE_H

#include "runtime/builder.h"

/* Such a layer's own struct starts with this. */
typedef struct {
    Layer layer;
    KvCache shape; /* with no pages */
} KvLayer;

/* Sets everything but layer.forward. */
void kv_layer_init(KvLayer *kv, Builder *builder, uint32_t heads, uint32_t key_size, uint32_t value_size);
/* The cache of the pass's session, with room for the pass's tokens. */
KvCache kv_layer_cache(const KvLayer *kv, const Pass *pass);

#endif
