/* Reads a network's resident weights into one region, many at a time and around the page cache. */
#include <stdlib.h>
#include <string.h>

#include "runtime/network.h"

enum { LOAD_ALIGNMENT = 64, MAX_READS = 16 };

typedef struct Loading Loading;

typedef struct {
    ReadRequest request;
    Loading *loading; /* NULL while it is spare */
} PlaneRead;

struct Loading {
    ReadQueue *queue;
    const Observer *observer;
    PlaneRead reads[MAX_READS];
    uint32_t active;
    uint64_t done, total;
    Status status;
};

/* Of what is made from the stored weights. */
static size_t made_bytes(const Resident *resident) {
    size_t bytes = resident->host_bytes;
    if (resident->vector)
        bytes = (size_t)resident->vector->rows * resident->vector->columns * sizeof(float);
    else if (resident->matrix && resident->derive)
        bytes = matrix_bytes(resident->matrix);
    return round_up(bytes, LOAD_ALIGNMENT);
}

/* What a matrix is derived from is large, so these take turns in one place. */
static bool is_staged(const Resident *resident) {
    return resident->matrix && resident->derive;
}

static size_t read_bytes(const Resident *resident) {
    size_t bytes = 0;
    for (uint32_t i = 0; i < resident->stored.plane_count; i++)
        bytes += read_span(resident->stored.planes[i]);
    return bytes;
}

/* The parts of the region, in their order. */
typedef struct {
    size_t kept, staging, made;
} Parts;

static Parts measure_parts(const Network *network) {
    Parts parts = {0};
    for (const Resident *resident = network->residents; resident; resident = resident->next) {
        if (is_staged(resident))
            parts.staging = max_u64(parts.staging, read_bytes(resident));
        else
            parts.kept += read_bytes(resident);
        parts.made += made_bytes(resident);
    }
    return parts;
}

size_t network_resident_bytes(const Network *network) {
    Parts parts = measure_parts(network);
    return parts.kept + parts.staging + parts.made;
}

/* Where a plane ends up: on a cache line, which its offset in the file need not be. */
static uint8_t *plane_home(uint8_t *buffer, Extent extent) {
    return buffer + read_skip(extent) / LOAD_ALIGNMENT * LOAD_ALIGNMENT;
}

static void plane_read(ReadRequest *request) {
    PlaneRead *read = request->user;
    Loading *loading = read->loading;
    read->loading = NULL;
    loading->active--;
    if (loading->status == STATUS_OK)
        loading->status = read_request_status(request);
    if (loading->status != STATUS_OK)
        return;
    uint8_t *home = plane_home(request->buffer, request->extent);
    if (home != request->buffer + read_skip(request->extent))
        memmove(home, request->buffer + read_skip(request->extent), request->extent.length);
    observer_progress(loading->observer, STAGE_LOAD, loading->done += read_span(request->extent),
                      loading->total);
    loading->status = observer_check(loading->observer);
}

static void start_plane(Loading *loading, Extent extent, uint8_t *buffer) {
    while (loading->active == MAX_READS)
        read_queue_advance(loading->queue, true);
    PlaneRead *read = loading->reads;
    while (read->loading)
        read++;
    *read = (PlaneRead){{.extent = extent, .buffer = buffer, .done = plane_read, .user = read}, loading};
    loading->active++;
    read_queue_submit(loading->queue, &read->request, READ_DEMAND);
}

static void start_resident(Loading *loading, const Resident *resident, uint8_t *at) {
    for (uint32_t i = 0; i < resident->stored.plane_count; at += read_span(resident->stored.planes[i++]))
        start_plane(loading, resident->stored.planes[i], at);
}

static Status finish_reads(Loading *loading) {
    while (loading->active > 0)
        read_queue_advance(loading->queue, true);
    return loading->status;
}

/* Its planes have been read to `at`. */
static void bind_resident(const Resident *resident, uint8_t *at, uint8_t *made) {
    const uint8_t *planes[PLANE_COUNT];
    for (uint32_t i = 0; i < resident->stored.plane_count; at += read_span(resident->stored.planes[i++]))
        planes[i] = plane_home(at, resident->stored.planes[i]);
    Matrix stored = stored_matrix_at(&resident->stored, planes);
    if (resident->derive)
        resident->derive(resident->context, &stored, made);
    for (size_t row = 0; !resident->derive && !resident->matrix && row < stored.rows; row++)
        matrix_decode_row(&stored, row, (float *)made + row * stored.columns);

    if (resident->host)
        *resident->host = made;
    else if (resident->vector)
        resident->vector->memory = (DeviceMemory *)made;
    else if (resident->derive)
        matrix_place(resident->matrix, made);
    else
        *resident->matrix = stored;
}

Status network_load(Network *network, ReadQueue *queue, const Observer *observer) {
    TRY(region_map(network_resident_bytes(network), &network->resident_memory));
    Loading loading = {.queue = queue, .observer = observer};
    for (const Resident *resident = network->residents; resident; resident = resident->next)
        loading.total += read_bytes(resident);
    uint8_t *at = network->resident_memory.data;
    for (const Resident *resident = network->residents; resident && !loading.status;
         resident = resident->next) {
        if (is_staged(resident))
            continue;
        start_resident(&loading, resident, at);
        at += read_bytes(resident);
    }
    TRY(finish_reads(&loading));

    uint8_t *staging = at, *made = staging + measure_parts(network).staging;
    at = network->resident_memory.data;
    for (const Resident *resident = network->residents; resident; resident = resident->next) {
        if (is_staged(resident)) {
            start_resident(&loading, resident, staging);
            TRY(finish_reads(&loading));
        }
        bind_resident(resident, is_staged(resident) ? staging : at, made);
        at += is_staged(resident) ? 0 : read_bytes(resident);
        made += made_bytes(resident);
    }
    return STATUS_OK;
}
