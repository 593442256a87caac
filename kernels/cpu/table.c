/* Which CPU levels can run here, and the kernels of each. */
#include "kernels/cpu/table.h"

#include <string.h>

#if defined(__x86_64__) && !defined(EMULATED_AVX512)
#include <cpuid.h>

static bool has_avx2(void) {
    /* Not every compiler's builtin knows F16C. */
    unsigned a;
    unsigned b;
    unsigned c;
    unsigned d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

const char *cpu_level_name(CpuLevel level) {
    static const char *const names[CPU_LEVEL_COUNT] = {
        [CPU_REFERENCE] = "reference", [CPU_AVX2] = "avx2", [CPU_AVX512] = "avx512", [CPU_NEON] = "neon"};
    return names[level];
}

bool cpu_level_from_name(const char *name, CpuLevel *level) {
    for (*level = 0; *level < CPU_LEVEL_COUNT; ++*level)
        if (strcmp(name, cpu_level_name(*level)) == 0)
            return true;
    return false;
}

bool cpu_level_available(CpuLevel level) {
#if defined(EMULATED_AVX512)
    if (level == CPU_AVX512)
        return true;
#elif defined(__x86_64__)
    if (level == CPU_AVX2)
        return has_avx2();
    if (level == CPU_AVX512)
        return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
               __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__)
    if (level == CPU_NEON)
        return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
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
    kernels_fill_reference(kernels);
#if defined(__x86_64__)
    if (level == CPU_AVX2)
        kernels_fill_avx2(kernels);
    if (level == CPU_AVX512)
        kernels_fill_avx512(kernels);
#elif defined(__aarch64__)
    if (level == CPU_NEON)
        kernels_fill_neon(kernels);
#else
    (void)level;
#endif
}
