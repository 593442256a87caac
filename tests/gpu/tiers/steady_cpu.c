/* The engine gives an expert to the CPU or to the bus by their measured speeds. The fixtures' experts are so
 * small that a fast processor would take them all, and the tests would no longer reach the GPU. So the linker
 * sends the CPU's measurement here, where it is replaced by a fixed rate. */
#include "cache/vram/vram_cache.h"

/* In bytes of weights a second. Both devices get some of the experts at this rate. */
#define CPU_RATE 3e9

/* NOLINTNEXTLINE(bugprone-reserved-identifier): the linker chooses these names. */
__typeof__(vram_cache_end_share) __wrap_vram_cache_end_share, __real_vram_cache_end_share;

void __wrap_vram_cache_end_share(VramCache *vram, const WorkShare *share, double cpu_seconds) {
    (void)cpu_seconds;
    __real_vram_cache_end_share(vram, share, share->cpu_work / CPU_RATE);
}
