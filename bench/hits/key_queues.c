#include "bench/hits/key_queues.h"

#include <stdlib.h>

KeyQueues *queues_create(uint32_t keys) {
    KeyQueues *queues = calloc(1, sizeof *queues + ((size_t)keys + MOST_QUEUES + 1) * sizeof(QueueLink));
    if (!queues)
        return NULL;
    queues->keys = keys;
    for (uint32_t ring = keys + 1; ring <= keys + MOST_QUEUES; ring++)
        queues->links[ring] = (QueueLink){.older = ring, .newer = ring};
    return queues;
}

void queues_move(KeyQueues *queues, uint32_t key, int queue) {
    QueueLink *links = queues->links;
    QueueLink *link = &links[key];
    if (link->queue != NO_QUEUE) {
        links[link->older].newer = link->newer;
        links[link->newer].older = link->older;
        queues->lengths[link->queue]--;
    }
    link->queue = (uint8_t)queue;
    if (queue == NO_QUEUE)
        return;
    uint32_t ring = queues->keys + (uint32_t)queue;
    link->older = links[ring].older;
    link->newer = ring;
    links[link->older].newer = key;
    links[ring].older = key;
    queues->lengths[queue]++;
}

uint32_t queues_oldest(const KeyQueues *queues, int queue, const bool *allowed) {
    uint32_t ring = queues->keys + (uint32_t)queue;
    for (uint32_t key = queues->links[ring].newer; key != ring; key = queues->links[key].newer)
        if (!allowed || allowed[key])
            return key;
    return NO_KEY;
}
