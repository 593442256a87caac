/* Large page-aligned memory, on huge pages where the kernel has them. It costs nothing until touched. */
#ifndef IO_BASE_REGION_H
#define IO_BASE_REGION_H

#include <stddef.h>
#include <stdint.h>

#include "io/base/report.h"

typedef struct {
    uint8_t *data;
    size_t size;
} Region;

Status region_map(size_t size, Region *region);
/* Has the kernel back these bytes now, on several threads at once. They must hold nothing yet. */
Status region_populate(Region part, uint32_t threads, const Observer *observer);
/* Gives the whole pages of a part back to the system. Call region_reuse before using it again. */
void region_discard(Region part);
void region_reuse(Region part);
/* Does nothing to a zeroed region. */
void region_unmap(Region *region);

#endif
