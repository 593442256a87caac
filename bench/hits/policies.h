/* The policies that --policy can name: the engine's own, baselines from the literature, and a user's. */
#ifndef BENCH_HITS_POLICIES_H
#define BENCH_HITS_POLICIES_H

#include "bench/hits/offload_policy.h"
#include "cache/policy/policy.h"

typedef enum {
    EVICT_BY_WORTH,     /* cache/policy scores every expert, and the lowest score goes */
    EVICT_BY_CALLBACKS, /* an offload_eviction_policy chooses */
    EVICT_BY_FUTURE,    /* Belady's rule */
} EvictionMethod;

typedef struct {
    char name[256]; /* as the user gave it */
    EvictionMethod method;
    PolicyKind kind;                          /* for EVICT_BY_WORTH */
    const offload_eviction_policy *callbacks; /* for EVICT_BY_CALLBACKS */
    void *library;                            /* that the callbacks were loaded from, or NULL */
    bool by_layer;                            /* each layer has an equal part of the slots to itself */
} NamedPolicy;

#define POLICY_NAMES "lfu, lfu-aged, lfu-plain, lru, arc, s3-fifo and belady"

extern const offload_eviction_policy ARC_POLICY;
extern const offload_eviction_policy S3_FIFO_POLICY;

/* Finds the policy that the first `length` bytes of `name` stand for. A name with a slash is loaded as a
 * shared object. An unknown name is STATUS_INVALID. Release the policy even after a failure. */
Status named_policy_find(const char *name, size_t length, NamedPolicy *policy);
void named_policy_release(NamedPolicy *policy);

/* Returns the slots of one of a cache's `pools`. The first pools get those that are left over. */
static inline uint32_t slots_of_pool(uint32_t slots, uint32_t pools, uint32_t pool) {
    return slots / pools + (pool < slots % pools ? 1 : 0);
}

#endif
