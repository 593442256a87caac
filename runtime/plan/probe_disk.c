/* Measures a disk with reads of a model's own sizes, through the queue that would read its experts. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "formats/hub/settings.h"
#include "runtime/plan/probe.h"

enum {
    READS_TOGETHER = 6, /* about what a layer's misses ask of the disk */
    BUFFERS = 24,       /* reading into memory that the processor has cached can be much faster */
};

#define LONGEST_READ (4 * MIB)
#define STAND_IN_BYTES (128 * MIB)
#define PROBE_SECONDS 0.4
#define MOST_BYTES GIB

/* Opens a file that has no name, in the folder or else in its nearest ancestor that exists. */
static int open_nameless(char *folder) {
    for (;;) {
        int fd = open(folder, O_TMPFILE | O_WRONLY | O_CLOEXEC | O_DIRECT, 0600);
        char *slash = strrchr(folder, '/');
        if (fd >= 0 || access(folder, F_OK) == 0 || !slash || slash == folder)
            return fd;
        *slash = '\0';
    }
}

/* Creates a temporary file where the model would be downloaded to, or returns NULL if that is impossible. Its
 * bytes are random, since some disks compress. */
static File *create_stand_in(const char *name, Region buffer) {
    HubSettings settings;
    int fd = hub_settings_read(name, &settings) == STATUS_OK ? open_nameless(settings.cache) : -1;
    if (fd < 0)
        return NULL;
    uint64_t state = 1;
    uint64_t written = 0;
    for (size_t i = 0; i < LONGEST_READ; i++)
        buffer.data[i] = (uint8_t)random_below(&state, 256);
    while (written < STAND_IN_BYTES && write(fd, buffer.data, LONGEST_READ) == LONGEST_READ)
        written += LONGEST_READ;
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    File *file = NULL;
    if (written == STAND_IN_BYTES && fsync(fd) == 0 && file_open(path, &file) == STATUS_OK)
        file_enable_direct(file);
    close(fd);
    return file;
}

static Extent random_extent(const ExpertLayout *layout, File *stand_in, uint64_t *state) {
    ExpertKey key = random_below(state, layout_key_count(layout));
    Extent extent = layout_extents(layout, key)[random_below(state, layout_layer(layout, key)->extent_count)];
    extent.length = min_u64(extent.length, LONGEST_READ - DIRECT_ALIGNMENT);
    if (stand_in) {
        extent.file = stand_in;
        extent.offset %= STAND_IN_BYTES - LONGEST_READ;
    }
    return extent;
}

static Status time_reads(const ExpertLayout *layout, File *stand_in, ReadQueue *queue, Region buffer,
                         double *rate) {
    double start = clock_seconds();
    /* The clock is the seed, so that each run reads places that no cache on the way to the disk has just
     * seen. */
    uint64_t state = (uint64_t)(start * 1e6);
    uint64_t bytes = 0;
    uint64_t offset = 0;
    while (clock_seconds() - start < PROBE_SECONDS && bytes < min_u64(MOST_BYTES, layout->total_bytes)) {
        ReadRequest requests[READS_TOGETHER];
        for (size_t i = 0; i < READS_TOGETHER; i++) {
            Extent extent = random_extent(layout, stand_in, &state);
            if (offset + read_span(extent) > buffer.size)
                offset = 0;
            requests[i] = (ReadRequest){extent, .buffer = buffer.data + offset};
            offset += read_span(extent);
            bytes += requests[i].extent.length;
        }
        TRY(read_queue_read_all(queue, requests, READS_TOGETHER));
    }
    *rate = (double)bytes / (clock_seconds() - start);
    return STATUS_OK;
}

static bool has_remote_experts(const ExpertLayout *layout) {
    for (ExpertKey key = 0; key < layout_key_count(layout); key++)
        for (uint32_t i = 0; i < layout_layer(layout, key)->extent_count; i++)
            if (layout_extents(layout, key)[i].file->remote)
                return true;
    return false;
}

Status probe_disk(const char *name, const ExpertLayout *layout, ReadQueue *queue, double *bytes_per_second) {
    *bytes_per_second = 0;
    if (layout->class_count == 0)
        return STATUS_OK;
    bool remote = has_remote_experts(layout);
    Region buffer;
    TRY(region_map(BUFFERS * LONGEST_READ, &buffer));
    memset(buffer.data, 0, buffer.size);
    File *stand_in = remote ? create_stand_in(name, buffer) : NULL;
    Status status = STATUS_OK;
    if (!remote || stand_in)
        status = time_reads(layout, stand_in, queue, buffer, bytes_per_second);
    file_close(stand_in);
    region_unmap(&buffer);
    return status;
}
