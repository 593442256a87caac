/* The modelled host: its clock, memory, disk and CPU. Each __wrap_ function replaces the library's own. */
#include <math.h>
#include <sys/mman.h>

#include "cache/vram/vram_share.h"
#include "io/base/machine.h"
#include "io/base/region.h"
#include "io/queue/backend.h"
#include "runtime/model.h"
#include "tests/gpu/model/machine.h"

#define RAM_BYTES (64 * GIB)
#define PROGRAM_BYTES (16 * MIB)
/* Copies are cut at the edges of pinned pieces. Aligning to a whole piece makes that the same in every run.
 */
#define REGION_ALIGNMENT (32 * MIB)
/* As kernels/device.h promises. */
#define POLL_SECONDS 50e-6

enum { MOST_PIECES = 1024 };

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names. */
__typeof__(clock_gettime) __wrap_clock_gettime;
__typeof__(cpu_device_create) __wrap_cpu_device_create, __real_cpu_device_create;
__typeof__(machine_available_memory) __wrap_machine_available_memory;
__typeof__(memory_watch_start) __wrap_memory_watch_start;
__typeof__(model_test_gpu) __wrap_model_test_gpu;
__typeof__(process_resident_bytes) __wrap_process_resident_bytes, __wrap_process_peak_resident_bytes;
__typeof__(region_map) __wrap_region_map;
__typeof__(region_populate) __wrap_region_populate;
__typeof__(uring_backend_create) __wrap_uring_backend_create;
/* NOLINTEND(bugprone-reserved-identifier) */

ModelledMachine modelled;

int __wrap_clock_gettime(clockid_t clock, struct timespec *time) {
    (void)clock;
    time->tv_sec = (time_t)modelled.now;
    time->tv_nsec = (long)((modelled.now - (double)time->tv_sec) * 1e9);
    return 0;
}

uint64_t __wrap_machine_available_memory(void) {
    return RAM_BYTES;
}

uint64_t __wrap_process_resident_bytes(void) {
    return PROGRAM_BYTES;
}

uint64_t __wrap_process_peak_resident_bytes(void) {
    return PROGRAM_BYTES;
}

Status __wrap_memory_watch_start(offload_model *model, MemoryWatch **out) {
    (void)model;
    *out = NULL;
    return STATUS_OK;
}

/* The card is taken to pass every check. */
Status __wrap_model_test_gpu(offload_model *model, const Observer *observer) {
    (void)observer;
    for (FastPath path = 0; path < FAST_PATH_COUNT; path++)
        model->gpu->fast_paths[path] = true;
    return STATUS_OK;
}

void *reserve_addresses(size_t bytes, size_t alignment) {
    uint8_t *start = mmap(NULL, bytes + alignment, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start == MAP_FAILED ? NULL : start + (round_up((uintptr_t)start, alignment) - (uintptr_t)start);
}

Status __wrap_region_map(size_t size, Region *region) {
    *region = (Region){reserve_addresses(size, REGION_ALIGNMENT), round_up(size, DIRECT_ALIGNMENT)};
    return region->data ? STATUS_OK : FAIL_NO_MEMORY();
}

Status __wrap_region_populate(Region part, uint32_t threads, const Observer *observer) {
    (void)part;
    (void)threads;
    (void)observer;
    return STATUS_OK;
}

/* The disk reads one piece after another, at its full rate. */
static struct {
    ReadPiece *pieces[MOST_PIECES];
    double ends[MOST_PIECES];
    size_t started, reaped;
    double free_at;
} disk;

static void start_piece(ReadBackend *backend, ReadPiece *piece) {
    (void)backend;
    double seconds = piece->length / modelled.constants.disk_rate;
    modelled.counters.disk_seconds += seconds;
    disk.free_at = fmax(disk.free_at, modelled.now) + seconds;
    piece->result = (int)min_u64(piece->length, subtract(piece->file->size, piece->offset));
    disk.pieces[disk.started % MOST_PIECES] = piece;
    disk.ends[disk.started % MOST_PIECES] = disk.free_at;
    disk.started++;
}

static ReadPiece *reap_piece(ReadBackend *backend, bool wait) {
    (void)backend;
    size_t oldest = disk.reaped % MOST_PIECES;
    if (disk.reaped == disk.started || (!wait && disk.ends[oldest] > modelled.now))
        return NULL;
    modelled.now = fmax(modelled.now, disk.ends[oldest]);
    disk.reaped++;
    return disk.pieces[oldest];
}

static void destroy_disk(ReadBackend *backend) {
    (void)backend;
}

Status __wrap_uring_backend_create(uint32_t depth, ReadBackend **backend) {
    static ReadBackend modelled_disk = {
        .name = "modelled", .start = start_piece, .reap = reap_piece, .destroy = destroy_disk};
    *backend = &modelled_disk;
    return depth <= MOST_PIECES ? STATUS_OK : FAIL(STATUS_INVALID, "the modelled disk's queue is too short");
}

/* The CPU takes as long as it takes to read the weights. No rate of arithmetic is among the constants, so
 * further tokens cost what the engine itself assumes. */
static void multiply_on_cpu(Device *device, const Operand *input, const Product *products, size_t count) {
    (void)input;
    double work = 0;
    for (const Product *product = products; product < products + count; product++)
        work += share_work(matrix_bytes(product->weights) + (product->gate ? matrix_bytes(product->gate) : 0),
                           product->out.rows);
    double seconds = work / modelled.constants.cpu_rate;
    modelled.counters.cpu_seconds += seconds;
    double end = modelled.now + seconds;
    while (modelled.now < end) {
        modelled.now = fmin(modelled.now + POLL_SECONDS, end);
        if (device->poll)
            device->poll(device->poll_user);
    }
}

Status __wrap_cpu_device_create(const CpuOptions *options, Device **device) {
    static DeviceOps ops;
    TRY(__real_cpu_device_create(options, device));
    ops = *(*device)->ops;
    ops.multiply = multiply_on_cpu;
    ops.multiply_twice = NULL;
    (*device)->ops = &ops;
    return STATUS_OK;
}
