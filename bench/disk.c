/* offload-bench disk: times random reads of about an expert's size, or the reads of a recorded run. */
#include <string.h>

#include "bench/command_line.h"
#include "bench/read_replay.h"
#include "formats/trace.h"
#include "io/base/region.h"
#include "io/base/report.h"
#include "io/queue/queue.h"

enum { MAX_DEPTH = 32 };
#define DEFAULT_SECONDS 0.25

static const uint32_t read_sizes[] = {128 << 10, 512 << 10, 1 << 20, 4 << 20};
static const uint32_t depths[] = {1, 2, 4, 8, 16, MAX_DEPTH};

typedef struct {
    const char *trace;
    FlagNumber seconds;
    bool json, help;
} DiskFlags;

static const Flag flags[] = {
    {"--seconds", "S", flag_number, offsetof(DiskFlags, seconds),
     "time to spend on each size and depth (0.25)"},
    {"--replay", "TRACE", flag_text, offsetof(DiskFlags, trace),
     "repeat the reads of a recorded run; FILE is its model"},
    {"--json", NULL, flag_switch, offsetof(DiskFlags, json), "print JSON"},
    {"-h, --help", NULL, flag_switch, offsetof(DiskFlags, help), "this text"},
    {0},
};

static const char usage[] =
    "Usage: offload-bench disk FILE [--io auto|uring|threads] [--json]\n"
    "       offload-bench disk MODEL --replay TRACE [--mem SIZE | --cache-slots N] [--json]\n\n"
    "Measures direct reads at random offsets by size and queue depth, or replays the reads of a\n"
    "run that offload-run --trace-out recorded, with no arithmetic. The file is only read.";

/* Keeps a fixed number of reads in flight until the time is up. */
typedef struct {
    ReadQueue *queue;
    uint64_t random_state, bytes;
    double deadline;
    Status status;
} ReadStream;

static void read_somewhere(ReadStream *stream, ReadRequest *request) {
    uint64_t places = (request->extent.file->size - request->extent.length) / DIRECT_ALIGNMENT + 1;
    request->extent.offset =
        (uint64_t)random_below(&stream->random_state, min_u64(places, UINT32_MAX)) * DIRECT_ALIGNMENT;
    read_queue_submit(stream->queue, request, READ_DEMAND);
}

static void read_again(ReadRequest *request) {
    ReadStream *stream = request->user;
    stream->bytes += request->extent.length;
    if (stream->status == STATUS_OK)
        stream->status = read_request_status(request);
    if (stream->status == STATUS_OK && clock_seconds() < stream->deadline)
        read_somewhere(stream, request);
}

static Status time_reads(File *file, ReadQueueOptions options, Region buffer, double seconds, double *rate) {
    double start = clock_seconds();
    ReadStream stream = {.random_state = (uint64_t)(start * 1e6), .deadline = start + seconds};
    ReadRequest requests[MAX_DEPTH];
    TRY(read_queue_create(options, &stream.queue));
    for (size_t i = 0; i < options.depth; i++) {
        requests[i] = (ReadRequest){.extent = {.file = file, .length = options.piece_bytes},
                                    .buffer = buffer.data + i * options.piece_bytes,
                                    .done = read_again,
                                    .user = &stream};
        read_somewhere(&stream, &requests[i]);
    }
    while (read_queue_advance(stream.queue, true))
        continue;
    *rate = (double)stream.bytes / (clock_seconds() - start);
    read_queue_destroy(stream.queue);
    return stream.status;
}

/* Times each read size at each depth. The results go to `rows`, or are printed if that is NULL. */
static Status sweep(File *file, ReadMethod method, Region buffer, double seconds, json_t *rows) {
    const char *name = method == READ_URING ? "uring" : "threads";
    for (size_t s = 0; s < COUNT_OF(read_sizes) && read_sizes[s] <= file->size; s++) {
        double rates[COUNT_OF(depths)];
        for (size_t d = 0; d < COUNT_OF(depths); d++)
            TRY(time_reads(
                file, (ReadQueueOptions){.method = method, .depth = depths[d], .piece_bytes = read_sizes[s]},
                buffer, seconds, &rates[d]));
        if (!rows)
            printf("%-8s %5u KiB", name, read_sizes[s] >> 10);
        for (size_t d = 0; d < COUNT_OF(depths); d++) {
            if (!rows)
                printf(" %7.2f%s", rates[d] / 1e9, d + 1 == COUNT_OF(depths) ? "\n" : "");
            else if (json_array_append_new(rows, json_pack("{s:s,s:b,s:i,s:i,s:f}", "io", name, "direct_io",
                                                           file->direct, "read_bytes", read_sizes[s], "depth",
                                                           depths[d], "bytes_s", rates[d])))
                return FAIL_NO_MEMORY();
        }
    }
    return STATUS_OK;
}

static Status sweep_methods(File *file, ReadMethod wanted, double seconds, json_t *rows) {
    if (file->size < read_sizes[0])
        return FAIL(STATUS_INVALID, "%s: too small to measure; name a model, or any large file on that disk",
                    file->path);
    if (!file_enable_direct(file))
        console_say("%s: O_DIRECT does not work on this file system; reading through the page cache",
                    file->path);
    Region buffer;
    TRY(region_map((size_t)MAX_DEPTH * read_sizes[COUNT_OF(read_sizes) - 1], &buffer));
    memset(buffer.data, 0, buffer.size);
    if (!rows) {
        printf("%-18s", "GB/s at depth");
        for (size_t d = 0; d < COUNT_OF(depths); d++)
            printf(" %7u", depths[d]);
        putchar('\n');
    }
    Status status = wanted == READ_THREADS ? STATUS_OK : sweep(file, READ_URING, buffer, seconds, rows);
    if (status == STATUS_UNSUPPORTED && wanted == READ_AUTO) {
        console_say("%s", error_message());
        status = STATUS_OK;
    }
    if (status == STATUS_OK && wanted != READ_URING)
        status = sweep(file, READ_THREADS, buffer, seconds, rows);
    region_unmap(&buffer);
    return status;
}

static int measure_file(const EngineFlags *engine, const DiskFlags *own) {
    File *file;
    json_t *rows = own->json ? json_array() : NULL;
    Status status = file_open(engine->model, &file);
    if (status == STATUS_OK)
        status = sweep_methods(file, (ReadMethod)engine->options.io,
                               own->seconds.given ? own->seconds.value : DEFAULT_SECONDS, rows);
    file_close(file);
    if (status == STATUS_OK)
        return own->json ? output_json(rows) : EXIT_DONE;
    json_decref(rows);
    return CONSOLE_FAIL("%s", error_message());
}

static int replay_tokens(TraceReader *trace, const char *path, ReadReplay *replay) {
    const TraceHeader *header = trace_header(trace);
    const offload_model_info *info = &replay->info;
    if (header->layers != info->moe_layers || header->experts != info->experts ||
        header->top_k != info->top_k)
        return CONSOLE_FAIL(
            "%s: it traces %u layers that choose %u of %u experts, but the model has %u that choose %u of %u",
            path, header->layers, header->top_k, header->experts, info->moe_layers, info->top_k,
            info->experts);
    for (TraceToken token;;) {
        if (trace_next(trace, &token) != STATUS_OK)
            return CONSOLE_FAIL("%s", error_message());
        if (!token.routes)
            return EXIT_DONE;
        if (read_replay_add(replay, token.prompt ? OFFLOAD_PHASE_PREFILL : OFFLOAD_PHASE_DECODE,
                            token.routes))
            return EXIT_FAILED;
    }
}

static json_t *phase_json(const offload_stats *stats) {
    return json_pack("{s:I,s:I,s:I,s:I,s:f}", "tokens", (json_int_t)stats->tokens, "hits",
                     (json_int_t)stats->hits, "misses", (json_int_t)stats->misses, "bytes_read",
                     (json_int_t)stats->bytes_read, "seconds", stats->seconds);
}

static int print_replay(const offload_stats stats[2], uint32_t slots, bool json) {
    if (json)
        return output_json(json_pack("{s:i,s:o,s:o}", "cache_slots", slots, "prefill", phase_json(&stats[0]),
                                     "decode", phase_json(&stats[1])));
    for (const offload_stats *phase = stats; phase < stats + 2; phase++)
        if (phase->tokens > 0)
            printf(
                "%-7s %llu tokens with %u slots: %s read at %.2f GB/s, which allows %.1f tokens a second\n",
                phase == stats ? "prefill" : "decode", (unsigned long long)phase->tokens, slots,
                size_text(phase->bytes_read).text, (double)phase->bytes_read / phase->seconds / 1e9,
                (double)phase->tokens / phase->seconds);
    return EXIT_DONE;
}

static int replay_trace(const EngineFlags *engine, const DiskFlags *own) {
    TraceReader *trace;
    if (trace_open(own->trace, &trace) != STATUS_OK)
        return CONSOLE_FAIL("%s", error_message());
    ReadReplay replay;
    offload_stats stats[2];
    int status = read_replay_open(engine, &replay) || replay_tokens(trace, own->trace, &replay) ||
                 read_replay_finish(&replay, stats) ||
                 print_replay(stats, replay.info.cache_slots, own->json);
    read_replay_close(&replay);
    trace_close(trace);
    return status;
}

int bench_disk(int argc, char **argv) {
    DiskFlags own = {0};
    EngineFlags engine;
    const char *path = NULL;
    Command command = {
        .usage = usage, .flags = flags, .values = &own, .help = &own.help, .operands = {&path, 1}};
    int status = parse_with_engine(argc, argv, command, &engine);
    if (status != EXIT_DONE || own.help)
        return status;
    if (path)
        snprintf(engine.model, sizeof engine.model, "%s", path);
    if (engine.model[0] == '\0')
        return CONSOLE_USAGE("name a file; see offload-bench disk --help");
    return own.trace ? replay_trace(&engine, &own) : measure_file(&engine, &own);
}
