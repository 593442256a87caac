/* The arguments of the attention kernel. It attends to one or two sets of cache entries. Ordinary
 * attention is the case of one set whose entries are tokens. */
#ifndef KERNELS_CUDA_ATTENTION_CUH
#define KERNELS_CUDA_ATTENTION_CUH

#include "kernels/cuda/kv.cuh"

/* The entries of a set that one token attends to, as a list of `count`: first `chosen_count` entries in
 * the blocks that it chose, and then consecutive entries from number `first` on. */
struct VisibleEntries {
    uint32_t chosen_count, first, count;
};

/* A KeySet (kernels/sparse.h), as kernels see it. */
struct Entries {
    uint32_t ratio, window, block, dropped;
    Rows chosen;
    KvPages pages;
    bool keeps_newest_block, by_head;

    __host__ __device__ VisibleEntries visible_at(uint32_t position) const {
        uint32_t visible = (position + 1) / ratio;
        if (chosen.values && visible > 0) {
            uint32_t blocks = (keeps_newest_block ? visible - 1 : visible) / block;
            if (blocks > chosen.columns)
                return {chosen.columns * block, blocks * block, visible - (blocks - chosen.columns) * block};
        }
        uint32_t count = window && window < visible ? window : visible;
        return {0, visible - count - dropped, count};
    }
};

/* A row is one query head of one token. The rows of one KV head, in token order, form runs of `run_rows`,
 * and each run is cut into tiles. All tokens share one run, unless they choose their own entries: then
 * each has its own. */
struct Attention {
    Rows out, queries;
    KvLayout layout;
    uint32_t position, group, run_rows, set_count;
    float scale;
    Rows sinks;                             /* with a stride of 0 if the tokens share them */
    Rows relative_features, relative_table; /* see RelativeBias; only for ordinary attention */
    const Codebooks *codebooks;
    /* If the entries are divided among several blocks, this holds for each part and row the weighted
     * values, the highest score and the sum of the weights. Otherwise it is NULL. */
    float *partials;
    Entries sets[MAX_KEY_SETS];
    FirstPage first;    /* only for ordinary attention */
    Rows first_queries; /* for that page: not rotated */
};

/* Launches the kernel. Its partial results take no more than the first half of the scratch. */
void cuda_run_attention(Cuda *cuda, Attention &attention);

#endif
