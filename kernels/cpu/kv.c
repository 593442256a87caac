/* Moves keys and values into and out of pages. */
#include "kernels/cpu/kv.h"

#include <string.h>

#include "kernels/types/blocks.h"

static size_t kv_page_bytes(const KvCache *cache) {
    return cache->heads * kv_head_bytes(cache) + kv_centres_bytes(cache);
}

/* Where one key or value lies in its page. It has `scale_count` f16 scales, and `count` units of data. A unit
 * is an f16 value, an f32 value or a 32-bit word of codes. */
typedef struct {
    uint8_t *scales, *units;
    size_t scale_count, count, unit_bytes;
    size_t step; /* the distance to the next scale or unit: 1, or KV_PAGE_TOKENS where rows are transposed */
} KvPlace;

static KvPlace find_row(uint8_t *rows, int bits, size_t size, size_t token, bool transposed) {
    size_t unit_bytes = bits == 16 ? 2 : 4;
    size_t count = kv_code_bytes(bits, size) / unit_bytes;
    size_t scale_count = kv_scale_count(bits, size);
    size_t slot = token % KV_PAGE_TOKENS;
    size_t scales_before = transposed && scale_count > 0 ? slot : slot * scale_count;
    return (KvPlace){.scales = rows + kv_scales_offset(bits, size) + scales_before * sizeof(uint16_t),
                     .units = rows + (transposed ? slot : slot * count) * unit_bytes,
                     .scale_count = scale_count,
                     .count = count,
                     .unit_bytes = unit_bytes,
                     .step = transposed ? KV_PAGE_TOKENS : 1};
}

static KvPlace find_key(const KvCache *cache, size_t token, size_t head) {
    return find_row(kv_keys(cache, token / KV_PAGE_TOKENS, head), kv_key_bits(cache->type), cache->key_size,
                    token, !cache->scattered);
}

/* The `count` of the result does not include the value's padding. */
static KvPlace find_value(const KvCache *cache, size_t token, size_t head) {
    int bits = kv_value_bits(cache->type);
    KvPlace place = find_row(kv_values(cache, token / KV_PAGE_TOKENS, head), bits,
                             kv_padded_value_size(cache), token, false);
    if (!kv_is_quantised(cache->type))
        place.count = cache->value_size;
    return place;
}

/* A strided copy. The steps are counted in units, which have 2 or 4 bytes. */
static inline void copy_units(uint8_t *to, size_t to_step, const uint8_t *from, size_t from_step,
                              size_t count, size_t unit_bytes) {
    if (to_step == 1 && from_step == 1) {
        memcpy(to, from, count * unit_bytes);
    } else if (unit_bytes == 4) {
        for (size_t i = 0; i < count; i++)
            memcpy(to + 4 * i * to_step, from + 4 * i * from_step, 4);
    } else {
        for (size_t i = 0; i < count; i++)
            memcpy(to + 2 * i * to_step, from + 2 * i * from_step, 2);
    }
}

static inline void put_row(KvPlace place, const uint8_t *row) {
    if (place.scale_count > 0)
        copy_units(place.scales, place.step, row, 1, place.scale_count, sizeof(uint16_t));
    copy_units(place.units, place.step, row + place.scale_count * sizeof(uint16_t), 1, place.count,
               place.unit_bytes);
}

static void get_row(uint8_t *row, KvPlace place) {
    copy_units(row, 1, place.scales, place.step, place.scale_count, sizeof(uint16_t));
    copy_units(row + place.scale_count * sizeof(uint16_t), 1, place.units, place.step, place.count,
               place.unit_bytes);
}

static void pad_value(const KvCache *cache, KvPlace place) {
    memset(place.units + place.count * place.unit_bytes, 0,
           (kv_padded_value_size(cache) - cache->value_size) * place.unit_bytes);
}

/* Stores a value that is already encoded in the cache's type. */
static void put_value(const KvCache *cache, size_t token, size_t head, const void *value) {
    KvPlace place = find_value(cache, token, head);
    put_row(place, value);
    pad_value(cache, place);
}

/* Encodes a row in the cache's type. Returns `room`, or `values` itself if the type is f32. */
static const void *encode_row(const Kernels *kernels, uint16_t room[MAX_HEAD_SIZE], const float *values,
                              int bits, size_t size, const uint32_t *signs) {
    if (bits == 32)
        return values;
    if (bits == 16) {
        kernels->to_halves(room, values, size);
    } else if (bits == 8) {
        kv_quantise_row((uint8_t *)room, values, bits, size, NULL);
    } else {
        float rotated[KV_MAX_ROTATED];
        memcpy(rotated, values, size * sizeof *values);
        kernels->hadamard(rotated, signs, size, false);
        kv_quantise_row((uint8_t *)room, rotated, bits, size, kernels->fit_levels);
    }
    return room;
}

/* Encodes a key that lies beyond the first page of a calibrated cache. */
static const void *encode_centred_key(const Kernels *kernels, uint16_t room[MAX_HEAD_SIZE], const float *key,
                                      const KvCache *cache, size_t token, size_t head) {
    const float *balance = kv_balance(cache, head);
    const uint16_t *centre = kv_centre(cache, token / KV_PAGE_TOKENS, head);
    float row[KV_MAX_ROTATED];
    for (size_t i = 0; i < cache->key_size; i++)
        row[i] = key[i] * balance[i];
    kernels->hadamard(row, kv_key_signs, cache->key_size, false);
    for (size_t i = 0; i < cache->key_size; i++)
        row[i] -= float_from_half(centre[i]);
    kv_quantise_row((uint8_t *)room, row, kv_key_bits(cache->type), cache->key_size, kernels->fit_levels);
    return room;
}

static void store_on_first_page(const Kernels *kernels, const KvCache *cache, size_t token, size_t head,
                                const float *key, const float *value) {
    KvCache first = kv_first_page(cache);
    uint16_t halves[KV_MAX_ROTATED];
    kernels->to_halves(halves, key, cache->key_size);
    put_row(find_key(&first, token, head), (const uint8_t *)halves);
    float rotated[KV_MAX_ROTATED];
    memcpy(rotated, value, cache->value_size * sizeof *value);
    kernels->hadamard(rotated, kv_value_signs, cache->value_size, false);
    kernels->to_halves(halves, rotated, cache->value_size);
    put_value(&first, token, head, halves);
}

typedef struct {
    const Kernels *kernels;
    const KvCache *cache;
    size_t position;
    Buffer keys, values;
} StoreJob;

/* Stores the tokens of one page. They share cache lines, so they are not divided among threads. */
static void store_page(const void *context, size_t piece, uint32_t thread) {
    (void)thread;
    const StoreJob *job = context;
    const KvCache *cache = job->cache;
    size_t start = (job->position / KV_PAGE_TOKENS + piece) * KV_PAGE_TOKENS;
    size_t end = min_u64(start + KV_PAGE_TOKENS, job->position + job->keys.rows);
    for (size_t head = 0; head < cache->heads; head++) {
        for (size_t token = max_u64(start, job->position); token < end; token++) {
            const float *key = buffer_row(job->keys, token - job->position) + head * cache->key_size;
            uint16_t room[MAX_HEAD_SIZE];
            if (cache->calibrated && start > 0)
                put_row(find_key(cache, token, head),
                        encode_centred_key(job->kernels, room, key, cache, token, head));
            else
                put_row(find_key(cache, token, head),
                        encode_row(job->kernels, room, key, kv_key_bits(cache->type), cache->key_size,
                                   kv_key_signs));
            if (cache->latent)
                continue;
            const float *value = buffer_row(job->values, token - job->position) + head * cache->value_size;
            put_value(cache, token, head,
                      encode_row(job->kernels, room, value, kv_value_bits(cache->type), cache->value_size,
                                 kv_value_signs));
            if (cache->calibrated && start == 0)
                store_on_first_page(job->kernels, cache, token, head, key, value);
        }
    }
}

static void kv_store(Device *device, const KvCache *cache, uint32_t position, Buffer keys, Buffer values) {
    StoreJob job = {.kernels = &cpu_of(device)->kernels,
                    .cache = cache,
                    .position = position,
                    .keys = keys,
                    .values = values};
    cpu_run(cpu_of(device), store_page, &job,
            divide_up(position % KV_PAGE_TOKENS + keys.rows, KV_PAGE_TOKENS));
}

/* These two return byte offsets in the layout that kv_export writes. */
static size_t exported_key(const KvCache *cache, size_t token, size_t head) {
    return token * kv_token_bytes(cache) + head * kv_key_bytes(cache);
}

static size_t exported_value(const KvCache *cache, size_t token, size_t head) {
    return exported_key(cache, token, cache->heads) +
           head * kv_row_bytes(kv_value_bits(cache->type), cache->value_size);
}

static void kv_export(Device *device, const KvCache *cache, uint32_t first, uint32_t count, void *to) {
    (void)device;
    uint8_t *bytes = to;
    for (size_t i = 0; i < count; i++) {
        for (size_t head = 0; head < cache->heads; head++) {
            get_row(bytes + exported_key(cache, i, head), find_key(cache, first + i, head));
            if (!cache->latent)
                get_row(bytes + exported_value(cache, i, head), find_value(cache, first + i, head));
        }
    }
}

static void kv_import(Device *device, const KvCache *cache, uint32_t first, uint32_t count,
                      const void *from) {
    (void)device;
    const uint8_t *bytes = from;
    for (size_t i = 0; i < count; i++) {
        for (size_t head = 0; head < cache->heads; head++) {
            put_row(find_key(cache, first + i, head), bytes + exported_key(cache, i, head));
            if (!cache->latent)
                put_value(cache, first + i, head, bytes + exported_value(cache, i, head));
        }
    }
}

static void copy_row(KvPlace to, KvPlace from) {
    copy_units(to.scales, to.step, from.scales, from.step, to.scale_count, sizeof(uint16_t));
    copy_units(to.units, to.step, from.units, from.step, to.count, to.unit_bytes);
}

void kv_gather(const Kernels *kernels, const KvCache *to, const KvCache *from, size_t head,
               const uint32_t *tokens, size_t count) {
    const void *keys[KV_PAGE_TOKENS];
    bool plain_rows = from->scattered && !kv_is_quantised(from->type);
    for (size_t i = 0; i < count; i++) {
        KvPlace key = find_key(from, tokens[i], head);
        keys[i] = key.units;
        if (!plain_rows)
            copy_row(find_key(to, i, 0), key);
        if (from->latent)
            continue;
        KvPlace value = find_value(to, i, 0);
        copy_row(value, find_value(from, tokens[i], head));
        pad_value(to, value);
    }
    if (plain_rows)
        kernels->transpose_keys(kv_keys(to, 0, 0), keys, count, from->key_size, from->type);
}

void cpu_fill_kv(DeviceOps *ops) {
    ops->kv_page_bytes = kv_page_bytes;
    ops->kv_store = kv_store;
    ops->kv_export = kv_export;
    ops->kv_import = kv_import;
}
