#include "io/base/machine.h"

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "io/base/basics.h"
#include "io/base/kernel_files.h"

#define UNLIMITED UINT64_MAX

enum { MAX_CPUS = 8192, LINE_BYTES = 2 * PATH_MAX };
/* A laptop with two performance cores and eight others has most of its power in the others. */
enum { MIN_PERFORMANCE_CORES = 4 };

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path ? fopen(path, "re") : NULL;
}

/* Reads a line without its newline, or returns false at the end or if `stream` is NULL. The end of a line
 * that does not fit is skipped: the overlay mounts of a container make very long ones. */
static bool next_line(FILE *stream, char line[LINE_BYTES]) {
    if (!stream || !fgets(line, LINE_BYTES, stream))
        return false;
    char *end = strchr(line, '\n');
    if (end) {
        *end = '\0';
        return true;
    }
    int skipped = getc(stream);
    while (skipped != '\n' && skipped != EOF)
        skipped = getc(stream);
    return true;
}

static void close_stream(FILE *stream) {
    if (stream)
        fclose(stream);
}

/* Tells whether a comma-separated list has the item. */
static bool list_contains(const char *list, const char *item) {
    while (*list) {
        size_t length = strcspn(list, ",");
        if (length == strlen(item) && strncmp(list, item, length) == 0)
            return true;
        list += length;
        if (*list == ',')
            list++;
    }
    return false;
}

/* mountinfo writes a space as \040. */
static void unescape_octal(char *text) {
    char *out = text;
    for (const char *in = text; *in; out++) {
        if (in[0] == '\\' && strspn(in + 1, "01234567") >= 3) {
            *out = (char)((in[1] - '0') * 64 + (in[2] - '0') * 8 + (in[3] - '0'));
            in += 4;
        } else {
            *out = *in++;
        }
    }
    *out = '\0';
}

/* Finds the process's cgroup in the v1 hierarchy of `controller`, or in the v2 hierarchy for NULL. */
static bool find_own_cgroup(const char *root, const char *controller, char group[PATH_MAX]) {
    FILE *stream = open_in(root, "proc/self/cgroup");
    char line[LINE_BYTES];
    bool found = false;
    while (!found && next_line(stream, line)) {
        char *path = line;
        strsep(&path, ":");
        const char *controllers = strsep(&path, ":");
        if (path && (controller ? list_contains(controllers, controller) : *controllers == '\0'))
            found = snprintf(group, PATH_MAX, "%s", path) < PATH_MAX;
    }
    close_stream(stream);
    return found;
}

/* Returns the part of `group` below a mount whose top is the cgroup `top`, or NULL if the mount does not show
 * that group. */
static const char *path_below(const char *top, const char *group) {
    size_t length = strcmp(top, "/") == 0 ? 0 : strlen(top);
    if (strncmp(group, top, length) == 0 && (group[length] == '/' || group[length] == '\0'))
        return strncmp(group + length, "/..", 3) == 0 ? NULL : group + length;
    /* A top such as "/../.." was mounted outside our cgroup namespace. The path down from it is hidden, but
     * it is an ancestor, so its own limits apply. */
    return top[strspn(top, "/.")] == '\0' ? "" : NULL;
}

/* Adds a folder to the list, unless the list is full. */
static void add_folder(Cgroups *cgroups, const char *folder) {
    size_t size = strlen(folder) + 1;
    if (size > sizeof cgroups->folders - cgroups->length)
        return;
    memcpy(cgroups->folders + cgroups->length, folder, size);
    cgroups->length += size;
}

/* Adds the folder `below` a mount, and each of its parents up to the mount itself. */
static void add_up_to_mount(Cgroups *cgroups, const char *root, const char *mount, const char *below) {
    char folder[PATH_MAX];
    if (snprintf(folder, sizeof folder, "%s%s%s", root, mount, below) >= (int)sizeof folder)
        return;
    char *inside = folder + strlen(root) + strlen(mount);
    add_folder(cgroups, folder);
    for (char *slash = strrchr(inside, '/'); slash; slash = strrchr(inside, '/')) {
        *slash = '\0';
        add_folder(cgroups, folder);
    }
}

/* Lists the process's cgroup and every ancestor that some mount shows. */
static void find_cgroups(const char *root, const char *controller, Cgroups *cgroups) {
    char group[PATH_MAX];
    char line[LINE_BYTES];
    cgroups->length = 0;
    if (!find_own_cgroup(root, controller, group))
        return;
    FILE *stream = open_in(root, "proc/self/mountinfo");
    while (next_line(stream, line)) {
        /* The fields are: id parent device top mount options [tags] - type source super-options. */
        char *head = line;
        char *tail = strstr(line, " - ");
        if (!tail)
            continue;
        tail += strlen(" - ");
        const char *type = strsep(&tail, " ");
        strsep(&tail, " ");
        if (!tail || strcmp(type, controller ? "cgroup" : "cgroup2") != 0 ||
            (controller && !list_contains(tail, controller)))
            continue;
        for (int field = 0; field < 3; field++)
            strsep(&head, " ");
        char *top = strsep(&head, " ");
        char *mount = strsep(&head, " ");
        if (!top || !mount)
            continue;
        unescape_octal(top);
        unescape_octal(mount);
        const char *below = path_below(top, group);
        if (below)
            add_up_to_mount(cgroups, root, mount, below);
    }
    close_stream(stream);
}

static uint64_t least_over(const Cgroups *cgroups, uint64_t (*measure)(const char *folder)) {
    uint64_t least = UNLIMITED;
    for (size_t at = 0; at < cgroups->length; at += strlen(cgroups->folders + at) + 1)
        least = min_u64(least, measure(cgroups->folders + at));
    return least;
}

static uint64_t memory_left(uint64_t limit, uint64_t used, uint64_t reclaimable) {
    return subtract(limit, subtract(used, reclaimable));
}

/* Only active_file and inactive_file can be reclaimed. The totals "file" and "cache" also count tmpfs and
 * locked pages. */
static uint64_t memory_left_v2(const char *folder) {
    uint64_t limit = min_u64(kernel_file_number(folder, "memory.max", "", UNLIMITED),
                             kernel_file_number(folder, "memory.high", "", UNLIMITED));
    uint64_t used = kernel_file_number(folder, "memory.current", "", 0);
    uint64_t reclaimable = kernel_file_number(folder, "memory.stat", "active_file ", 0) +
                           kernel_file_number(folder, "memory.stat", "inactive_file ", 0);
    return memory_left(limit, used, reclaimable);
}

/* The hierarchical limit covers ancestors that a container cannot see. */
static uint64_t memory_left_v1(const char *folder) {
    uint64_t limit =
        min_u64(kernel_file_number(folder, "memory.limit_in_bytes", "", UNLIMITED),
                kernel_file_number(folder, "memory.stat", "hierarchical_memory_limit ", UNLIMITED));
    uint64_t used = kernel_file_number(folder, "memory.usage_in_bytes", "", 0);
    uint64_t reclaimable = kernel_file_number(folder, "memory.stat", "total_active_file ", 0) +
                           kernel_file_number(folder, "memory.stat", "total_inactive_file ", 0);
    return memory_left(limit, used, reclaimable);
}

void memory_gauge_init(MemoryGauge *gauge, const char *root) {
    gauge->root = root;
    find_cgroups(root, "memory", &gauge->v1);
    find_cgroups(root, NULL, &gauge->v2);
}

uint64_t memory_gauge_read(const MemoryGauge *gauge) {
    uint64_t kib = kernel_file_number(gauge->root, "proc/meminfo", "MemAvailable:", UNLIMITED);
    uint64_t machine =
        kib != UNLIMITED ? kib * KIB : (uint64_t)sysconf(_SC_AVPHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    return min_u64(machine,
                   min_u64(least_over(&gauge->v1, memory_left_v1), least_over(&gauge->v2, memory_left_v2)));
}

uint64_t machine_available_memory_under(const char *root) {
    MemoryGauge gauge;
    memory_gauge_init(&gauge, root);
    return memory_gauge_read(&gauge);
}

uint64_t machine_available_memory(void) {
    return machine_available_memory_under("");
}

/* Rounds down: threads that meet at barriers all stall when the quota throttles one of them. */
static uint64_t whole_cpus(uint64_t quota, uint64_t period) {
    return quota == UNLIMITED || period == 0 ? UNLIMITED : quota / period;
}

static uint64_t cpu_quota_v2(const char *folder) {
    return whole_cpus(kernel_file_word(folder, "cpu.max", "", 0, UNLIMITED),
                      kernel_file_word(folder, "cpu.max", "", 1, 0));
}

static uint64_t cpu_quota_v1(const char *folder) {
    return whole_cpus(kernel_file_number(folder, "cpu.cfs_quota_us", "", UNLIMITED),
                      kernel_file_number(folder, "cpu.cfs_period_us", "", 0));
}

/* Tells whether a list of CPUs such as "0-7,16" has this one. */
static bool cpu_list_contains(const char *list, uint16_t cpu) {
    while (*list >= '0' && *list <= '9') {
        char *end;
        unsigned long first = strtoul(list, &end, 10);
        unsigned long last = *end == '-' ? strtoul(end + 1, &end, 10) : first;
        if (first <= cpu && cpu <= last)
            return true;
        list = *end == ',' ? end + 1 : end;
    }
    return false;
}

static uint64_t cpu_number(const char *root, uint16_t cpu, const char *file, uint64_t fallback) {
    char name[96];
    snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%u/%s", cpu, file);
    return kernel_file_number(root, name, "", fallback);
}

/* Counts the performance cores among the CPUs, or all their cores if those are too few. An Intel hybrid lists
 * its performance cores under cpu_core (the kernel's tools/perf/Documentation/intel-hybrid.txt). Other
 * processors give each CPU a relative capacity (Documentation/ABI/testing/sysfs-devices-system-cpu), and a
 * core counts if it has more than half of the largest. */
static uint64_t count_cores(const char *root, const uint16_t *cpus, size_t cpu_count) {
    char intel_list[KERNEL_FILE_BYTES];
    kernel_file_read(root, "sys/devices/cpu_core/cpus", intel_list);
    uint64_t largest = 0;
    for (size_t i = 0; i < cpu_count; i++)
        largest = max_u64(largest, cpu_number(root, cpus[i], "cpu_capacity", 0));
    bool seen[MAX_CPUS] = {false};
    uint64_t cores = 0;
    uint64_t fast_cores = 0;
    for (size_t i = 0; i < cpu_count; i++) {
        /* A core is named by the first of its hardware threads. */
        uint64_t core = cpu_number(root, cpus[i], "topology/thread_siblings_list", cpus[i]) % MAX_CPUS;
        if (seen[core])
            continue;
        seen[core] = true;
        cores++;
        if (*intel_list ? cpu_list_contains(intel_list, cpus[i])
                        : cpu_number(root, cpus[i], "cpu_capacity", 0) > largest / 2)
            fast_cores++;
    }
    return fast_cores >= MIN_PERFORMANCE_CORES ? fast_cores : cores;
}

uint32_t machine_default_threads_under(const char *root, const uint16_t *cpus, size_t cpu_count) {
    uint64_t cores = count_cores(root, cpus, cpu_count);
    Cgroups v1;
    Cgroups v2;
    find_cgroups(root, "cpu", &v1);
    find_cgroups(root, NULL, &v2);
    uint64_t quota = min_u64(least_over(&v1, cpu_quota_v1), least_over(&v2, cpu_quota_v2));
    return (uint32_t)max_u64(1, min_u64(cores, quota));
}

uint32_t machine_default_threads(void) {
    cpu_set_t mask[MAX_CPUS / CPU_SETSIZE];
    uint16_t cpus[MAX_CPUS];
    size_t count = 0;
    bool have_mask = sched_getaffinity(0, sizeof mask, mask) == 0;
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    for (int cpu = 0; cpu < MAX_CPUS; cpu++)
        if (have_mask ? CPU_ISSET_S(cpu, sizeof mask, mask) : cpu < online)
            cpus[count++] = (uint16_t)cpu;
    return machine_default_threads_under("", cpus, count);
}

uint64_t process_resident_bytes(void) {
    return kernel_file_number("/proc/self", "status", "VmRSS:", 0) * KIB;
}

uint64_t process_peak_resident_bytes(void) {
    return kernel_file_number("/proc/self", "status", "VmHWM:", 0) * KIB;
}
