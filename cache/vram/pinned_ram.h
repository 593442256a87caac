/* Pins RAM for a GPU: as much of a region as the driver allows, from its start. */
#ifndef CACHE_VRAM_PINNED_RAM_H
#define CACHE_VRAM_PINNED_RAM_H

#include "io/base/region.h"
#include "kernels/gpu.h"

/* Pins a region that holds nothing yet. `pinned` receives the part that is pinned, after a cancel too. A
 * refusal by the driver is no failure: the part is then shorter than the region. */
Status ram_pin(Gpu *gpu, Region region, uint32_t threads, const Observer *observer, Region *pinned);
/* Pins one more piece of the region, whatever it holds. False if the driver refuses. */
bool ram_pin_more(Gpu *gpu, Region region, Region *pinned);
/* Unpins whole pieces until at most `bytes` remain. No copy may be using them. */
void ram_unpin_to(Gpu *gpu, Region *pinned, size_t bytes);
/* Does nothing to a zeroed region. */
void ram_unpin(Gpu *gpu, Region *pinned);

#endif
