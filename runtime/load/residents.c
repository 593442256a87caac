/* Reads a network's resident weights into one region, many at a time and around the page cache. Matrices
 * that go to the GPU pass through a region of their own, one by one. */
#include <string.h>

#include "runtime/forward/network.h"

enum { LOAD_ALIGNMENT = 64, VRAM_ALIGNMENT = 256, MAX_READS = 16 };

typedef struct Loading Loading;

typedef struct {
    ReadRequest request;
    Loading *loading; /* NULL while it is spare */
    bool hashed;
} ResidentRead;

struct Loading {
    ReadQueue *queue;
    const Observer *observer;
    ResidentRead reads[MAX_READS];
    uint32_t active;
    uint64_t done, total;
    Network *network; /* its resident_hash is a sum, since planes come in any order */
    Status status;
};

/* Returns the bytes of a resident's widened or derived form, or 0 for a matrix that is used as it is stored.
 */
static size_t converted_bytes(const Resident *resident) {
    size_t bytes = resident->host_bytes;
    if (resident->vector)
        bytes = (size_t)resident->vector->rows * resident->vector->columns * sizeof(float);
    else if (resident->matrix && resident->derive)
        bytes = matrix_bytes(resident->matrix);
    return round_up(bytes, LOAD_ALIGNMENT);
}

/* The stored form of a derived matrix is large and is not needed afterwards, so all are read into one staging
 * area in turn. */
static bool is_staged(const Resident *resident) {
    return resident->matrix && resident->derive;
}

static size_t read_bytes(const Resident *resident) {
    size_t bytes = 0;
    for (uint32_t i = 0; i < resident->stored.plane_count; i++)
        bytes += read_span(resident->stored.planes[i]);
    return bytes;
}

static bool is_on_gpu(const Network *network, const Resident *resident) {
    return !resident->host && network_place(network, resident->layer) == ON_GPU;
}

static bool leaves_the_host(const Network *network, const Resident *resident) {
    return resident->matrix && is_on_gpu(network, resident);
}

/* The sizes of the region's parts, in their order: weights as stored, the staging area, and converted
 * weights. */
typedef struct {
    size_t kept, staging, converted;
} RegionParts;

static RegionParts measure_parts(const Network *network) {
    RegionParts parts = {0};
    for (const Resident *resident = network->residents; resident; resident = resident->next) {
        if (leaves_the_host(network, resident))
            continue;
        if (is_staged(resident))
            parts.staging = max_u64(parts.staging, read_bytes(resident));
        else
            parts.kept += read_bytes(resident);
        parts.converted += converted_bytes(resident);
    }
    return parts;
}

size_t network_resident_bytes(const Network *network) {
    RegionParts parts = measure_parts(network);
    return parts.kept + parts.staging + parts.converted +
           (network->keeps_quantised_routers ? quantised_routers_bytes(network->quantised_routers) : 0);
}

/* Returns the bytes of one plane of a matrix or vector in its final form, or 0 if it has no such plane. */
static size_t plane_bytes(const Resident *resident, uint32_t plane) {
    const Matrix *matrix = resident->matrix;
    if (!matrix)
        return plane == 0 ? converted_bytes(resident) : 0;
    if (!resident->derive)
        return plane < resident->stored.plane_count ? resident->stored.planes[plane].length : 0;
    return plane < type_traits(matrix->type)->plane_count
               ? matrix_plane_rows(matrix, plane) * matrix_plane_row_bytes(matrix, plane)
               : 0;
}

size_t network_vram_bytes(const Network *network) {
    size_t bytes = 0;
    for (const Resident *resident = network->residents; resident; resident = resident->next)
        for (uint32_t plane = 0; plane < PLANE_COUNT && is_on_gpu(network, resident); plane++)
            bytes += round_up(plane_bytes(resident, plane), VRAM_ALIGNMENT);
    return bytes;
}

size_t network_staging_bytes(const Network *network) {
    size_t bytes = 0;
    for (const Resident *resident = network->residents; resident; resident = resident->next)
        if (leaves_the_host(network, resident))
            bytes = max_u64(bytes, read_bytes(resident) + converted_bytes(resident));
    return bytes;
}

/* Returns where a plane is moved to after it is read: the start of a cache line, which its offset in the file
 * need not be. */
static uint8_t *aligned_plane(uint8_t *buffer, Extent extent) {
    return buffer + read_skip(extent) / LOAD_ALIGNMENT * LOAD_ALIGNMENT;
}

static void plane_read(ReadRequest *request) {
    ResidentRead *read = request->user;
    Loading *loading = read->loading;
    read->loading = NULL;
    loading->active--;
    if (loading->status == STATUS_OK)
        loading->status = read_request_status(request);
    if (loading->status != STATUS_OK)
        return;
    uint8_t *aligned = aligned_plane(request->buffer, request->extent);
    if (aligned != request->buffer + read_skip(request->extent))
        memmove(aligned, request->buffer + read_skip(request->extent), request->extent.length);
    if (read->hashed)
        loading->network->resident_hash += segment_checksum(aligned, request->extent.length);
    loading->done += read_span(request->extent);
    observer_progress(loading->observer, STAGE_LOAD, loading->done, loading->total);
    loading->status = observer_check(loading->observer);
}

static void start_plane(Loading *loading, Extent extent, uint8_t *buffer, bool hashed) {
    while (loading->active == MAX_READS)
        read_queue_advance(loading->queue, true);
    ResidentRead *read = loading->reads;
    while (read->loading)
        read++;
    *read = (ResidentRead){.request = {.extent = extent, .buffer = buffer, .done = plane_read, .user = read},
                           .loading = loading,
                           .hashed = hashed};
    loading->active++;
    read_queue_submit(loading->queue, &read->request, READ_DEMAND);
}

static void start_resident(Loading *loading, const Resident *resident, uint8_t *at) {
    /* A draft head changes no state that is saved, so the model is the same one with or without it. */
    bool hashed = resident->layer < (int)loading->network->layer_count;
    for (uint32_t i = 0; i < resident->stored.plane_count; i++) {
        start_plane(loading, resident->stored.planes[i], at, hashed);
        at += read_span(resident->stored.planes[i]);
    }
}

static Status finish_reads(Loading *loading) {
    while (loading->active > 0)
        read_queue_advance(loading->queue, true);
    return loading->status;
}

static void bind_aliases(const Resident *resident) {
    for (const Resident *alias = resident->aliases; alias; alias = alias->next) {
        if (resident->host)
            *alias->host = *resident->host;
        else if (resident->vector)
            *alias->vector = *resident->vector;
        else if (resident->matrix)
            *alias->matrix = *resident->matrix;
    }
}

/* Converts a resident whose planes have been read to `at`, if it needs that, and points its layer at the
 * result. */
static void bind_resident(Resident *resident, uint8_t *at, uint8_t *converted) {
    const uint8_t *planes[PLANE_COUNT];
    for (uint32_t i = 0; i < resident->stored.plane_count; i++) {
        planes[i] = aligned_plane(at, resident->stored.planes[i]);
        at += read_span(resident->stored.planes[i]);
    }
    Matrix stored = stored_matrix_at(&resident->stored, planes);
    if (resident->derive)
        resident->derive(resident->context, &stored, converted);
    else if (!resident->matrix)
        for (size_t row = 0; row < stored.rows; row++)
            matrix_decode_row(&stored, row, (float *)converted + row * stored.columns);

    if (resident->host) {
        *resident->host = converted;
    } else if (resident->vector) {
        resident->values = (float *)converted;
        resident->vector->memory = (DeviceMemory *)converted;
    } else if (is_staged(resident)) {
        matrix_place(resident->matrix, converted);
    } else if (resident->matrix) {
        *resident->matrix = stored;
    }
    bind_aliases(resident);
}

Status network_load(Network *network, ReadQueue *queue, const Observer *observer) {
    TRY(region_map(network_resident_bytes(network), &network->resident_memory));
    network->resident_hash = 0;
    Loading loading = {.queue = queue, .observer = observer, .network = network};
    for (const Resident *resident = network->residents; resident; resident = resident->next)
        loading.total += leaves_the_host(network, resident) ? 0 : read_bytes(resident);
    uint8_t *at = network->resident_memory.data;
    for (const Resident *resident = network->residents; resident && !loading.status;
         resident = resident->next) {
        if (is_staged(resident) || leaves_the_host(network, resident))
            continue;
        start_resident(&loading, resident, at);
        at += read_bytes(resident);
    }
    TRY(finish_reads(&loading));

    uint8_t *staging = at;
    uint8_t *converted = staging + measure_parts(network).staging;
    at = network->resident_memory.data;
    for (Resident *resident = network->residents; resident; resident = resident->next) {
        if (leaves_the_host(network, resident))
            continue;
        if (is_staged(resident)) {
            start_resident(&loading, resident, staging);
            TRY(finish_reads(&loading));
            bind_resident(resident, staging, converted);
        } else {
            bind_resident(resident, at, converted);
            at += read_bytes(resident);
        }
        converted += converted_bytes(resident);
    }
    if (network->keeps_quantised_routers)
        quantised_routers_make(network->quantised_routers, converted);
    return STATUS_OK;
}

/* Copies from memory that is not pinned, so the host's may be reused at once. Returns the end in VRAM. */
static uint8_t *move_to_gpu(const Resident *resident, Gpu *gpu, uint8_t *vram) {
    for (uint32_t plane = 0; plane < PLANE_COUNT && plane_bytes(resident, plane) > 0; plane++) {
        const void *from =
            resident->matrix ? (const void *)resident->matrix->planes[plane].data : resident->values;
        gpu->ops->copy_in(gpu, GPU_COMPUTE, (DeviceMemory *)vram, from, plane_bytes(resident, plane));
        if (resident->matrix)
            resident->matrix->planes[plane].data = vram;
        else
            resident->vector->memory = (DeviceMemory *)vram;
        vram += round_up(plane_bytes(resident, plane), VRAM_ALIGNMENT);
    }
    bind_aliases(resident);
    return vram;
}

Status network_load_vram(Network *network, ReadQueue *queue, Gpu *gpu, DeviceMemory *vram,
                         const Observer *observer) {
    Region staging;
    TRY(region_map(network_staging_bytes(network), &staging));
    Loading loading = {.queue = queue, .observer = observer, .network = network};
    for (const Resident *resident = network->residents; resident; resident = resident->next)
        loading.total += leaves_the_host(network, resident) ? read_bytes(resident) : 0;
    uint8_t *at = (uint8_t *)vram;
    for (Resident *resident = network->residents; resident; resident = resident->next) {
        if (leaves_the_host(network, resident)) {
            start_resident(&loading, resident, staging.data);
            if (finish_reads(&loading) != STATUS_OK)
                break;
            bind_resident(resident, staging.data, staging.data + read_bytes(resident));
        }
        if (is_on_gpu(network, resident))
            at = move_to_gpu(resident, gpu, at);
    }
    Status status = loading.status ? loading.status : gpu->device.ops->wait(&gpu->device);
    region_unmap(&staging);
    return status;
}

Buffer network_host_vector(const Network *network, const Buffer *vector) {
    Buffer host = *vector;
    for (const Resident *resident = network->residents; resident && host.memory; resident = resident->next)
        if (resident->vector == vector)
            host.memory = (DeviceMemory *)resident->values;
    return host;
}
