/* Which CPU levels can run here, and the kernels of each. */
#include "kernels/table.h"

const char *cpu_level_name(CpuLevel level) {
    static const char *const names[CPU_LEVEL_COUNT] = {"reference", "avx2", "avx512", "neon"};
    return names[level];
}

bool cpu_level_available(CpuLevel level) {
    return level == CPU_REFERENCE;
}

CpuLevel cpu_level_best(void) {
    CpuLevel best = CPU_REFERENCE;
    for (CpuLevel level = 0; level < CPU_LEVEL_COUNT; level++)
        if (cpu_level_available(level))
            best = level;
    return best;
}

void kernels_init(Kernels *kernels, CpuLevel level) {
    (void)level;
    kernels_fill_reference(kernels);
}
