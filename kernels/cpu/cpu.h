/* The CPU as a device. Its memory is host memory: cast a pointer to DeviceMemory to hand it over. */
#ifndef KERNELS_CPU_CPU_H
#define KERNELS_CPU_CPU_H

#include "kernels/cpu/pool.h"
#include "kernels/device.h"

typedef enum { CPU_REFERENCE, CPU_AVX2, CPU_AVX512, CPU_NEON, CPU_LEVEL_COUNT } CpuLevel;

/* Returns the level's name as --cpu-level spells it. */
const char *cpu_level_name(CpuLevel level);
bool cpu_level_from_name(const char *name, CpuLevel *level);
/* Whether this build has the level and this processor can run it. */
bool cpu_level_available(CpuLevel level);
CpuLevel cpu_level_best(void);

typedef struct {
    CpuLevel level;       /* must be available */
    uint32_t threads;     /* the caller's included */
    uint32_t max_columns; /* of any matrix that will be multiplied */
} CpuOptions;

/* Returns the most memory that the device will ever touch, its threads' stacks included. */
size_t cpu_device_bytes(const CpuOptions *options);
Status cpu_device_create(const CpuOptions *options, Device **device);
/* Returns the device's thread pool, which the caller may use between operations. */
Pool *cpu_device_pool(Device *device);

#endif
