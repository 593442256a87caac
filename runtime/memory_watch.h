/* Keeps a model out of the way of other programs. A thread watches the memory that the machine and its
 * cgroups leave, and decides how much of the expert cache should go back to the system. Whoever holds the
 * model's lock carries that out: the thread itself while the model is idle, and otherwise the pass, in the
 * gaps of its work. */
#ifndef RUNTIME_MEMORY_WATCH_H
#define RUNTIME_MEMORY_WATCH_H

#include "io/base/error.h"
#include "runtime/offload.h"

typedef struct MemoryWatch MemoryWatch;

/* Starts watching for a model whose caches exist. If no thread can be started, it says so and sets `*out` to
 * NULL. */
Status memory_watch_start(offload_model *model, MemoryWatch **out);
/* The three functions below accept NULL, and then do nothing. */
void memory_watch_stop(MemoryWatch *watch);
/* These resize the cache as the thread has decided, and need the model's lock. memory_watch_poll is for the
 * middle of an operation, where no GPU may be called, so it leaves pinned memory alone. */
void memory_watch_poll(MemoryWatch *watch);
void memory_watch_apply(MemoryWatch *watch);

#endif
