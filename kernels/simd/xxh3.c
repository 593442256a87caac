/* XXH3's loop over whole blocks, for weights that a product has just read. The library's own takes twice as
 * long there: it is not unrolled, and it leaves the memory idle. */
#include "kernels/simd/vector.h"

enum { STRIPE_BYTES = 64, STRIPES = XXH3_BLOCK_BYTES / STRIPE_BYTES, PARTS = STRIPE_BYTES / VECTOR_BYTES };
enum { SECRET_STEP = 8, SCRAMBLE_SECRET = 128, STRIPES_PER_PREFETCH = 8 };

#define SCRAMBLE_PRIME 0x9E3779B1u

INLINE Longs longs_load(const void *from) {
    return (Longs)words_load(from);
}

INLINE Longs add_block(Longs sums, const uint8_t *data, const uint8_t *secret) {
    Longs plain = {0}, products = {0};
    UNROLL
    for (size_t stripe = 0; stripe < STRIPES; stripe++) {
        Longs values = longs_load(data + stripe * STRIPE_BYTES);
        Longs keyed = values ^ longs_load(secret + stripe * SECRET_STEP);
        plain += values;
        products += longs_multiply_low(keyed, keyed >> 32);
        PIN(plain);
        PIN(products);
    }
    /* Each value belongs to its neighbour's sum, so one swap serves the whole block. */
    return sums + products + longs_swap_neighbours(plain);
}

INLINE Longs scramble(Longs sums, const uint8_t *secret) {
    Longs keyed = sums ^ sums >> 47 ^ longs_load(secret + SCRAMBLE_SECRET);
    Longs prime = (Longs)words_splat(SCRAMBLE_PRIME);
    return longs_multiply_low(keyed, prime) + (longs_multiply_low(keyed >> 32, prime) << 32);
}

static void hash_blocks(uint64_t accumulators[8], const uint8_t *secret, const uint8_t *data, size_t blocks) {
    Longs sums[PARTS];
    memcpy(sums, accumulators, sizeof sums);
    /* The product's own prefetches have reached this far. */
    size_t ahead = blocks * XXH3_BLOCK_BYTES + STREAM_AHEAD;
    for (size_t block = 0; block < blocks; block++) {
        UNROLL
        for (int i = 0; i < STRIPES / STRIPES_PER_PREFETCH; i++, ahead += CACHE_LINE)
            prefetch_far(data, ahead);
        UNROLL
        for (size_t part = 0; part < PARTS; part++) {
            const uint8_t *own_secret = secret + part * VECTOR_BYTES;
            const uint8_t *own_data = data + block * XXH3_BLOCK_BYTES + part * VECTOR_BYTES;
            sums[part] = scramble(add_block(sums[part], own_data, own_secret), own_secret);
        }
    }
    memcpy(accumulators, sums, sizeof sums);
}

void LEVEL_NAME(fill_xxh3)(Kernels *kernels) {
    kernels->hash_blocks = hash_blocks;
}
