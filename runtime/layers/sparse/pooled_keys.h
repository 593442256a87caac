/* A cache with one entry for each run of tokens. A run is pooled, and then perhaps normalised, and rotated as
 * if it stood at its first token. Of a run that is not yet whole, only running sums are kept. */
#ifndef RUNTIME_LAYERS_SPARSE_POOLED_KEYS_H
#define RUNTIME_LAYERS_SPARSE_POOLED_KEYS_H

#include "runtime/layers/attention/kv_state.h"
#include "runtime/layers/attention/rope.h"
#include "runtime/layers/norm.h"
#include "runtime/layers/recurrent/recurrent_state.h"

/* A second cache, whose entries are projected from the first one's before those are rotated. They are then
 * normalised, and their last values are rotated. */
typedef struct {
    KvLayer entries;
    Matrix projection;
    const Norm *norm;
} DerivedKeys;

typedef struct {
    KvCache shape; /* latent, with one head */
    uint32_t ratio;
    bool overlaps;              /* tokens have twice an entry's values, as in Pooling */
    const Norm *norm;           /* or NULL */
    const Rope *rope;           /* a variant that lags by ratio - 1 tokens, or NULL */
    uint32_t rope_start;        /* the first value that it rotates */
    bool gated;                 /* its tokens come with gates */
    const char *bias_names;     /* of the gates' bias, as in Pooling; or NULL */
    const DerivedKeys *derived; /* or NULL */
} PooledKeysSpec;

typedef struct {
    PooledKeysSpec spec;
    KvLayer entries;
    RecurrentState unfinished;
    Buffer bias;
} PooledKeys;

/* `pooled` lies in memory from builder_allocate. */
void pooled_keys_init(PooledKeys *pooled, NetworkBuilder *builder, const PooledKeysSpec *spec);
/* Takes in all the pass's tokens. Without gates (memory NULL), an entry is its tokens' mean. */
void pooled_keys_add(const PooledKeys *pooled, Pass *pass, Buffer values, Buffer gates);
void pooled_keys_measure(const PooledKeys *pooled, Scratch *scratch, Buffer values, Buffer gates);

#endif
