/* The operations of models that attend to few of their keys, and that carry several residual streams.
 * They follow the rules of device.h.
 *
 * A cache here holds "entries". Entry e stands for the `ratio` tokens from e * ratio on, and a token can
 * see it if the last of those is that token or an earlier one. With a ratio of 1, entries are tokens. */
#ifndef KERNELS_SPARSE_H
#define KERNELS_SPARSE_H

#include "kernels/device.h"

enum { MAX_CHOSEN = 4096, MAX_CHOOSING_HEADS = 16, MAX_KEY_SETS = 2, MAX_STREAMS = 8 };

static inline uint32_t visible_entries(uint32_t token, uint32_t ratio) {
    return (token + 1) / ratio;
}

/* Returns how many blocks of entries come before the one that holds the newest visible entry. */
static inline uint32_t earlier_blocks(uint32_t visible, uint32_t block) {
    return visible > 0 ? (visible - 1) / block : 0;
}

/* How runs of tokens become entries. In each column, an entry is the mean of its tokens' values, weighted
 * by the softmax of their gates. */
typedef struct {
    uint32_t position, ratio;
    /* tokens x size. Or tokens x (2 * size): then a token's second half counts towards its own entry, and
     * its first half towards the next one. */
    Buffer values;
    Buffer gates; /* like `values`; without them (memory NULL), all are 0 */
    Buffer bias; /* optional, with gates: ratio x values.columns, of which a token adds row (token % ratio) */
    /* The unfinished entries before the tokens and after them, each POOLING_ROWS x values.columns: the
     * highest gate so far, the sum of exp(gate - highest), and the sum of the values so weighted. Columns
     * follow those of `values`. A sum of 0 marks an empty column. At position 0, `before` is not read. */
    Buffer before, after;
} Pooling;

enum { POOLING_ROWS = 3 };

/* How tokens choose among the entries that they can see. An entry's score is the sum over heads of
 * weights[head] * max(0, query[head] . key). */
typedef struct {
    const KvCache *keys;      /* one head of f32 or f16, not scattered */
    uint32_t position, ratio; /* the position is the first query's */
    Buffer queries;           /* tokens x (heads * key_size) */
    Buffer weights;           /* tokens x heads; without them (memory NULL), all are 1 */
    /* Unless this is 0, a token chooses among its earlier_blocks of so many entries, and a block's score is
     * its best entry's. */
    uint32_t block;
    /* With blocks: each of at most MAX_CHOOSING_HEADS heads makes its own choice, and scores an entry as
     * query[head] . key. A token's choices lie side by side in its row. */
    bool by_head;
    /* Without blocks, and unless its memory is NULL: an earlier choice of blocks of `candidate_block`
     * entries. Only the entries in those and in the newest block compete, and they are more than are chosen.
     * While a token has no more earlier blocks than candidates.columns, all compete, and its row is not read.
     */
    Buffer candidates;
    uint32_t candidate_block;
} KeyScoring;

/* Returns the number of choices that each token makes. */
static inline uint32_t choices_per_token(const KeyScoring *scoring) {
    return scoring->by_head ? scoring->queries.columns / scoring->keys->key_size : 1;
}

/* Returns the number of entries or blocks that a token could choose from if there were no candidates. */
static inline uint32_t choice_range(const KeyScoring *scoring, uint32_t token) {
    uint32_t visible = visible_entries(scoring->position + token, scoring->ratio);
    return scoring->block ? earlier_blocks(visible, scoring->block) : visible;
}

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
    /* With `chosen`: the newest visible entry's block is seen even once it is whole, and the choice is among
     * the earlier_blocks. */
    bool keeps_newest_block;
    bool by_head; /* `chosen` is the first KV head's choice, and each row goes on with the other heads' */
} KeySet;

/* Returns the number of blocks that the choice of a token with so many visible entries is among. */
static inline uint32_t choosable_blocks(const KeySet *set, uint32_t visible) {
    return set->keeps_newest_block ? earlier_blocks(visible, set->block) : visible / set->block;
}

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
    /* Fills each choice with the numbers of the best entries or blocks, in ascending order. Ties go to the
     * lower number. A row whose choice_range fits in one choice is left as it is. If a score is not finite,
     * or a candidate is no earlier block, that choice's first number is NaN. A row has at most MAX_CHOSEN
     * numbers. */
    void (*choose)(Device *device, Buffer chosen, const KeyScoring *scoring);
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
