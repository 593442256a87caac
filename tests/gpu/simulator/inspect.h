/* What tests may ask the simulator. In a program that is linked without it, these functions are NULL. */
#ifndef TESTS_GPU_SIMULATOR_INSPECT_H
#define TESTS_GPU_SIMULATOR_INSPECT_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Since the devices were last counted, which opening a GPU does. */
typedef struct {
    uint32_t loaded_kernels;
    uint32_t launched_kernels; /* different ones */
    uint32_t lazy_loads;       /* kernels that were loaded by their first launch */
    uint32_t contexts;         /* a bit for each device that has one */
    uint64_t launches;
    uint64_t graph_builds, graph_updates, graph_launches; /* an update is of one node */
    uint64_t blocking_copies;                             /* from or to RAM that is not pinned */
    uint64_t idle_waits;   /* in which the host stood still for unfinished work */
    uint64_t pinned_bytes; /* now */
} SimCounters;

__attribute__((weak)) SimCounters *sim_counters(void);
/* The device whose context is current on this thread, or -1. */
__attribute__((weak)) int sim_current_device(void);

#ifdef __cplusplus
}
#endif

#endif
