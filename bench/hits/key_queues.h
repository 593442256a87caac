/* A few queues of keys, ordered from oldest to newest, for the policies that are built from queues. A key is
 * in at most one of them. */
#ifndef BENCH_HITS_KEY_QUEUES_H
#define BENCH_HITS_KEY_QUEUES_H

#include <stdbool.h>
#include <stdint.h>

/* Queues are numbered from 1 to MOST_QUEUES. */
enum { NO_QUEUE = 0, MOST_QUEUES = 4 };
#define NO_KEY UINT32_MAX

typedef struct {
    uint32_t older, newer;
    uint8_t queue;
} QueueLink;

/* Each queue is a ring through a link of its own, which lies after the keys' links. */
typedef struct {
    uint32_t keys;
    uint32_t lengths[MOST_QUEUES + 1];
    QueueLink links[];
} KeyQueues;

/* Returns NULL if memory is short. Release it with free. */
KeyQueues *queues_create(uint32_t keys);
/* Makes the key the newest of `queue`, wherever it was before. NO_QUEUE only removes it. */
void queues_move(KeyQueues *queues, uint32_t key, int queue);
/* Returns the queue's oldest key for which `allowed` is true, or NO_KEY. If `allowed` is NULL, any key will
 * do. */
uint32_t queues_oldest(const KeyQueues *queues, int queue, const bool *allowed);

static inline int queue_of(const KeyQueues *queues, uint32_t key) {
    return queues->links[key].queue;
}

#endif
