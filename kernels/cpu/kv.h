/* The layout of a KV page. Each head has its keys, transposed so that one vector holds many tokens'
 * scores (key_size x KV_PAGE_TOKENS), then its values (KV_PAGE_TOKENS x value_size, padded with zeros
 * to whole vectors), unless the cache is latent. table.h says where quantised rows keep their scales.
 * A scattered cache lays its keys out as it would values. */
#ifndef KERNELS_CPU_KV_H
#define KERNELS_CPU_KV_H

#include "kernels/cpu/state.h"

static inline size_t kv_key_bytes(const KvCache *cache) {
    return kv_row_bytes(kv_key_bits(cache->type), cache->key_size);
}

static inline size_t kv_padded_value_size(const KvCache *cache) {
    return round_up(cache->value_size, VALUE_PADDING);
}

static inline size_t kv_head_bytes(const KvCache *cache) {
    size_t value_bytes = kv_row_bytes(kv_value_bits(cache->type), kv_padded_value_size(cache));
    return KV_PAGE_TOKENS * (kv_key_bytes(cache) + (cache->latent ? 0 : value_bytes));
}

static inline uint8_t *kv_keys(const KvCache *cache, size_t page, size_t head) {
    return (uint8_t *)cache->pages[page] + head * kv_head_bytes(cache);
}

static inline uint8_t *kv_values(const KvCache *cache, size_t page, size_t head) {
    return kv_keys(cache, page, head) + KV_PAGE_TOKENS * kv_key_bytes(cache);
}

static inline const uint16_t *kv_centre(const KvCache *cache, size_t page, size_t head) {
    return (const uint16_t *)((uint8_t *)cache->pages[page] + kv_centres_offset(cache)) +
           head * cache->key_size;
}

static inline const float *kv_balance(const KvCache *cache, size_t head) {
    return (const float *)cache->balance + head * cache->key_size;
}

/* Returns a calibrated cache's first page as a cache of its own, which points into the other. */
static inline KvCache kv_first_page(const KvCache *cache) {
    KvCache first = kv_first_page_shape(cache);
    first.pages = &cache->first_page;
    return first;
}

/* Copies one head of the listed tokens, at most a page of them, to the start of head 0 of `to`. That cache
 * has the type and sizes of `from`, but is not scattered. */
void kv_gather(const Kernels *kernels, const KvCache *to, const KvCache *from, size_t head,
               const uint32_t *tokens, size_t count);

#endif
