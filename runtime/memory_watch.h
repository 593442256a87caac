/* Keeps a model out of the way of other programs. A thread watches the memory that the machine and its
 * cgroups leave, and decides how much of the expert cache should go back to the system. Whoever holds the
 * model's lock carries that out: the thread itself while the model is idle, and otherwise the pass, in the
 * gaps of its work. */
#ifndef RUNTIME_MEMORY_WATCH_H
#define RUNTIME_MEMORY_WATCH_H

#include "io/base/error.h"
#include "runtime/offload.h"

typedef struct MemoryWatch MemoryWatch;

/* For a model whose caches exist. `*out` is NULL if no thread could be had, which is noted. */
Status memory_watch_start(offload_model *model, MemoryWatch **out);
/* These three do nothing to NULL. */
void memory_watch_stop(MemoryWatch *watch);
/* Both need the model's lock. The first is for the middle of an operation, where no GPU may be called, so it
 * leaves pinned memory alone. */
void memory_watch_poll(MemoryWatch *watch);
void memory_watch_apply(MemoryWatch *watch);

#endif
