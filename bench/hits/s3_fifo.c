/* S3-FIFO, by Yang and others. A new expert enters a small queue. If it is hit often enough there it moves to
 * the main queue, and otherwise it is evicted and remembered as a ghost. A ghost that returns enters the main
 * queue, which gives an expert another round for each recent hit.
 *
 * The parameters are libCacheSim's defaults, and as there, the main queue takes the small one's overflow
 * while the cache first fills. An expert that is in use keeps its place, and the next oldest is judged
 * instead. */
#include <stdlib.h>

#include "bench/hits/key_queues.h"
#include "bench/hits/policies.h"
#include "io/base/basics.h"

enum { SMALL = 1, MAIN, GHOSTS };
enum { SMALL_PERCENT = 10, GHOST_PERCENT = 90, HITS_TO_STAY = 2, MOST_HITS = 3 };

typedef struct {
    KeyQueues *queues;
    uint32_t small_slots, main_slots, most_ghosts;
    bool has_evicted;
    bool incoming_was_ghost; /* set by evict, for the insert that follows */
    uint8_t hits[];          /* by key */
} S3Fifo;

static void *create(uint32_t layers, uint32_t experts, uint32_t slots) {
    S3Fifo *fifo = calloc(1, sizeof *fifo + (size_t)layers * experts);
    KeyQueues *queues = queues_create(layers * experts);
    if (!fifo || !queues) {
        free(fifo);
        free(queues);
        return NULL;
    }
    fifo->queues = queues;
    fifo->small_slots = max_u64((uint64_t)slots * SMALL_PERCENT / 100, 1);
    fifo->main_slots = slots - fifo->small_slots;
    fifo->most_ghosts = (uint64_t)slots * GHOST_PERCENT / 100;
    return fifo;
}

static void destroy(void *state) {
    S3Fifo *fifo = state;
    free(fifo->queues);
    free(fifo);
}

static void hit(void *state, uint32_t key) {
    S3Fifo *fifo = state;
    if (fifo->hits[key] < MOST_HITS)
        fifo->hits[key]++;
}

/* Returns NO_KEY if every candidate has moved to the main queue instead. */
static uint32_t evict_from_small(S3Fifo *fifo, const bool *evictable) {
    KeyQueues *queues = fifo->queues;
    uint32_t key = queues_oldest(queues, SMALL, evictable);
    while (key != NO_KEY && fifo->hits[key] >= HITS_TO_STAY) {
        fifo->hits[key] = 0;
        queues_move(queues, key, MAIN);
        key = queues_oldest(queues, SMALL, evictable);
    }
    if (key != NO_KEY)
        queues_move(queues, key, GHOSTS);
    if (queues->lengths[GHOSTS] > fifo->most_ghosts)
        queues_move(queues, queues_oldest(queues, GHOSTS, NULL), NO_QUEUE);
    return key;
}

/* The main queue must hold an evictable expert. */
static uint32_t evict_from_main(S3Fifo *fifo, const bool *evictable) {
    uint32_t key = queues_oldest(fifo->queues, MAIN, evictable);
    while (fifo->hits[key] > 0) {
        fifo->hits[key]--;
        queues_move(fifo->queues, key, MAIN);
        key = queues_oldest(fifo->queues, MAIN, evictable);
    }
    queues_move(fifo->queues, key, NO_QUEUE);
    return key;
}

static uint32_t evict(void *state, uint32_t incoming, const bool *evictable) {
    S3Fifo *fifo = state;
    KeyQueues *queues = fifo->queues;
    fifo->has_evicted = true;
    fifo->incoming_was_ghost = queue_of(queues, incoming) == GHOSTS;
    queues_move(queues, incoming, NO_QUEUE);
    if (queues->lengths[MAIN] > fifo->main_slots && queues_oldest(queues, MAIN, evictable) != NO_KEY)
        return evict_from_main(fifo, evictable);
    uint32_t victim = evict_from_small(fifo, evictable);
    return victim != NO_KEY ? victim : evict_from_main(fifo, evictable);
}

static void insert(void *state, uint32_t key) {
    S3Fifo *fifo = state;
    bool overflows = !fifo->has_evicted && fifo->queues->lengths[SMALL] >= fifo->small_slots;
    fifo->hits[key] = 0;
    queues_move(fifo->queues, key, fifo->incoming_was_ghost || overflows ? MAIN : SMALL);
}

const offload_eviction_policy S3_FIFO_POLICY = {.version = OFFLOAD_POLICY_VERSION,
                                                .create = create,
                                                .destroy = destroy,
                                                .hit = hit,
                                                .evict = evict,
                                                .insert = insert};
