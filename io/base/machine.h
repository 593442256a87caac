/* What this machine and its cgroups leave for the process, and what the process has taken. */
#ifndef IO_BASE_MACHINE_H
#define IO_BASE_MACHINE_H

#include <stddef.h>
#include <stdint.h>

/* Returns how much more the process can take: the least of MemAvailable and of what each cgroup limit above
 * it leaves (v1 and v2, memory.high too). Page cache that can be reclaimed counts as free. */
uint64_t machine_available_memory(void);

typedef struct {
    char folders[16 << 10]; /* one after another, each ending with a NUL */
    size_t length;
} Cgroups;

/* Remembers the process's cgroups, so that the available memory can be read often without allocating. */
typedef struct {
    const char *root;
    Cgroups v1, v2;
} MemoryGauge;

/* `root` is "", or a folder with a /proc and /sys of its own. */
void memory_gauge_init(MemoryGauge *gauge, const char *root);
uint64_t memory_gauge_read(const MemoryGauge *gauge);

/* Returns the number of physical cores within the affinity mask and the cgroup's CPU quota, and at least 1.
 * Of a hybrid processor only the performance cores count, if there are four or more. */
uint32_t machine_default_threads(void);

/* Both are 0 where /proc is not mounted. The peak is that of this program: ru_maxrss would include
 * whatever the process was before exec. */
uint64_t process_resident_bytes(void);
uint64_t process_peak_resident_bytes(void);

/* These read the /proc and /sys under the folder `root`, so that tests can describe other machines. `cpus`
 * are those in the affinity mask. */
uint64_t machine_available_memory_under(const char *root);
uint32_t machine_default_threads_under(const char *root, const uint16_t *cpus, size_t cpu_count);

#endif
