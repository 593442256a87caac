/* The operations of models that attend to few of their keys, and that carry several residual streams.
 * They follow the rules of device.h.
 *
 * A cache here holds "entries". Entry e stands for the `ratio` tokens from e * ratio on, and a token can
 * see it if the last of those is that token or an earlier one. With a ratio of 1, entries are tokens. */
#ifndef KERNELS_SPARSE_H
#define KERNELS_SPARSE_H

#include "kernels/device.h"

enum { MAX_CHOSEN = 4096, MAX_KEY_SETS = 2, MAX_STREAMS = 8 };

static inline uint32_t visible_entries(uint32_t token, uint32_t ratio) {
    return (token + 1) / ratio;
}

/* How runs of tokens become entries. In each column, an entry is the mean of its tokens' values, weighted
 * by the softmax of their gates. */
typedef struct {
    uint32_t position, ratio;
    /* tokens x size. Or tokens x (2 * size): then a token's second half counts towards its own entry, and
     * its first half towards the next one. */
    Buffer values;
    Buffer gates; /* like `values`; without them (memory NULL), all are 0 */
    Buffer bias;  /* with gates: ratio x values.columns, of which a token adds row (token % ratio) */
    /* The unfinished entries before the tokens and after them, each POOLING_ROWS x values.columns: the
     * highest gate so far, the sum of exp(gate - highest), and the sum of the values so weighted. Columns
     * follow those of `values`. A sum of 0 marks an empty column. At position 0, `before` is not read. */
    Buffer before, after;
} Pooling;

enum { POOLING_ROWS = 3 };

/* Says which of a cache's entries each query attends to. */
typedef struct {
    const KvCache *cache;
    uint32_t ratio;
    uint32_t window; /* only this many of the newest visible entries; 0 for all */
    /* Instead of a window, unless its memory is NULL: what `choose` wrote. Each choice is a block of
     * `block` entries, and the visible entries after the last whole block are always seen. While there are
     * no more visible blocks than chosen.columns, all are seen, and the row need not be read. A choice that
     * is no visible block makes that token's output NaN. */
    Buffer chosen;
    uint32_t block;
    uint32_t dropped; /* with a window: the cache starts at this entry, not at entry 0 */
} KeySet;

typedef struct {
    uint32_t position; /* of the first query */
    float scale;
    Buffer sinks; /* optional; a score for each query head, which joins the softmax and has no value */
    /* The caches have the same type, heads and sizes, and are all latent or none. The first set is never
     * empty. */
    KeySet sets[MAX_KEY_SETS];
    uint32_t set_count;
} SparseSpan;

/* How logits become the weights of hyper-connections over `streams` streams. A row has `streams` logits
 * for reading the streams; then, unless it ends there, as many for writing to them, and streams x streams
 * for mixing them. Each first becomes x = logit * scales[its part] + bases[its column], and then:
 *   reading  sigmoid(x) + epsilon
 *   writing  2 * sigmoid(x)
 *   mixing   the softmax of each row, + epsilon; then columns, rows, ... columns are in turn divided by
 *            their sum + epsilon, the columns `rounds` times in all */
typedef struct {
    uint32_t streams, rounds;
    float epsilon;
    Buffer scales, bases; /* one row each */
} StreamWeighing;

struct SparseOps {
    /* Writes the entries that the tokens finish, perhaps none: a row of `entries` for each. */
    void (*pool)(Device *device, Buffer entries, const Pooling *pooling);
    /* Scores each entry that a token can see as the sum over heads of weights[head] * max(0, query[head] .
     * key), and writes the numbers of the best chosen.columns in ascending order. Ties go to the lower
     * number. A row with no more visible entries than that is left as it is. If a score is not finite, the
     * row's first number is NaN. `keys` has one head and the type f32 or f16, and is not scattered. Without
     * `weights` (memory NULL), all are 1. queries: tokens x (heads * key_size); weights: tokens x heads */
    void (*choose)(Device *device, Buffer chosen, Buffer queries, Buffer weights, const KvCache *keys,
                   uint32_t position, uint32_t ratio);
    /* Works like DeviceOps.attend, with one softmax over all the sets. `out` may be `queries` if they have
     * the same shape. */
    void (*attend)(Device *device, Buffer out, Buffer queries, const SparseSpan *span);
    /* Subtracts each row's mean. */
    void (*centre)(Device *device, Buffer x);

    /* Turns each row of logits into weights, in place. */
    void (*weigh_streams)(Device *device, Buffer logits, const StreamWeighing *weighing);
    /* A row of `in` is n streams of `width` values, and a row of `out` is m, both at most MAX_STREAMS.
     * Stream k of out = (or with `add`, +=) the sum over j of weights[j * m + k] * stream j of in. Without
     * `weights` (memory NULL), all are 1. `out` may be `in`. */
    void (*mix_streams)(Device *device, Buffer out, Buffer in, Buffer weights, uint32_t width, bool add);
};

#endif
