#include "formats/hub/ranges.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "formats/hub/store.h"
#include "io/base/basics.h"
#include "io/file.h"

enum {
    HASH_STEP_BYTES = 1 << 20,
    IDLE_MICROSECONDS = 5000, /* the calling thread's sleep when it has nothing to hash */
    SAVE_SECONDS = 5,         /* a crash loses this much of the download, but each save flushes the disk */
    FAILURE_BYTES = 1536,
};
#define PROGRESS_SECONDS 0.1

typedef struct {
    HttpClient *first_client;
    const char *url;
    PartialFile *partial;
    const Observer *observer;
    atomic_bool stopping;

    /* The lock guards these, and partial->received. */
    pthread_mutex_t lock;
    bool *claimed; /* for each range, whether a worker has taken it */
    size_t active_workers;
    Status status; /* of the first worker that failed */
    char failure[FAILURE_BYTES];
    bool range_ignored;

    /* Only the calling thread uses these. */
    Sha256 hash;
    uint8_t *hash_buffer;
    uint64_t *received_copy;
    double last_progress, last_save;
} RangeFetch;

typedef struct {
    RangeFetch *fetch;
    HttpClient *http;
    pthread_t thread;
} RangeWorker;

static bool is_stopping(void *user) {
    RangeFetch *fetch = user;
    return atomic_load(&fetch->stopping);
}

/* Stores a piece, which may span ranges. Bytes that arrived before may have been hashed, so they are never
 * overwritten. Only this thread changes the counts of these ranges, so it may read them without the lock. */
static Status write_piece(void *user, uint64_t offset, const void *data, size_t size) {
    RangeFetch *fetch = user;
    PartialFile *partial = fetch->partial;
    uint64_t piece_end = offset + size;
    for (size_t range = offset / partial->range_bytes; range * partial->range_bytes < piece_end; range++) {
        uint64_t start = partial_range_position(partial, range);
        uint64_t end = min_u64(piece_end, partial_range_end(partial, range));
        if (start >= end)
            continue;
        const uint8_t *new_bytes = (const uint8_t *)data + (start - offset);
        TRY(store_write_at(partial->fd, partial->content_path, start, new_bytes, end - start));
        pthread_mutex_lock(&fetch->lock);
        partial->received[range] += end - start;
        pthread_mutex_unlock(&fetch->lock);
    }
    return STATUS_OK;
}

/* Takes the first range that is neither whole nor taken. If there is none, the worker stops being active. */
static bool claim_range(RangeFetch *fetch, size_t *claimed) {
    const PartialFile *partial = fetch->partial;
    bool found = false;
    pthread_mutex_lock(&fetch->lock);
    for (size_t range = 0; range < partial->range_count && !found && !is_stopping(fetch); range++) {
        if (fetch->claimed[range] ||
            partial_range_position(partial, range) == partial_range_end(partial, range))
            continue;
        fetch->claimed[range] = true;
        *claimed = range;
        found = true;
    }
    if (!found)
        fetch->active_workers--;
    pthread_mutex_unlock(&fetch->lock);
    return found;
}

/* Ends a worker after a failure. A busy server may allow fewer connections than we have, so then the range is
 * left to the other workers. Any other failure stops them all. */
static void give_up(RangeFetch *fetch, size_t range, Status status, const HttpResponse *response) {
    bool server_busy = response->code == 429 || response->code == 503;
    pthread_mutex_lock(&fetch->lock);
    fetch->claimed[range] = false;
    fetch->active_workers--;
    bool others_take_over = server_busy && fetch->active_workers > 0;
    if (!others_take_over && !is_stopping(fetch)) {
        fetch->status = status;
        fetch->range_ignored = response->range_ignored;
        snprintf(fetch->failure, sizeof fetch->failure, "%s", error_message());
        atomic_store(&fetch->stopping, true);
    }
    pthread_mutex_unlock(&fetch->lock);
}

static void *fetch_ranges(void *user) {
    const RangeWorker *worker = user;
    RangeFetch *fetch = worker->fetch;
    const PartialFile *partial = fetch->partial;
    char shortcut[URL_BYTES] = "";
    size_t range;
    while (claim_range(fetch, &range)) {
        HttpResponse response;
        HttpRequest request = {.kind = HTTP_RANGE,
                               .url = fetch->url,
                               .offset = partial_range_position(partial, range),
                               .end = partial_range_end(partial, range),
                               .file_size = partial->size,
                               .write = write_piece,
                               .user = fetch,
                               .shortcut = shortcut};
        Status status = http_fetch(worker->http, &request, &response);
        if (status != STATUS_OK) {
            give_up(fetch, range, status, &response);
            break;
        }
    }
    return NULL;
}

/* Fetches the rest in one request, as the only worker. This is for servers that ignore Range. */
static void *fetch_whole_file(void *user) {
    const RangeWorker *worker = user;
    RangeFetch *fetch = worker->fetch;
    HttpResponse response;
    HttpRequest request = {.kind = HTTP_RESUME,
                           .url = fetch->url,
                           .offset = partial_prefix_bytes(fetch->partial),
                           .end = fetch->partial->size,
                           .file_size = fetch->partial->size,
                           .write = write_piece,
                           .user = fetch};
    Status status = http_fetch(worker->http, &request, &response);
    if (status != STATUS_OK)
        give_up(fetch, 0, status, &response);
    return NULL;
}

static Status save_record(RangeFetch *fetch) {
    const PartialFile *partial = fetch->partial;
    pthread_mutex_lock(&fetch->lock);
    memcpy(fetch->received_copy, partial->received, partial->range_count * sizeof *partial->received);
    pthread_mutex_unlock(&fetch->lock);
    TRY(partial_save(partial, fetch->received_copy));
    fetch->last_save = clock_seconds();
    return STATUS_OK;
}

static Status hash_next_bytes(RangeFetch *fetch, uint64_t prefix_bytes) {
    PartialFile *partial = fetch->partial;
    File content = {.path = partial->content_path, .size = partial->size, .fd = partial->fd, .direct_fd = -1};
    size_t size = min_u64(HASH_STEP_BYTES, prefix_bytes - fetch->hash.length);
    TRY(file_read(&content, fetch->hash.length, fetch->hash_buffer, size));
    sha256_add(&fetch->hash, fetch->hash_buffer, size);
    return STATUS_OK;
}

/* Runs on the calling thread until the whole file is hashed, or something fails. */
static Status follow_workers(RangeFetch *fetch) {
    const PartialFile *partial = fetch->partial;
    while (fetch->hash.length < partial->size) {
        pthread_mutex_lock(&fetch->lock);
        uint64_t prefix_bytes = partial_prefix_bytes(partial);
        uint64_t received_bytes = partial_received_bytes(partial);
        Status status = fetch->status;
        pthread_mutex_unlock(&fetch->lock);
        if (status != STATUS_OK)
            return FAIL(status, "%s", fetch->failure);

        if (clock_seconds() - fetch->last_progress >= PROGRESS_SECONDS) {
            fetch->last_progress = clock_seconds();
            observer_progress(fetch->observer, STAGE_DOWNLOAD, received_bytes, partial->size);
        }
        TRY(observer_check(fetch->observer));
        if (clock_seconds() - fetch->last_save >= SAVE_SECONDS)
            TRY(save_record(fetch));
        if (fetch->hash.length < prefix_bytes)
            TRY(hash_next_bytes(fetch, prefix_bytes));
        else
            usleep(IDLE_MICROSECONDS);
    }
    return STATUS_OK;
}

static Status start_worker(RangeWorker *worker, const Observer *stop_signal, void *(*work)(void *)) {
    RangeFetch *fetch = worker->fetch;
    TRY(http_open_another(fetch->first_client, stop_signal, &worker->http));
    pthread_mutex_lock(&fetch->lock);
    int error = pthread_create(&worker->thread, NULL, work, worker);
    if (error == 0)
        fetch->active_workers++;
    pthread_mutex_unlock(&fetch->lock);
    if (error == 0)
        return STATUS_OK;
    http_close(worker->http);
    return FAIL_SYSTEM(error, "cannot start a thread for the download");
}

/* Starts `count` threads that run `work`, and returns when they have all ended. */
static Status run_workers(RangeFetch *fetch, size_t count, void *(*work)(void *)) {
    RangeWorker workers[MAX_CONNECTIONS];
    Observer stop_signal = {.cancel = is_stopping, .user = fetch};
    atomic_store(&fetch->stopping, false);
    fetch->status = STATUS_OK;
    Status status = STATUS_OK;
    size_t started = 0;
    while (started < count && status == STATUS_OK) {
        workers[started] = (RangeWorker){.fetch = fetch};
        status = start_worker(&workers[started], &stop_signal, work);
        if (status == STATUS_OK)
            started++;
    }
    if (status == STATUS_OK)
        status = follow_workers(fetch);
    atomic_store(&fetch->stopping, true);
    for (size_t i = 0; i < started; i++) {
        pthread_join(workers[i].thread, NULL);
        http_close(workers[i].http);
    }
    return status;
}

static Status fetch_and_hash(RangeFetch *fetch) {
    const PartialFile *partial = fetch->partial;
    Status status = run_workers(fetch, min_u64(partial->range_count, MAX_CONNECTIONS), fetch_ranges);
    if (status == STATUS_UNSUPPORTED && fetch->range_ignored) {
        report_note("the server ignores Range requests, so the file comes over one connection");
        bool has_holes = partial_prefix_bytes(partial) < partial->size;
        status = run_workers(fetch, has_holes ? 1 : 0, fetch_whole_file);
    }
    if (status == STATUS_OK)
        return STATUS_OK;
    /* The first failure is the one to report, even if saving fails too. */
    snprintf(fetch->failure, sizeof fetch->failure, "%s", error_message());
    save_record(fetch);
    return FAIL(status, "%s", fetch->failure);
}

Status ranges_fetch(HttpClient *http, const char *url, PartialFile *partial, const Observer *observer,
                    char digest[SHA256_HEX_DIGITS + 1]) {
    RangeFetch fetch = {.first_client = http,
                        .url = url,
                        .partial = partial,
                        .observer = observer,
                        .lock = PTHREAD_MUTEX_INITIALIZER,
                        .claimed = calloc(partial->range_count + 1, sizeof(bool)),
                        .hash_buffer = malloc(HASH_STEP_BYTES),
                        .received_copy = calloc(partial->range_count + 1, sizeof(uint64_t)),
                        .last_save = clock_seconds()};
    sha256_start(&fetch.hash);
    bool allocated = fetch.claimed && fetch.hash_buffer && fetch.received_copy;
    Status status = allocated ? fetch_and_hash(&fetch) : FAIL_NO_MEMORY();
    sha256_finish(&fetch.hash, digest);
    free(fetch.claimed);
    free(fetch.hash_buffer);
    free(fetch.received_copy);
    pthread_mutex_destroy(&fetch.lock);
    return status;
}
