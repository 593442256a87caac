/* Drives formats/hub for the end-to-end tests.
 *
 *   hub-driver download SPEC [CANCEL_AT_BYTE]   prints the path; progress goes to stderr
 *   hub-driver choose SPEC                      prints the GGUF's name, if there is one
 *   hub-driver quants SPEC                      prints each quant's name and bytes
 *   hub-driver read SPEC NAME OFFSET SIZE STEP [THREADS]
 *                                               prints a range of a remote file, read STEP bytes at a time
 *   hub-driver sha256 FILE STEP                 prints the digest */
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats/hub/hub.h"
#include "formats/hub/sha256.h"
#include "io/base/basics.h"

enum { MAX_THREADS = 8 };

typedef struct {
    uint64_t done, cancel_at;
} Watch;

typedef struct {
    const File *file;
    char *data;
    uint64_t offset, size, step, first, stride;
    Status status;
} RangeReader;

static uint64_t number(const char *text) {
    return strtoull(text, NULL, 10);
}

static void on_progress(void *user, Stage stage, uint64_t done, uint64_t total) {
    ((Watch *)user)->done = done;
    if (stage == STAGE_DOWNLOAD)
        fprintf(stderr, "progress %" PRIu64 " %" PRIu64 "\n", done, total);
}

static bool on_cancel(void *user) {
    const Watch *watch = user;
    return watch->done >= watch->cancel_at;
}

static Status download(const char *spec, uint64_t cancel_at) {
    Watch watch = {.cancel_at = cancel_at};
    char *path;
    TRY(hub_download(spec, &(Observer){on_progress, on_cancel, &watch}, &path));
    puts(path);
    free(path);
    return STATUS_OK;
}

static Status choose(const char *spec) {
    Folder *folder;
    char *gguf_name;
    TRY(hub_open_remote(spec, &folder, &gguf_name));
    puts(gguf_name ? gguf_name : "");
    free(gguf_name);
    folder_close(folder);
    return STATUS_OK;
}

static Status print_quants(const char *spec) {
    HubQuant *quants;
    size_t count;
    TRY(hub_list_quants(spec, &quants, &count));
    for (size_t i = 0; i < count; i++)
        printf("%s %" PRIu64 "\n", quants[i].name, quants[i].bytes);
    hub_free_quants(quants, count);
    return STATUS_OK;
}

static void *read_steps(void *user) {
    RangeReader *reader = user;
    for (uint64_t at = reader->first; at < reader->size && reader->status == STATUS_OK; at += reader->stride)
        reader->status = file_read(reader->file, reader->offset + at, reader->data + at,
                                   min_u64(reader->step, reader->size - at));
    return NULL;
}

/* This thread is the first reader, so that its failure keeps its message. */
static Status read_together(RangeReader plan, uint64_t thread_count) {
    RangeReader readers[MAX_THREADS];
    pthread_t threads[MAX_THREADS];
    plan.stride = plan.step * thread_count;
    for (uint64_t i = 1; i < thread_count; i++) {
        readers[i] = plan;
        readers[i].first = i * plan.step;
        if (pthread_create(&threads[i], NULL, read_steps, &readers[i]) != 0)
            abort();
    }
    read_steps(&plan);
    for (uint64_t i = 1; i < thread_count; i++) {
        pthread_join(threads[i], NULL);
        if (plan.status == STATUS_OK && readers[i].status != STATUS_OK)
            plan.status = FAIL(readers[i].status, "reader %" PRIu64 " failed", i);
    }
    return plan.status;
}

static Status read_range(const char *spec, const char *name, RangeReader plan, uint64_t thread_count) {
    Folder *folder;
    File *file;
    char *gguf_name;
    TRY(hub_open_remote(spec, &folder, &gguf_name));
    Status status = folder_open_file(folder, name, &file);
    free(gguf_name);
    folder_close(folder); /* a file may outlive its folder */
    TRY(status);
    plan.file = file;
    plan.data = malloc(plan.size + 1);
    status = plan.data ? read_together(plan, thread_count) : FAIL_NO_MEMORY();
    if (status == STATUS_OK)
        fwrite(plan.data, 1, plan.size, stdout);
    free(plan.data);
    file_close(file);
    return status;
}

static Status print_digests(const char *path, uint64_t step) {
    File *file;
    char *data, hex[SHA256_HEX_DIGITS + 1];
    TRY(file_open(path, &file));
    Status status = file_read_all(file, GIB, &data);
    if (status == STATUS_OK) {
        Sha256 hash;
        sha256_start(&hash);
        for (uint64_t at = 0; at < file->size; at += step)
            sha256_add(&hash, data + at, min_u64(step, file->size - at));
        sha256_finish(&hash, hex);
        puts(hex);
    }
    free(data);
    file_close(file);
    return status;
}

static Status run(int count, char **words) {
    if (count >= 2 && strcmp(words[0], "download") == 0)
        return download(words[1], count > 2 ? number(words[2]) : UINT64_MAX);
    if (count == 2 && strcmp(words[0], "choose") == 0)
        return choose(words[1]);
    if (count == 2 && strcmp(words[0], "quants") == 0)
        return print_quants(words[1]);
    if (count >= 6 && strcmp(words[0], "read") == 0)
        return read_range(
            words[1], words[2],
            (RangeReader){.offset = number(words[3]), .size = number(words[4]), .step = number(words[5])},
            count > 6 ? min_u64(number(words[6]), MAX_THREADS) : 1);
    if (count == 3 && strcmp(words[0], "sha256") == 0)
        return print_digests(words[1], number(words[2]));
    return FAIL(STATUS_INVALID, "wrong usage: see the top of tests/drivers/hub_driver.c");
}

int main(int argc, char **argv) {
    Status status = run(argc - 1, argv + 1);
    if (status != STATUS_OK)
        fprintf(stderr, "error: %s\n", error_message());
    return status != STATUS_OK;
}
