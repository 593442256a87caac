/* Writes keys and values into pages. kernels/types/kv_types.c is the specification of the quantisers. */
#include "kernels/cuda/kv.cuh"

/* A smaller scale rounds to zero as a half, and its inverse may overflow. */
#define SMALLEST_SCALE 1e-30f

using RotatedRow = float[KV_MAX_ROTATED];

static KvPart describe_part(int bits, uint32_t size, uint32_t offset, uint32_t token_bytes) {
    uint32_t head_bytes = kv_row_bytes(bits, size);
    return {(uint32_t)bits,
            size,
            size,
            offset,
            head_bytes,
            bits == 16 && (head_bytes | offset | token_bytes) % 16 == 0,
            0};
}

KvLayout cuda_kv_layout(const KvCache *cache) {
    KvLayout layout = {{}, {}, cache->heads, (uint32_t)kv_token_bytes(cache)};
    layout.keys = describe_part(kv_key_bits(cache->type), cache->key_size, 0, layout.token_bytes);
    layout.values = describe_part(kv_value_bits(cache->type), cache->value_size,
                                  cache->heads * layout.keys.head_bytes, layout.token_bytes);
    if (cache->calibrated)
        layout.keys.centres = kv_centres_offset(cache);
    if (cache->latent) {
        layout.values = layout.keys;
        layout.values.size = cache->value_size;
    }
    return layout;
}

FirstPage cuda_first_page(Cuda *cuda, const KvCache *cache) {
    if (!cache->calibrated)
        return {};
    KvCache shape = kv_first_page_shape(cache);
    return {in_vram<uint8_t>(cuda, cache->first_page), cuda_kv_layout(&shape)};
}

static const float *balance_of(Cuda *cuda, const KvCache *cache) {
    return cache->calibrated ? in_vram<float>(cuda, (DeviceMemory *)cache->balance) : NULL;
}

KvPages cuda_kv_pages(Cuda *cuda, const KvCache *cache, uint32_t first_token, uint32_t end_token) {
    KvPages pages = {first_token / KV_PAGE_TOKENS, {}};
    size_t count = end_token > first_token ? divide_up(end_token, KV_PAGE_TOKENS) - pages.first : 0;
    for (size_t i = 0; i < count; i++)
        in_vram<uint8_t>(cuda, cache->pages[pages.first + i]);
    if (count > 0)
        pages.addresses.fill(cuda, (uint8_t *const *)cache->pages + pages.first, count);
    return pages;
}

static size_t kv_page_bytes(const KvCache *cache) {
    return KV_PAGE_TOKENS * kv_token_bytes(cache) + kv_centres_bytes(cache);
}

INLINE float flipped(float value, const uint32_t *signs, uint32_t i) {
    return signs[i / 32] >> i % 32 & 1 ? -value : value;
}

/* Has one warp write the Hadamard transform of a row to shared memory. Unless `signs` is NULL, it flips
 * those signs first. `from` may be that shared memory, if each lane wrote the values that it reads. */
INLINE float *rotate_row(const float *from, uint32_t size, const uint32_t *signs) {
    float *row = shared_memory<RotatedRow>();
    for (uint32_t i = lane_index(); i < size; i += WARP)
        row[i] = (signs ? flipped(from[i], signs, i) : from[i]) * (1 / sqrtf((float)size));
    __syncwarp();
    for (uint32_t span = 1; span < size; span *= 2) {
        for (uint32_t pair = lane_index(); pair < size / 2; pair += WARP) {
            uint32_t i = 2 * pair - (pair & (span - 1));
            float a = row[i];
            float b = row[i + span];
            row[i] = a + b;
            row[i + span] = a - b;
        }
        __syncwarp();
    }
    return row;
}

static __global__ void unrotate_values(Rows x, uint32_t size, const uint32_t *signs) {
    float *head = x[blockIdx.x] + blockIdx.y * size;
    const float *row = rotate_row(head, size, NULL);
    for (uint32_t i = lane_index(); i < size; i += WARP)
        head[i] = flipped(row[i], signs, i);
}

void cuda_unrotate_values(Cuda *cuda, Rows x, uint32_t size) {
    launch<unrotate_values>(cuda, {dim3(x.rows, x.columns / size), WARP, sizeof(RotatedRow)}, x, size,
                            cuda->codebooks->value_signs);
}

/* Each block is one warp, and takes one query head of one token. `balance` may be NULL. */
static __global__ void rotate_queries(Rows to, Rows from, uint32_t size, uint32_t group, const float *balance,
                                      const uint32_t *signs) {
    float *row = shared_memory<RotatedRow>();
    const float *query = from[blockIdx.x] + blockIdx.y * size;
    for (uint32_t i = lane_index(); i < size; i += WARP)
        row[i] = balance ? query[i] / balance[blockIdx.y / group * size + i] : query[i];
    rotate_row(row, size, signs);
    for (uint32_t i = lane_index(); i < size; i += WARP)
        to[blockIdx.x][blockIdx.y * size + i] = row[i];
}

void cuda_rotate_queries(Cuda *cuda, Rows to, Rows from, const KvCache *cache) {
    uint32_t heads = to.columns / cache->key_size;
    launch<rotate_queries>(cuda, {dim3(to.rows, heads), WARP, sizeof(RotatedRow)}, to, from, cache->key_size,
                           heads / cache->heads, balance_of(cuda, cache), cuda->codebooks->key_signs);
}

INLINE void store_half(uint8_t *halves, uint32_t index, float value) {
    ((half *)halves)[index] = __float2half_rn(value);
}

INLINE void store_bytes(uint8_t *row, const float *values, uint32_t size) {
    for (uint32_t i = lane_index(); i < size; i += KV_RUN) {
        float scale = warp_max(isnan(values[i]) ? INFINITY : fabsf(values[i])) / 127;
        scale += 0 * scale; /* This turns infinity into NaN. */
        row[size / KV_RUN * 2 + i] = scale > SMALLEST_SCALE ? __float2int_rn(values[i] * (1 / scale)) : 0;
        if (lane_index() == 0)
            store_half(row, i / KV_RUN, scale);
    }
}

INLINE uint32_t nearest_level(float value, const float *levels, uint32_t bits, float width) {
    uint32_t code = 0;
    for (uint32_t stride = 1u << (bits - 1); stride > 0; stride /= 2)
        code += value > width * ((levels[code + stride - 1] + levels[code + stride]) / 2) ? stride : 0;
    return code;
}

/* Tries sixteen widths for the levels, from 0.6 to 1.35 times the row's RMS, and returns the first that
 * fits best. Two lanes try each. */
INLINE float best_width(const float *values, const KvPart &part, const float *levels, float rms) {
    float width = rms * (float)(12 + lane_index() / 2) / 20;
    float agreement = 0;
    float squares = 0;
    for (uint32_t i = lane_index() % 2; i < part.size; i += 2) {
        float level = levels[nearest_level(values[i], levels, part.bits, width)];
        agreement += values[i] * level;
        squares += level * level;
    }
    agreement = warp_sum<2>(agreement);
    float fit = agreement * agreement / warp_sum<2>(squares);
    uint32_t best = __ballot_sync(ALL_LANES, fit == warp_max(fit));
    return __shfl_sync(ALL_LANES, width, __popc(~best & (best - 1)) % WARP);
}

INLINE void store_levels(uint8_t *row, const float *values, const KvPart &part, const float *levels) {
    float squares = 0;
    float agreement = 0;
    for (uint32_t i = lane_index(); i < part.size; i += WARP)
        squares += values[i] * values[i];
    squares = warp_sum(squares);
    bool usable = isfinite(squares) && squares >= SMALLEST_SCALE;
    float width = best_width(values, part, levels, sqrtf(squares / (float)part.size));
    for (uint32_t first = 8 * lane_index(); first < part.size; first += 8 * WARP) {
        uint32_t codes = 0;
        KEEP_LOOP
        for (uint32_t i = 0; i < 8 && usable; i++) {
            uint32_t code = nearest_level(values[first + i], levels, part.bits, width);
            agreement += values[first + i] * levels[code];
            codes |= code << i * part.bits;
        }
        for (uint32_t i = 0; i < part.bits; i++)
            row[2 + first / 8 * part.bits + i] = codes >> 8 * i;
    }
    agreement = warp_sum(agreement);
    if (lane_index() == 0)
        store_half(row, 0, usable ? squares / agreement : 0 * squares);
}

struct Store {
    KvLayout layout;
    Rows keys, values;
    uint32_t position;
    const Codebooks *codebooks;
    KvPages pages;
    FirstPage first;
    const float *balance;
};

/* Has one warp write to shared memory what is quantised of a key beyond a calibrated cache's first page. */
INLINE const float *centre_key(const Store &store, const float *key, uint32_t token) {
    const KvPart &part = store.layout.keys;
    float *row = shared_memory<RotatedRow>();
    for (uint32_t i = lane_index(); i < part.size; i += WARP)
        row[i] = key[i] * store.balance[blockIdx.y * part.size + i];
    rotate_row(row, part.size, store.codebooks->key_signs);
    const uint8_t *page = store.pages.token(store.layout, token - token % KV_PAGE_TOKENS);
    for (uint32_t i = lane_index(); i < part.size; i += WARP)
        row[i] -= half_value(load_16(page + part.centres + 2 * (blockIdx.y * part.size + i)));
    __syncwarp();
    return row;
}

INLINE void store_on_first_page(const FirstPage &first, const KvPart &part, uint32_t token,
                                const float *values) {
    uint8_t *row = first.page + token * first.layout.token_bytes + part.offset + blockIdx.y * part.head_bytes;
    for (uint32_t i = lane_index(); i < part.size; i += WARP)
        store_half(row, i, values[i]);
}

/* Each block is one warp, and stores the key or the value of one head of one token. */
static __global__ void store_rows(const __grid_constant__ Store store) {
    bool is_key = blockIdx.z == 0;
    const KvPart &part = is_key ? store.layout.keys : store.layout.values;
    const float *values = (is_key ? store.keys : store.values)[blockIdx.x] + blockIdx.y * part.size;
    uint32_t token = store.position + blockIdx.x;
    uint8_t *row = store.pages.token(store.layout, token) + part.offset + blockIdx.y * part.head_bytes;
    if (part.bits < 8) {
        const uint32_t *signs = is_key ? store.codebooks->key_signs : store.codebooks->value_signs;
        bool early = token < KV_PAGE_TOKENS;
        const float *rotated =
            part.centres && !early ? centre_key(store, values, token) : rotate_row(values, part.size, signs);
        store_levels(row, rotated, part, store.codebooks->kv_levels[part.bits - 2]);
        if (store.first.page && early)
            store_on_first_page(store.first, is_key ? store.first.layout.keys : store.first.layout.values,
                                token, is_key ? values : rotated);
    } else if (part.bits == 8) {
        store_bytes(row, values, part.size);
    } else {
        for (uint32_t i = lane_index(); i < part.size; i += WARP) {
            if (part.bits == 16)
                store_half(row, i, values[i]);
            else
                ((float *)row)[i] = values[i];
        }
    }
}

static void kv_store(Device *device, const KvCache *cache, uint32_t position, Buffer keys, Buffer values) {
    Cuda *cuda = cuda_of(device);
    bool has_values = !cache->latent && cache->value_size > 0;
    Store store = {cuda_kv_layout(cache),
                   rows_of(cuda, keys),
                   has_values ? rows_of(cuda, values) : Rows{},
                   position,
                   cuda->codebooks,
                   cuda_kv_pages(cuda, cache, position, position + keys.rows),
                   cuda_first_page(cuda, cache),
                   balance_of(cuda, cache)};
    launch<store_rows>(cuda, {dim3(keys.rows, cache->heads, has_values ? 2 : 1), WARP, sizeof(RotatedRow)},
                       store);
}

/* Calls copy(VRAM address, offset on the host, bytes) for each page's share of the tokens, and waits. */
template <class Copy>
static void copy_tokens(Device *device, const KvCache *cache, uint32_t first, uint32_t count, Copy copy) {
    size_t bytes = kv_token_bytes(cache);
    for (size_t token = first, end; token < first + count; token = end) {
        end = min_u64(round_up(token + 1, KV_PAGE_TOKENS), first + count);
        char *page = (char *)cache->pages[token / KV_PAGE_TOKENS];
        copy((DeviceMemory *)(page + token % KV_PAGE_TOKENS * bytes), (token - first) * bytes,
             (end - token) * bytes);
    }
    device->ops->wait(device);
}

static void kv_export(Device *device, const KvCache *cache, uint32_t first, uint32_t count, void *to) {
    Gpu *gpu = &cuda_of(device)->gpu;
    copy_tokens(device, cache, first, count, [=](DeviceMemory *tokens, size_t offset, size_t bytes) {
        gpu->ops->copy_out(gpu, GPU_COMPUTE, (char *)to + offset, tokens, bytes);
    });
}

static void kv_import(Device *device, const KvCache *cache, uint32_t first, uint32_t count,
                      const void *from) {
    Gpu *gpu = &cuda_of(device)->gpu;
    copy_tokens(device, cache, first, count, [=](DeviceMemory *tokens, size_t offset, size_t bytes) {
        gpu->ops->copy_in(gpu, GPU_COMPUTE, tokens, (const char *)from + offset, bytes);
    });
}

void cuda_fill_kv(DeviceOps *ops) {
    ops->kv_page_bytes = kv_page_bytes;
    ops->kv_store = kv_store;
    ops->kv_export = kv_export;
    ops->kv_import = kv_import;
}
