/* Moves keys and values into and out of pages. */
#include "kernels/cpu/kv.h"

#include <string.h>

static size_t kv_page_bytes(const KvCache *cache) {
    return cache->heads * kv_head_bytes(cache);
}

static uint8_t *token_key(const KvCache *cache, size_t token, size_t head) {
    return kv_keys(cache, token / KV_PAGE_TOKENS, head) + token % KV_PAGE_TOKENS * kv_element_bytes(cache);
}

static uint8_t *token_value(const KvCache *cache, size_t token, size_t head) {
    return kv_values(cache, token / KV_PAGE_TOKENS, head) +
           token % KV_PAGE_TOKENS * kv_padded_value_size(cache) * kv_element_bytes(cache);
}

/* Steps are in elements. */
static void copy_key(const KvCache *cache, uint8_t *to, size_t to_step, const uint8_t *from,
                     size_t from_step) {
    size_t count = cache->key_size;
    if (cache->type == KV_F32) {
        for (size_t i = 0; i < count; i++)
            memcpy(to + 4 * i * to_step, from + 4 * i * from_step, 4);
    } else {
        for (size_t i = 0; i < count; i++)
            memcpy(to + 2 * i * to_step, from + 2 * i * from_step, 2);
    }
}

/* The key and value are in the cache's type. */
static void put_token(const KvCache *cache, size_t token, size_t head, const void *key, const void *value) {
    size_t element = kv_element_bytes(cache), used = cache->value_size * element;
    uint8_t *to = token_value(cache, token, head);
    copy_key(cache, token_key(cache, token, head), KV_PAGE_TOKENS, key, 1);
    memcpy(to, value, used);
    memset(to + used, 0, kv_padded_value_size(cache) * element - used);
}

typedef struct {
    const Kernels *kernels;
    const KvCache *cache;
    size_t position;
    Buffer keys, values;
} StoreJob;

/* A piece is a page: its tokens share cache lines. */
static void store_page(const void *context, size_t piece, uint32_t thread) {
    (void)thread;
    const StoreJob *job = context;
    const KvCache *cache = job->cache;
    size_t start = (job->position / KV_PAGE_TOKENS + piece) * KV_PAGE_TOKENS;
    size_t end = min_u64(start + KV_PAGE_TOKENS, job->position + job->keys.rows);
    for (size_t head = 0; head < cache->heads; head++) {
        for (size_t token = max_u64(start, job->position); token < end; token++) {
            const float *key = buffer_row(job->keys, token - job->position) + head * cache->key_size;
            const float *value = buffer_row(job->values, token - job->position) + head * cache->value_size;
            if (cache->type == KV_F32) {
                put_token(cache, token, head, key, value);
                continue;
            }
            uint16_t half_key[MAX_HEAD_SIZE], half_value[MAX_HEAD_SIZE];
            job->kernels->to_halves(half_key, key, cache->key_size);
            job->kernels->to_halves(half_value, value, cache->value_size);
            put_token(cache, token, head, half_key, half_value);
        }
    }
}

static void kv_store(Device *device, const KvCache *cache, uint32_t position, Buffer keys, Buffer values) {
    StoreJob job = {&cpu_of(device)->kernels, cache, position, keys, values};
    cpu_run(cpu_of(device), store_page, &job,
            divide_up(position % KV_PAGE_TOKENS + keys.rows, KV_PAGE_TOKENS));
}

static size_t exported_key(const KvCache *cache, size_t token, size_t head) {
    return token * kv_token_bytes(cache) + head * cache->key_size * kv_element_bytes(cache);
}

static size_t exported_value(const KvCache *cache, size_t token, size_t head) {
    return exported_key(cache, token, cache->heads) + head * cache->value_size * kv_element_bytes(cache);
}

static void kv_export(Device *device, const KvCache *cache, uint32_t tokens, void *to) {
    (void)device;
    uint8_t *bytes = to;
    for (size_t token = 0; token < tokens; token++) {
        for (size_t head = 0; head < cache->heads; head++) {
            copy_key(cache, bytes + exported_key(cache, token, head), 1, token_key(cache, token, head),
                     KV_PAGE_TOKENS);
            memcpy(bytes + exported_value(cache, token, head), token_value(cache, token, head),
                   cache->value_size * kv_element_bytes(cache));
        }
    }
}

static void kv_import(Device *device, const KvCache *cache, uint32_t tokens, const void *from) {
    (void)device;
    const uint8_t *bytes = from;
    for (size_t token = 0; token < tokens; token++)
        for (size_t head = 0; head < cache->heads; head++)
            put_token(cache, token, head, bytes + exported_key(cache, token, head),
                      bytes + exported_value(cache, token, head));
}

void cpu_fill_kv(DeviceOps *ops) {
    ops->kv_page_bytes = kv_page_bytes;
    ops->kv_store = kv_store;
    ops->kv_export = kv_export;
    ops->kv_import = kv_import;
}
