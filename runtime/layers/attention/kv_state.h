/* The state of a layer that keeps keys and values, in pages from the arena: every token's, or a window's. */
#ifndef RUNTIME_LAYERS_ATTENTION_KV_STATE_H
#define RUNTIME_LAYERS_ATTENTION_KV_STATE_H

#include "runtime/builder/builder.h"

enum { MAX_HEADS = 1024 }; /* in latent attention, compressed attention or an indexer */

typedef struct KvCalibration KvCalibration;

/* The struct of a layer that has a KV cache starts with this. */
typedef struct {
    Layer layer;
    KvCache shape;                    /* with no pages */
    uint32_t window;                  /* tokens that a query sees; 0 for all */
    uint32_t ratio;                   /* tokens for each cache entry; 1 unless the layer pools its keys */
    const KvCalibration *calibration; /* or NULL; see kv_calibration.h */
} KvLayer;

/* Sets everything but layer.forward. The shape's type is usually the builder's. */
void kv_layer_init(KvLayer *kv, NetworkBuilder *builder, KvCache shape, uint32_t window);

/* A sequence's cache, with room for its tokens of the pass. A window's cache does not start at token 0. */
typedef struct {
    KvCache cache;
    uint32_t position; /* of the first of those tokens, within the cache */
} KvView;

/* The scratch that a view needs. One view at a time may use it. */
typedef struct {
    DeviceMemory **list; /* the view's pages, in order */
    Buffer spare_pages;  /* a row each */
    void *calibration;   /* host memory */
} KvRoom;

KvRoom kv_layer_room(const KvLayer *kv, Scratch *scratch, uint32_t rows);
/* Returns the sequence's cache. For a windowed layer this assigns pages, so call it only once for each
 * sequence in a pass, and store all the sequence's tokens through that view. */
KvView kv_layer_view(const KvLayer *kv, KvRoom room, const Sequence *sequence);

#endif
