/* Divides a layer's experts that are not in VRAM between the CPU and the bus, so that both finish together.
 * The GPU's own time is left out: it reads its memory many times faster than either. */
#ifndef CACHE_VRAM_VRAM_SHARE_H
#define CACHE_VRAM_VRAM_SHARE_H

#include <stdbool.h>
#include <stdint.h>

/* One round of decisions. A rate of 0 has not been measured yet. */
typedef struct {
    double cpu_seconds_per_work, link_seconds_per_byte;
    double cpu_work;     /* given to the CPU so far */
    uint64_t link_bytes; /* that the bus has yet to carry */
} WorkShare;

/* Returns the CPU's work for an expert that `tokens` tokens chose, in units of one byte of weights for one
 * token. */
double share_work(uint64_t bytes, uint32_t tokens);
/* Gives the expert to the CPU or the bus, whichever would be done with it sooner. Returns true for the
 * bus. */
bool share_assign(WorkShare *share, uint64_t bytes, uint32_t tokens);
/* Returns how much sooner `count` experts are done for one token than if the CPU ran them all. */
double share_gain_of_link(WorkShare share, uint64_t bytes, uint32_t count);
/* Returns the CPU's seconds for a unit of work, updated by a round in which its work took `seconds`. */
double share_cpu_rate(const WorkShare *share, double seconds);

#endif
