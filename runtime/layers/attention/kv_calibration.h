/* Fits a rotated KV cache to its sequence. A quantised row's error grows with the row's norm, and much of a
 * key's norm is an offset that all tokens share. So the first page is kept in F16, and it tells what to take
 * off the later keys, and which of their channels matter to the queries.
 *
 * All of that follows from the sequence's first KV_PAGE_TOKENS tokens alone. So the cache's contents do not
 * depend on the size of chunks, and a sequence can still be truncated anywhere. */
#ifndef RUNTIME_LAYERS_ATTENTION_KV_CALIBRATION_H
#define RUNTIME_LAYERS_ATTENTION_KV_CALIBRATION_H

#include "runtime/layers/attention/kv_state.h"
#include "runtime/layers/attention/rope.h"

/* Gives the layer a calibration, which is a state of its own, if its cache is rotated and is read whole. Call
 * it after kv_layer_init. `rope` is what has rotated the keys, or NULL. */
void kv_layer_calibrate(KvLayer *kv, NetworkBuilder *builder, uint32_t query_heads, const Rope *rope);

/* Returns whether a layer with a state is a calibration. Older saved sessions lack those. Such a layer's
 * `restore` then gets NULL, and the sequence goes on without one. */
bool is_kv_calibration(const Layer *layer);

/* Returns the host scratch that kv_calibration_store needs. */
void *kv_calibration_room(const KvCalibration *calibration, Scratch *scratch);

/* Some consecutive tokens of one sequence. */
typedef struct {
    Buffer queries, keys, values;
} NewTokens;

/* Stores the tokens at the view's position, and completes the view's cache for attention. */
void kv_calibration_store(const KvCalibration *calibration, Device *device, const Sequence *sequence,
                          void *room, KvView *view, NewTokens tokens);

#endif
