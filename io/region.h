/* Large page-aligned memory, on huge pages where the kernel has them. It costs nothing until touched. */
#ifndef IO_REGION_H
#define IO_REGION_H

#include <stddef.h>
#include <stdint.h>

#include "io/error.h"

typedef struct {
    uint8_t *data;
    size_t size;
} Region;

Status region_map(size_t size, Region *region);
/* Does nothing to a zeroed region. */
void region_unmap(Region *region);

#endif
