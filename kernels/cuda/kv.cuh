/* The KV cache in VRAM. A page is its tokens one after another, each as kv_export writes it, so a row is
 * contiguous and saving a session is a plain copy. */
#ifndef KERNELS_CUDA_KV_CUH
#define KERNELS_CUDA_KV_CUH

#include "kernels/cuda/bytes.cuh"

/* Up to this many page addresses are passed among a kernel's parameters (see Table). */
enum { NEAR_PAGES = 128 };

/* Says where the keys, or the values, lie within a token's bytes, and how they are encoded. */
struct KvPart {
    uint32_t bits, size, stored_size; /* a latent value is shorter than the row that it starts */
    uint32_t offset, head_bytes;
    bool direct;      /* rows are aligned runs of eight halves */
    uint32_t centres; /* the offset of a page's centres, or 0 if the rows have none */
};

struct KvLayout {
    KvPart keys, values;
    uint32_t heads, token_bytes;
};

/* The pages of a cache that one operation touches, from page number `first` on. */
struct KvPages {
    uint32_t first;
    Table<uint8_t *, NEAR_PAGES> addresses;

    __device__ uint8_t *token(const KvLayout &layout, uint32_t number) const {
        return addresses[number / KV_PAGE_TOKENS - first] + number % KV_PAGE_TOKENS * layout.token_bytes;
    }
};

/* The page of a calibrated cache that is kept in F16. */
struct FirstPage {
    uint8_t *page;
    KvLayout layout;
};

KvLayout cuda_kv_layout(const KvCache *cache);
KvPages cuda_kv_pages(Cuda *cuda, const KvCache *cache, uint32_t first_token, uint32_t end_token);
/* Undoes the values' rotation (see docs/reference/file-formats.md) in each run of `size` values. */
void cuda_unrotate_values(Cuda *cuda, Rows x, uint32_t size);
/* Prepares queries for a cache's rotated keys. */
void cuda_rotate_queries(Cuda *cuda, Rows to, Rows from, const KvCache *cache);
/* Returns no page for a cache that is not calibrated. */
FirstPage cuda_first_page(Cuda *cuda, const KvCache *cache);

/* These three decode eight values of a row from number `at` on: of 16 bits, of 8 bits, and of 2 to 4 bits. */
INLINE Octet load_kv_halves(const uint8_t *row, uint32_t at, uint32_t count) {
    Octet octet;
    UNROLL
    for (uint32_t i = 0; i < 8; i++)
        octet.at[i] = i < count ? half_value(load_16(row + 2 * (at + i))) : 0;
    return octet;
}

INLINE Octet load_kv_bytes(const KvPart &part, const uint8_t *row, uint32_t at) {
    float scale = half_value(load_16(row + at / KV_RUN * 2));
    Words<2> codes = load_words<8, 2>(row + part.stored_size / KV_RUN * 2 + at);
    Octet octet;
    UNROLL
    for (int i = 0; i < 8; i++)
        octet.at[i] = scale * signed_byte(codes[i / 4], i % 4);
    return octet;
}

INLINE Octet load_kv_levels(const KvPart &part, const uint8_t *row, uint32_t at, const Codebooks *codebooks) {
    float scale = half_value(load_16(row));
    uint32_t codes = 0;
    UNROLL
    for (uint32_t i = 0; i < 4; i++)
        codes |= i < part.bits ? load_8(row + 2 + at / 8 * part.bits + i) << 8 * i : 0;
    Octet octet;
    UNROLL
    for (uint32_t i = 0; i < 8; i++)
        octet.at[i] = scale * __ldg(codebooks->kv_levels[part.bits - 2] +
                                    (codes >> i * part.bits & ((1 << part.bits) - 1)));
    return octet;
}

/* Adds eight values of a centre, which are aligned, to those of a key. */
INLINE Octet add_kv_centre(Octet octet, const uint8_t *centre) {
    uint4 loaded = __ldg((const uint4 *)centre);
    const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
    UNROLL
    for (uint32_t i = 0; i < 8; i++)
        octet.at[i] += half_value(words[i / 2] >> i % 2 * 16);
    return octet;
}

#endif
