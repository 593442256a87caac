/* Turns the small, common cases of two operations into steps, and leaves the rest to their own kernels. */
#include "kernels/cuda/fused/chain.cuh"
#include "kernels/cuda/kv.cuh"

static void hold_part(Cuda *cuda, const KvLayout &layout, const KvPart &part, uint8_t *token, Buffer from) {
    cuda_hold_values(
        cuda, from.rows, layout.heads * part.size,
        StoreValue{rows_of(cuda, from), token + part.offset, layout.token_bytes, part.bits == 16});
}

static void kv_store(Device *device, const KvCache *cache, uint32_t position, Buffer keys, Buffer values) {
    Cuda *cuda = cuda_of(device);
    uint32_t place = position % KV_PAGE_TOKENS;
    size_t most_values = (size_t)keys.rows * cache->heads * max_u64(cache->key_size, cache->value_size);
    bool holds_floats = cache->type == KV_F16 || cache->type == KV_F32;
    if (!holds_floats || !fits_in_chain(cuda, most_values) || place + keys.rows > KV_PAGE_TOKENS)
        return cuda->plain_kv_store(device, cache, position, keys, values);
    KvLayout layout = cuda_kv_layout(cache);
    uint8_t *token =
        in_vram<uint8_t>(cuda, cache->pages[position / KV_PAGE_TOKENS]) + place * layout.token_bytes;
    hold_part(cuda, layout, layout.keys, token, keys);
    if (!cache->latent && cache->value_size > 0)
        hold_part(cuda, layout, layout.values, token, values);
}

static void gated_norm(Device *device, Buffer x, Buffer weight, float epsilon, Buffer gates, NormGate gate) {
    Cuda *cuda = cuda_of(device);
    if (weight.rows > 1 || !fits_in_chain(cuda, (size_t)x.rows * x.columns))
        return cuda->plain_gated_norm(device, x, weight, epsilon, gates, gate);
    GateValue gating = {rows_of(cuda, x), rows_of(cuda, gates), 1, gate != NORM_GATE_SIGMOID};
    if (gate == NORM_GATE_SILU_FIRST)
        cuda_hold_values(cuda, x.rows, x.columns, gating);
    device->ops->rms_norm(device, x, x, weight, epsilon);
    if (gate != NORM_GATE_SILU_FIRST)
        cuda_hold_values(cuda, x.rows, x.columns, gating);
}

void cuda_fill_layer_steps(Cuda *cuda) {
    cuda->plain_kv_store = cuda->device_ops.kv_store;
    cuda->device_ops.kv_store = kv_store;
    cuda->plain_gated_norm = cuda->recurrent_ops.gated_norm;
    cuda->recurrent_ops.gated_norm = gated_norm;
}
