/* Creates and destroys the CPU device, and copies rows to and from it. All of its memory is allocated
 * here. */
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu/sparse.h"
#include "kernels/cpu/state.h"

enum { MAX_THREADS = 4096 };

static void upload(Device *device, Buffer to, const float *from) {
    (void)device;
    for (size_t row = 0; row < to.rows; row++)
        memmove(buffer_row(to, row), from + row * to.columns, to.columns * sizeof(float));
}

static void download(Device *device, float *to, Buffer from) {
    (void)device;
    for (size_t row = 0; row < from.rows; row++)
        memmove(to + row * from.columns, buffer_row(from, row), from.columns * sizeof(float));
}

static Status wait_for_nothing(Device *device) {
    (void)device;
    return STATUS_OK;
}

static void destroy(Device *device) {
    pool_destroy(cpu_of(device)->pool);
    free(device);
}

static size_t state_bytes(uint32_t threads) {
    return sizeof(Cpu) + threads * sizeof(ThreadScratch);
}

size_t cpu_device_bytes(const CpuOptions *options) {
    uint32_t threads = (uint32_t)max_u64(options->threads, 1);
    return state_bytes(threads) + pool_bytes(threads);
}

Status cpu_device_create(const CpuOptions *options, Device **device) {
    if (options->threads < 1 || options->threads > MAX_THREADS)
        return FAIL(STATUS_INVALID, "cannot use %u threads: choose from 1 to %d", options->threads,
                    MAX_THREADS);
    if (!cpu_level_available(options->level))
        return FAIL(STATUS_UNSUPPORTED, "this processor cannot run the CPU level %s: its best is %s",
                    cpu_level_name(options->level), cpu_level_name(cpu_level_best()));
    Cpu *cpu = aligned_alloc(_Alignof(Cpu), state_bytes(options->threads));
    if (!cpu)
        return FAIL_NO_MEMORY();
    Status status = pool_create(options->threads, &cpu->pool);
    if (status != STATUS_OK) {
        free(cpu);
        return status;
    }
    cpu->threads = options->threads;
    kernels_init(&cpu->kernels, options->level);
    cpu->ops =
        (DeviceOps){.upload = upload, .download = download, .wait = wait_for_nothing, .destroy = destroy};
    cpu_fill_multiply(&cpu->ops);
    cpu_fill_transposed(&cpu->ops);
    cpu_fill_routing(&cpu->ops);
    cpu_fill_rows(&cpu->ops);
    cpu_fill_kv(&cpu->ops);
    cpu_fill_attention(&cpu->ops);
    cpu_fill_recurrent(&cpu->ops);
    cpu_fill_mixing(&cpu->ops);
    cpu->ops.sparse = &cpu_sparse_ops;
    cpu->device = (Device){.ops = &cpu->ops, .name = "cpu", .is_host = true};
    *device = &cpu->device;
    return STATUS_OK;
}

Pool *cpu_device_pool(Device *device) {
    return cpu_of(device)->pool;
}
