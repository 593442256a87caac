/* ARC, the adaptive replacement cache of Megiddo and Modha. Cached experts are in one of two LRU queues:
 * those used once, and those used again. Each has a ghost queue of the keys lately evicted from it, and a
 * miss on a ghost moves the target size in that queue's favour.
 *
 * An expert that is in use cannot be evicted. The next oldest goes instead, from the other queue if need be.
 */
#include <math.h>
#include <stdlib.h>

#include "bench/hits/key_queues.h"
#include "bench/hits/policies.h"

/* These are usually called T1, T2, B1 and B2. */
enum { RECENT = 1, FREQUENT, RECENT_GHOSTS, FREQUENT_GHOSTS };

typedef struct {
    KeyQueues *queues;
    uint32_t slots;
    double recent_target; /* the length that RECENT should have */
} Arc;

static void *create(uint32_t layers, uint32_t experts, uint32_t slots) {
    Arc *arc = malloc(sizeof *arc);
    KeyQueues *queues = queues_create(layers * experts);
    if (!arc || !queues) {
        free(arc);
        free(queues);
        return NULL;
    }
    *arc = (Arc){.queues = queues, .slots = slots};
    return arc;
}

static void destroy(void *state) {
    Arc *arc = state;
    free(arc->queues);
    free(arc);
}

static void hit(void *state, uint32_t key) {
    Arc *arc = state;
    queues_move(arc->queues, key, FREQUENT);
}

/* Evicts from RECENT if that is longer than its target, and otherwise from FREQUENT. The victim becomes a
 * ghost. */
static uint32_t replace(Arc *arc, uint32_t incoming, const bool *evictable) {
    KeyQueues *queues = arc->queues;
    double length = queues->lengths[RECENT];
    bool too_long = length > arc->recent_target ||
                    (length == arc->recent_target && queue_of(queues, incoming) == FREQUENT_GHOSTS);
    uint32_t recent = queues_oldest(queues, RECENT, evictable);
    uint32_t frequent = queues_oldest(queues, FREQUENT, evictable);
    if (recent != NO_KEY && (too_long || frequent == NO_KEY)) {
        queues_move(queues, recent, RECENT_GHOSTS);
        return recent;
    }
    queues_move(queues, frequent, FREQUENT_GHOSTS);
    return frequent;
}

static uint32_t evict(void *state, uint32_t incoming, const bool *evictable) {
    Arc *arc = state;
    KeyQueues *queues = arc->queues;
    double recent_ghosts = queues->lengths[RECENT_GHOSTS];
    double frequent_ghosts = queues->lengths[FREQUENT_GHOSTS];
    if (queue_of(queues, incoming) == RECENT_GHOSTS) {
        arc->recent_target = fmin(arc->recent_target + fmax(frequent_ghosts / recent_ghosts, 1), arc->slots);
    } else if (queue_of(queues, incoming) == FREQUENT_GHOSTS) {
        arc->recent_target = fmax(arc->recent_target - fmax(recent_ghosts / frequent_ghosts, 1), 0);
    } else if (queues->lengths[RECENT] == arc->slots) {
        /* RECENT and its ghosts together may not outnumber the slots, so this victim leaves no ghost. */
        uint32_t victim = queues_oldest(queues, RECENT, evictable);
        queues_move(queues, victim, NO_QUEUE);
        return victim;
    } else if (queues->lengths[RECENT] + recent_ghosts >= arc->slots) {
        queues_move(queues, queues_oldest(queues, RECENT_GHOSTS, NULL), NO_QUEUE);
    } else if (recent_ghosts + frequent_ghosts >= arc->slots) {
        queues_move(queues, queues_oldest(queues, FREQUENT_GHOSTS, NULL), NO_QUEUE);
    }
    return replace(arc, incoming, evictable);
}

static void insert(void *state, uint32_t key) {
    Arc *arc = state;
    bool was_ghost = queue_of(arc->queues, key) != NO_QUEUE;
    queues_move(arc->queues, key, was_ghost ? FREQUENT : RECENT);
}

const offload_eviction_policy ARC_POLICY = {.version = OFFLOAD_POLICY_VERSION,
                                            .create = create,
                                            .destroy = destroy,
                                            .hit = hit,
                                            .evict = evict,
                                            .insert = insert};
