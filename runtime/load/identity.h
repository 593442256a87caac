/* A hash that tells a model from its relatives, such as a fine-tune or the same weights with another RoPE,
 * wherever its files lie. Saved sessions carry it, so its value must not change from release to release. */
#ifndef RUNTIME_LOAD_IDENTITY_H
#define RUNTIME_LOAD_IDENTITY_H

#include "formats/source.h"
#include "io/base/report.h"
#include "io/queue/queue.h"

/* Returns a hash of the config, and of every tensor's name, type and shape. */
uint64_t identity_of_description(const ModelSource *source);
/* Adds a hash of a few bytes of every tensor. Reading all of those that stay on disk would take too long. */
Status identity_add_samples(const ModelSource *source, ReadQueue *queue, const Observer *observer,
                            uint64_t *identity);

#endif
