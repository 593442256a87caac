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

static size_t widened_bytes(const Resident *resident) {
    return resident->vector ? round_up(resident->stored.columns * sizeof(float), LOAD_ALIGNMENT) : 0;
}

static size_t read_bytes(const Resident *resident) {
    size_t bytes = 0;
    for (uint32_t i = 0; i < resident->stored.plane_count; i++)
        bytes += read_span(resident->stored.planes[i]);
    return bytes;
}

size_t network_resident_bytes(const Network *network) {
    size_t bytes = 0;
    for (const Resident *resident = network->residents; resident; resident = resident->next)
        bytes += read_bytes(resident) + widened_bytes(resident);
    return bytes;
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

/* Returns the end of the resident's part of the region. */
static uint8_t *locate(const Resident *resident, uint8_t *at, Matrix *matrix) {
    const uint8_t *planes[PLANE_COUNT];
    for (uint32_t i = 0; i < resident->stored.plane_count; at += read_span(resident->stored.planes[i++]))
        planes[i] = plane_home(at, resident->stored.planes[i]);
    *matrix = stored_matrix_at(&resident->stored, planes);
    return at;
}

static void bind_residents(const Network *network, size_t widened_start) {
    uint8_t *at = network->resident_memory.data, *widened = at + widened_start;
    for (const Resident *resident = network->residents; resident; resident = resident->next) {
        Matrix matrix;
        at = locate(resident, at, &matrix);
        if (resident->matrix) {
            *resident->matrix = matrix;
        } else {
            matrix_decode_row(&matrix, 0, (float *)widened);
            resident->vector->memory = (DeviceMemory *)widened;
            widened += widened_bytes(resident);
        }
    }
}

Status network_load(Network *network, ReadQueue *queue, const Observer *observer) {
    TRY(region_map(network_resident_bytes(network), &network->resident_memory));
    Loading loading = {.queue = queue, .observer = observer};
    for (const Resident *resident = network->residents; resident; resident = resident->next)
        loading.total += read_bytes(resident);
    uint8_t *at = network->resident_memory.data;
    for (const Resident *resident = network->residents; resident && !loading.status;
         resident = resident->next)
        for (uint32_t i = 0; i < resident->stored.plane_count; at += read_span(resident->stored.planes[i++]))
            start_plane(&loading, resident->stored.planes[i], at);
    while (loading.active > 0)
        read_queue_advance(queue, true);
    TRY(loading.status);
    bind_residents(network, loading.total);
    return STATUS_OK;
}
