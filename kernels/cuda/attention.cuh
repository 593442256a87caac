/* What the attention kernel is given. Ordinary attention is the case of one set whose entries are tokens. */
#ifndef KERNELS_CUDA_ATTENTION_CUH
#define KERNELS_CUDA_ATTENTION_CUH

#include "kernels/cuda/kv.cuh"

/* What one token sees of a set, as a list: `chosen_count` entries in chosen blocks, then a run from `first`
 * on. */
struct Sight {
    uint32_t chosen_count, first, count;
};

struct Entries {
    uint32_t ratio, window, block, dropped;
    Rows chosen;
    KvPages pages;

    __host__ __device__ Sight sight(uint32_t position) const {
        uint32_t visible = (position + 1) / ratio;
        if (chosen.values && visible / block > chosen.columns)
            return {chosen.columns * block, visible - visible % block,
                    chosen.columns * block + visible % block};
        uint32_t count = window && window < visible ? window : visible;
        return {0, visible - count - dropped, count};
    }
};

/* A row is one query head of one token. A KV head's rows, token by token, form runs, which are cut into
 * tiles: one run for all tokens, or one for each where they choose their own entries. */
struct Attention {
    Rows out, queries;
    KvLayout layout;
    uint32_t position, group, run_rows, set_count;
    float scale;
    const float *sinks;
    const Codebooks *books;
    /* Where the entries are cut into several parts: for each part and row, the weighted values, the highest
     * score and the sum of the weights. */
    float *partials;
    Entries sets[MAX_KEY_SETS];
};

/* Its partial results take no more than the first half of the scratch. */
void cuda_run_attention(Cuda *cuda, Attention &attention);

#endif
