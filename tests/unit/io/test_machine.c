#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "io/base/basics.h"
#include "io/base/disk.h"
#include "io/base/machine.h"
#include "tests/unit/support.h"

#define V2_MOUNT "35 24 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate\n"

static char tree[32];

static void put(const char *name, const char *text) {
    char path[256];
    snprintf(path, sizeof path, "%s/%s", tree, name);
    scratch_file(path, text, strlen(text));
}

/* A new machine with 1,024,000 bytes available. Returns its root. */
static const char *start_tree(const char *cgroup, const char *mountinfo) {
    static int count;
    snprintf(tree, sizeof tree, "machine%d", count++);
    put("proc/meminfo", "MemTotal:        4000 kB\nMemFree:   10 kB\nMemAvailable:    1000 kB\n");
    put("proc/self/cgroup", cgroup);
    put("proc/self/mountinfo", mountinfo);
    return scratch_path(tree);
}

static void without_a_tighter_limit_memory_is_what_the_kernel_says(void **state) {
    (void)state;
    const char *root = start_tree("0::/job\n", V2_MOUNT);
    put("sys/fs/cgroup/job/memory.max", "max\n");
    put("sys/fs/cgroup/job/memory.current", "900000\n");
    assert_int_equal(machine_available_memory_under(root), 1024000);
    put("sys/fs/cgroup/job/memory.max", "9000000\n");
    assert_int_equal(machine_available_memory_under(root), 1024000);
    assert_int_equal(machine_available_memory_under(start_tree("garbage\n::\n", "1 2 - \n - cgroup2 x y\n")),
                     1024000);
}

static void v2_counts_page_cache_as_free_and_takes_the_tightest_ancestor(void **state) {
    (void)state;
    const char *root = start_tree("0::/slice/job\n", V2_MOUNT);
    put("sys/fs/cgroup/slice/job/memory.max", "8000\n");
    put("sys/fs/cgroup/slice/job/memory.current", "7000\n");
    put("sys/fs/cgroup/slice/job/memory.stat",
        "anon 1000\nfile 6000\nshmem 1000\ninactive_file 3000\nactive_file 2000\n");
    assert_int_equal(machine_available_memory_under(root), 6000);
    put("sys/fs/cgroup/slice/job/memory.high", "5000\n");
    assert_int_equal(machine_available_memory_under(root), 3000);
    put("sys/fs/cgroup/slice/memory.max", "20000\n");
    put("sys/fs/cgroup/slice/memory.current", "19500\n");
    assert_int_equal(machine_available_memory_under(root), 500);
    put("sys/fs/cgroup/slice/memory.high", "19000\n");
    assert_int_equal(machine_available_memory_under(root), 0);
}

static void v1_is_found_in_a_container_that_mounts_only_its_own_group(void **state) {
    (void)state;
    const char *root =
        start_tree("5:cpuset:/\n4:blkio,memory:/docker/abc/job\n0::/\n",
                   "40 30 0:33 /docker/ab /decoy rw - cgroup cgroup rw,memory\n"
                   "41 30 0:34 / /decoy rw - cgroup cgroup rw,cpuset\n"
                   "42 30 0:33 /docker/abc /my\\040groups rw master:1 - cgroup none rw,blkio,memory\n");
    put("decoy/memory.limit_in_bytes", "1\n");
    put("my groups/job/memory.limit_in_bytes", "9223372036854771712\n");
    put("my groups/memory.limit_in_bytes", "9000\n");
    put("my groups/memory.usage_in_bytes", "8000\n");
    put("my groups/memory.stat", "inactive_file 1\ntotal_inactive_file 4000\ntotal_active_file 1000\n");
    assert_int_equal(machine_available_memory_under(root), 6000);
    put("my groups/job/memory.stat", "hierarchical_memory_limit 2500\n");
    assert_int_equal(machine_available_memory_under(root), 2500);
}

static void a_cgroup_namespace_has_its_limit_at_the_top_of_the_mount(void **state) {
    (void)state;
    static char mounts[20000];
    snprintf(mounts, sizeof mounts, "20 1 0:20 / / rw - overlay overlay rw,lowerdir=%018000d\n" V2_MOUNT, 0);
    const char *root = start_tree("0::/\n", mounts);
    put("sys/fs/cgroup/memory.max", "4096\n");
    assert_int_equal(machine_available_memory_under(root), 4096);
    put("proc/self/mountinfo", "35 24 0:30 /../.. /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n");
    assert_int_equal(machine_available_memory_under(root), 4096);
}

static void threads_are_physical_cores_within_affinity_and_quota(void **state) {
    (void)state;
    const char *root = start_tree("3:cpu,cpuacct:/job\n0::/slice/job\n",
                                  V2_MOUNT "36 24 0:31 / /v1 rw - cgroup cgroup rw,cpu,cpuacct\n");
    const uint16_t all[] = {0, 1, 2, 3, 4, 5, 6, 7}, two_cores[] = {1, 5, 6};
    assert_int_equal(machine_default_threads_under(root, all, 8), 8);
    for (int cpu = 0; cpu < 8; cpu++) {
        char name[96], siblings[32];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
        snprintf(siblings, sizeof siblings, "%d,%d\n", cpu % 4, cpu % 4 + 4);
        put(name, siblings);
    }
    put("sys/fs/cgroup/slice/job/cpu.max", "max 100000\n");
    put("v1/job/cpu.cfs_quota_us", "-1\n");
    put("v1/job/cpu.cfs_period_us", "100000\n");
    assert_int_equal(machine_default_threads_under(root, all, 8), 4);
    assert_int_equal(machine_default_threads_under(root, two_cores, 3), 2);
    put("sys/fs/cgroup/slice/cpu.max", "175000 50000\n");
    assert_int_equal(machine_default_threads_under(root, all, 8), 3);
    put("v1/job/cpu.cfs_quota_us", "200000\n");
    assert_int_equal(machine_default_threads_under(root, all, 8), 2);
    put("v1/job/cpu.cfs_quota_us", "10000\n");
    assert_int_equal(machine_default_threads_under(root, all, 8), 1);
}

static void put_for_cpus(int first, int last, const char *file, int value) {
    for (int cpu = first; cpu <= last; cpu++) {
        char name[96], text[32];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/%s", cpu, file);
        snprintf(text, sizeof text, "%d\n", value);
        put(name, text);
    }
}

static uint32_t threads_on(const char *root, uint16_t first, uint16_t last) {
    uint16_t cpus[32];
    for (uint16_t cpu = first; cpu <= last; cpu++)
        cpus[cpu - first] = cpu;
    return machine_default_threads_under(root, cpus, last - first + 1u);
}

static void an_intel_hybrid_uses_its_performance_cores(void **state) {
    (void)state;
    const char *root = start_tree("", "");
    for (int cpu = 0; cpu < 16; cpu += 2)
        put_for_cpus(cpu, cpu + 1, "topology/thread_siblings_list", cpu);
    put_for_cpus(0, 23, "cpu_capacity", 1024);
    assert_int_equal(threads_on(root, 0, 23), 16);
    put("sys/devices/cpu_core/cpus", "0-15\n");
    assert_int_equal(threads_on(root, 0, 23), 8);
    assert_int_equal(threads_on(root, 8, 23), 4);
    /* With too few performance cores in the affinity mask, or none, the others count too. */
    assert_int_equal(threads_on(root, 12, 23), 10);
    assert_int_equal(threads_on(root, 16, 23), 8);
    put("sys/devices/cpu_core/cpus", "0-3,10-13,20\n");
    assert_int_equal(threads_on(root, 0, 23), 5);
    put("sys/devices/cpu_core/cpus", "\n");
    assert_int_equal(threads_on(root, 0, 23), 16);
}

static void little_cores_are_told_by_their_capacity(void **state) {
    (void)state;
    const char *root = start_tree("", "");
    put_for_cpus(0, 3, "cpu_capacity", 414);
    put_for_cpus(4, 6, "cpu_capacity", 870);
    put_for_cpus(7, 8, "cpu_capacity", 1024);
    assert_int_equal(threads_on(root, 0, 8), 5);
    assert_int_equal(threads_on(root, 0, 3), 4);
    assert_int_equal(threads_on(root, 0, 5), 6);
}

static void a_partition_has_its_disks_queue(void **state) {
    (void)state;
    const char *root = start_tree("", "");
    put("sys/dev/block/8:0/mq/0", "");
    put("sys/dev/block/8:0/queue/nr_requests", "2\n");
    put("sys/dev/block/8:0/queue/max_sectors_kb", "120\n");
    put("sys/dev/block/8:0/queue/max_segments", "2048\n");
    put("sys/dev/block/8:0/sda1/partition", "1\n");
    char link[PATH_MAX];
    snprintf(link, sizeof link, "%s/sys/dev/block/8:1", root);
    assert_int_equal(symlink("8:0/sda1", link), 0);
    for (unsigned partition = 0; partition < 2; partition++) {
        DiskQueue queue = disk_queue_of(root, makedev(8, partition));
        assert_int_equal(queue.requests, 2);
        assert_int_equal(queue.request_bytes, 120 * KIB);
    }
    put("sys/dev/block/8:0/queue/max_segments", "1\n");
    assert_int_equal(disk_queue_of(root, makedev(8, 1)).request_bytes, sysconf(_SC_PAGESIZE));

    /* A volume's figures say nothing of the disk under it. */
    put("sys/dev/block/253:0/queue/nr_requests", "128\n");
    put("sys/dev/block/253:0/queue/max_sectors_kb", "1280\n");
    put("sys/dev/block/253:0/queue/max_segments", "128\n");
    assert_int_equal(disk_queue_of(root, makedev(253, 0)).requests, 32);
    assert_int_equal(disk_queue_of(root, makedev(0, 45)).requests, 32);
}

static void this_machine_and_process_give_sensible_figures(void **state) {
    (void)state;
    assert_in_range(machine_available_memory(), MIB, sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    assert_in_range(machine_default_threads(), 1, sysconf(_SC_NPROCESSORS_ONLN));
    uint64_t before = process_resident_bytes();
    void *block =
        mmap(NULL, 64 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    assert_ptr_not_equal(block, MAP_FAILED);
    assert_true(process_resident_bytes() >= before + 48 * MIB);
    munmap(block, 64 * MIB);
    assert_true(process_peak_resident_bytes() >= process_resident_bytes() + 48 * MIB);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(without_a_tighter_limit_memory_is_what_the_kernel_says),
        cmocka_unit_test(v2_counts_page_cache_as_free_and_takes_the_tightest_ancestor),
        cmocka_unit_test(v1_is_found_in_a_container_that_mounts_only_its_own_group),
        cmocka_unit_test(a_cgroup_namespace_has_its_limit_at_the_top_of_the_mount),
        cmocka_unit_test(threads_are_physical_cores_within_affinity_and_quota),
        cmocka_unit_test(an_intel_hybrid_uses_its_performance_cores),
        cmocka_unit_test(little_cores_are_told_by_their_capacity),
        cmocka_unit_test(a_partition_has_its_disks_queue),
        cmocka_unit_test(this_machine_and_process_give_sensible_figures),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
