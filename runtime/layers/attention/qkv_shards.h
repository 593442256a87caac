/* Finds the projections of attention in a checkpoint that was quantised to FP8 while it was spread over
 * several GPUs, as MiMo's are. Each GPU held a shard: its share of the rows of Q, then of K, then of V. The
 * tiles of scales start afresh in each shard, and may reach from its K into its V. */
#ifndef RUNTIME_LAYERS_ATTENTION_QKV_SHARDS_H
#define RUNTIME_LAYERS_ATTENTION_QKV_SHARDS_H

#include "runtime/builder/builder.h"

enum { MAX_QKV_SHARDS = 8, MAX_QKV_SLICES = 4 * MAX_QKV_SHARDS };

/* Matrices that, one below the other, are all of Q, then all of K, then all of V. */
typedef struct {
    StoredMatrix slices[MAX_QKV_SLICES];
    uint32_t count;
} QkvSlices;

typedef struct {
    uint32_t shards;
    uint32_t query_rows, key_rows, value_rows; /* of all the shards together */
    uint32_t columns;
} QkvShape;

/* Gives no slices if the current layer's projections are not stored so. */
void qkv_shards_find(NetworkBuilder *builder, QkvShape shape, QkvSlices *found);

#endif
