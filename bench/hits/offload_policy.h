/* The interface of an eviction policy that `offload-bench hits --policy ./FILE.so` loads. The shared object
 * defines `offload_bench_policy`, and links to nothing of offload's.
 *
 * The harness keeps track of what the cache holds; the policy only chooses what to evict. An expert is named
 * by its key, which is layer * experts + expert. For each layer of each token, the harness calls `hit` for
 * the experts that are cached, best first. Then, for each one that is missing, it calls `evict` if the cache
 * is full, and `insert`. Many caches exist at once, so keep everything in the state. All calls come from one
 * thread. */
#ifndef OFFLOAD_POLICY_H
#define OFFLOAD_POLICY_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { OFFLOAD_POLICY_VERSION = 1 };

typedef struct {
    uint32_t version; /* OFFLOAD_POLICY_VERSION */
    /* Returns the state of one empty cache, or NULL on failure. Where each layer has a cache of its own,
     * `layers` is 1. There is at least one slot. */
    void *(*create)(uint32_t layers, uint32_t experts, uint32_t slots);
    void (*destroy)(void *state);
    void (*hit)(void *state, uint32_t key);
    /* Returns the expert that gives up its slot to `incoming`. `evictable` has an entry for each key, which
     * is true for the cached experts that are not in use. At least one is, and the victim must be among them.
     */
    uint32_t (*evict)(void *state, uint32_t incoming, const bool *evictable);
    void (*insert)(void *state, uint32_t key);
} offload_eviction_policy;

extern const offload_eviction_policy offload_bench_policy __attribute__((visibility("default")));

#ifdef __cplusplus
}
#endif

#endif
