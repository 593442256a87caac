/* The part of kv_state.h that serves windowed layers. */
#ifndef RUNTIME_LAYERS_ATTENTION_KV_WINDOW_H
#define RUNTIME_LAYERS_ATTENTION_KV_WINDOW_H

#include "runtime/layers/attention/kv_state.h"

extern const StateKind window_state_kind;

KvRoom window_room(const KvLayer *kv, Scratch *scratch, uint32_t rows);
KvView window_view(const KvLayer *kv, KvRoom room, const Sequence *sequence);

#endif
