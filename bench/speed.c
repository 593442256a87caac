/* offload-bench speed: prefill and decode rates, where a token's time goes, and how near its limit it is. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench/command_line.h"
#include "bench/read_replay.h"
#include "io/base/basics.h"
#include "io/base/report.h"
#include "kernels/cpu/pool.h"

/* The last REPEATED_TOKENS are decoded again to time the arithmetic alone, each until it reads nothing or has
 * been repeated MAX_REPEATS times. More would give a steadier figure and take longer. */
enum { REPEATED_TOKENS = 12, MAX_REPEATS = 3 };
/* If the machine's speed changed by more than this during the benchmark, the report says so. */
#define NOTABLE_DRIFT 0.05

typedef struct {
    const char *prompt, *prompt_file;
    uint32_t count;
    bool json, help;
} SpeedFlags;

static const Flag flags[] = {
    {"-p, --prompt", "TEXT", flag_text, offsetof(SpeedFlags, prompt),
     "the prompt, used with no chat template"},
    {"-f, --file", "FILE", flag_text, offsetof(SpeedFlags, prompt_file), "read the prompt from a file"},
    {"-n, --n-predict", "N", flag_count, offsetof(SpeedFlags, count), "tokens to decode, greedily (64)"},
    {"--json", NULL, flag_switch, offsetof(SpeedFlags, json), "print JSON"},
    {"-h, --help", NULL, flag_switch, offsetof(SpeedFlags, help), "this text"},
    {0},
};

static const char usage[] =
    "Usage: offload-bench speed -m MODEL (-p TEXT | -f FILE) [-n N] [--json] [FLAG]...\n\n"
    "Times a prompt and the tokens after it. Then measures the two limits on a token: its\n"
    "arithmetic with every expert cached, and its reads with no arithmetic.";

typedef struct {
    offload_model_info info;
    offload_stats stats[2], reads[2]; /* by phase: of the run, and of its reads alone */
    double compute_seconds;           /* for a token whose experts are all cached */
    double head_seconds;              /* the output head's part of that */
    double limit_seconds; /* the mean over tokens of that or of their reads, whichever is longer */
    int32_t *tokens;      /* the prompt, then what was decoded */
    size_t prompt_count, token_count;
    uint16_t *routes;
    size_t routed;
    uint64_t forks;   /* jobs shared out among the threads, in decoding */
    FILE *checkpoint; /* from before the tokens that are repeated */
} Speed;

static size_t token_routes(const Speed *speed) {
    return (size_t)speed->info.moe_layers * speed->info.top_k;
}

static void keep_routes(void *user, offload_phase phase, const uint16_t *experts) {
    (void)phase;
    Speed *speed = user;
    if (speed->routed == speed->token_count)
        return;
    memcpy(speed->routes + speed->routed * token_routes(speed), experts,
           token_routes(speed) * sizeof *experts);
    speed->routed++;
}

static offload_stats stats_of(const offload_model *model, offload_phase phase) {
    offload_stats stats = {.size = sizeof stats};
    offload_model_get_stats(model, phase, &stats);
    return stats;
}

static size_t first_repeated(const Speed *speed) {
    return speed->token_count - min_u64(REPEATED_TOKENS, speed->token_count - speed->prompt_count);
}

static bool write_file(void *file, const void *bytes, size_t size) {
    return fwrite(bytes, 1, size, file) == size;
}

static bool read_file(void *file, void *bytes, size_t size) {
    return fread(bytes, 1, size, file) == size;
}

static offload_status time_run(Speed *speed, offload_model *model, offload_session *session) {
    offload_sampler *sampler;
    offload_sampling greedy = {.size = sizeof greedy, .repeat_penalty = 1, .ignore_end = true};
    offload_status status = offload_sampler_create(model, &greedy, &sampler);
    if (status == OFFLOAD_OK)
        status = offload_session_prefill(session, speed->tokens, speed->prompt_count);
    uint64_t forks_before = pool_forks();
    for (size_t i = speed->prompt_count; status == OFFLOAD_OK && i < speed->token_count; i++) {
        speed->tokens[i] = offload_sampler_sample(sampler, offload_session_logits(session));
        if (i == first_repeated(speed))
            status = offload_session_write_checkpoint(session, write_file, speed->checkpoint);
        if (status == OFFLOAD_OK)
            status = offload_session_decode(session, speed->tokens[i]);
    }
    speed->forks = pool_forks() - forks_before;
    offload_sampler_destroy(sampler);
    speed->stats[OFFLOAD_PHASE_PREFILL] = stats_of(model, OFFLOAD_PHASE_PREFILL);
    speed->stats[OFFLOAD_PHASE_DECODE] = stats_of(model, OFFLOAD_PHASE_DECODE);
    return status;
}

/* A token that is decoded again finds its experts cached. Where too few slots prevent that, the wait for
 * the disk is left out instead. */
static offload_status time_cached_token(Speed *speed, offload_model *model, offload_session *session,
                                        int32_t token, double weight) {
    for (int repeat = 0;; repeat++) {
        offload_stats before = stats_of(model, OFFLOAD_PHASE_DECODE);
        offload_status status = fseek(speed->checkpoint, 0, SEEK_SET) == 0
                                    ? offload_session_read_checkpoint(session, read_file, speed->checkpoint)
                                    : OFFLOAD_IO_ERROR;
        if (status == OFFLOAD_OK)
            status = offload_session_decode(session, token);
        offload_stats after = stats_of(model, OFFLOAD_PHASE_DECODE);
        if (status == OFFLOAD_OK && after.bytes_read > before.bytes_read && repeat < MAX_REPEATS)
            continue;
        speed->compute_seconds +=
            weight * (after.seconds - before.seconds - (after.disk_wait_seconds - before.disk_wait_seconds));
        speed->head_seconds += weight * (after.head_seconds - before.head_seconds);
        return status;
    }
}

static offload_status time_compute(Speed *speed, offload_model *model, offload_session *session) {
    size_t count = speed->token_count - first_repeated(speed);
    offload_status status = OFFLOAD_OK;
    for (size_t i = 1; i <= count && status == OFFLOAD_OK; i++)
        status = time_cached_token(speed, model, session, speed->tokens[speed->token_count - i],
                                   1 / (double)count);
    return status;
}

static int make_room(Speed *speed, uint32_t decoded) {
    speed->token_count = speed->prompt_count + decoded;
    if (speed->token_count > speed->info.context)
        return CONSOLE_FAIL("%zu tokens do not fit in the context of %u; raise -c", speed->token_count,
                            speed->info.context);
    int32_t *tokens = realloc(speed->tokens, speed->token_count * sizeof *tokens);
    if (tokens)
        speed->tokens = tokens;
    speed->routes = calloc(speed->token_count * token_routes(speed) + 1, sizeof *speed->routes);
    return tokens && speed->routes ? EXIT_DONE : CONSOLE_FAIL("out of memory");
}

static int run_model(const EngineFlags *engine, const SpeedFlags *own, Speed *speed) {
    speed->checkpoint = tmpfile();
    if (!speed->checkpoint)
        return CONSOLE_FAIL("cannot create a temporary file for a checkpoint");
    offload_model *model;
    offload_session *session = NULL;
    offload_session_options options = {
        .size = sizeof options, .progress = console_progress, .routing = keep_routes, .user = speed};
    int status =
        console_check(offload_model_open(engine->model, &engine->options, &model)) ||
        console_check(offload_model_get_info(model, &speed->info)) ||
        tokenize_raw(model, own->prompt, own->prompt_file, &speed->tokens, &speed->prompt_count) ||
        make_room(speed, own->count) || console_check(offload_session_create(model, &options, &session)) ||
        console_check(time_run(speed, model, session)) || console_check(time_compute(speed, model, session));
    offload_session_destroy(session);
    offload_model_close(model);
    fclose(speed->checkpoint);
    return status;
}

/* Times one decoded token's reads, and adds to the limit whatever they take beyond its arithmetic. A token
 * cannot read ahead for the next, so each has a limit of its own. */
static int replay_decoded(Speed *speed, ReadReplay *replay, size_t position) {
    double before = stats_of(replay->model, OFFLOAD_PHASE_DECODE).seconds;
    int status =
        read_replay_add(replay, OFFLOAD_PHASE_DECODE, speed->routes + position * token_routes(speed));
    double reading = stats_of(replay->model, OFFLOAD_PHASE_DECODE).seconds - before;
    speed->limit_seconds +=
        fmax(reading - speed->compute_seconds, 0) / (double)(speed->token_count - speed->prompt_count);
    return status;
}

/* Repeats the run's reads alone, in a cache of the same size and from the same cold start. */
static int run_reads(EngineFlags engine, Speed *speed) {
    speed->limit_seconds = speed->compute_seconds;
    if (speed->stats[OFFLOAD_PHASE_DECODE].bytes_read == 0)
        return EXIT_DONE;
    engine.options.device = speed->info.device;
    engine.options.context = speed->info.context;
    engine.options.chunk = speed->info.chunk;
    /* The budget is raised because malloc may not have given back the first model's metadata. */
    engine.options.memory_bytes = speed->info.memory_bytes + speed->info.program_bytes + 8 * MIB;
    engine.options.cache_slots = speed->info.cache_slots;
    ReadReplay replay;
    int status = read_replay_open(&engine, &replay);
    for (size_t i = 0; status == EXIT_DONE && i < speed->token_count; i++)
        status = i < speed->prompt_count ? read_replay_add(&replay, OFFLOAD_PHASE_PREFILL,
                                                           speed->routes + i * token_routes(speed))
                                         : replay_decoded(speed, &replay, i);
    if (status == EXIT_DONE)
        status = read_replay_finish(&replay, speed->reads);
    read_replay_close(&replay);
    return status;
}

enum { PARTS = 7 };
static const char *const part_names[PARTS] = {"disk_wait", "attention", "dense", "experts",
                                              "head",      "routing",   "idle"};

/* Divides a token's milliseconds among the parts. What no layer accounts for, such as submitting reads,
 * counts as idle. */
static void split_time(const offload_stats *stats, double parts[PARTS]) {
    const double seconds[PARTS - 1] = {stats->disk_wait_seconds, stats->attention_seconds,
                                       stats->dense_seconds,     stats->expert_seconds,
                                       stats->head_seconds,      stats->routing_seconds};
    parts[PARTS - 1] = 1e3 * stats->seconds / (double)stats->tokens;
    for (size_t i = 0; i + 1 < PARTS; i++) {
        parts[i] = 1e3 * seconds[i] / (double)stats->tokens;
        parts[PARTS - 1] -= parts[i];
    }
}

static json_t *parts_json(const offload_stats *stats) {
    double parts[PARTS];
    json_t *object = json_object();
    split_time(stats, parts);
    for (size_t i = 0; i < PARTS; i++)
        json_object_set_new(object, part_names[i], json_real(parts[i]));
    return object;
}

static void print_parts(const char *phase, const offload_stats *stats) {
    double parts[PARTS];
    split_time(stats, parts);
    printf("%-8s %7llu %8.2f", phase, (unsigned long long)stats->tokens,
           (double)stats->tokens / stats->seconds);
    for (size_t i = 0; i < PARTS; i++)
        printf(" %9.2f", parts[i]);
    putchar('\n');
}

/* Returns how much slower the machine was while the arithmetic was timed alone than during the run. The
 * output head does the same work both times, with the disk idle, so any change in its time is the machine's.
 */
static double drift_of(const Speed *speed) {
    const offload_stats *decode = &speed->stats[OFFLOAD_PHASE_DECODE];
    return decode->head_seconds > 0 ? speed->head_seconds * (double)decode->tokens / decode->head_seconds - 1
                                    : 0;
}

static int print_speed(const Speed *speed, bool json) {
    const offload_stats *prefill = &speed->stats[OFFLOAD_PHASE_PREFILL];
    const offload_stats *decode = &speed->stats[OFFLOAD_PHASE_DECODE];
    const offload_stats *reads = &speed->reads[OFFLOAD_PHASE_DECODE];
    double tokens = (double)decode->tokens;
    double read_seconds = reads->seconds / tokens;
    double share = speed->limit_seconds * tokens / decode->seconds;
    double drift = drift_of(speed);
    double disk_rate = reads->bytes_read ? (double)reads->bytes_read / reads->seconds : 0;
    double hit_rate =
        (double)decode->hits / fmax((double)(decode->hits + decode->prefetched + decode->misses), 1);
    if (json)
        return output_json(
            json_pack("{s:f,s:f,s:o,s:o,s:i,s:f,s:f,s:f,s:f,s:f,s:f,s:f,s:f,s:s,s:i,s:f}", "prefill_tok_s",
                      (double)prefill->tokens / prefill->seconds, "decode_tok_s", tokens / decode->seconds,
                      "prefill_ms", parts_json(prefill), "decode_ms", parts_json(decode), "cache_slots",
                      speed->info.cache_slots, "hit_rate", hit_rate, "bytes_read_per_token",
                      (double)decode->bytes_read / tokens, "disk_bytes_s", disk_rate, "read_limit_ms",
                      1e3 * read_seconds, "compute_limit_ms", 1e3 * speed->compute_seconds, "limit_ms",
                      1e3 * speed->limit_seconds, "share_of_limit", share, "drift", drift, "cpu_level",
                      speed->info.cpu_level, "threads", speed->info.threads, "forks_per_token",
                      (double)speed->forks / tokens));
    printf("%u threads at the %s level, %u slots; times are milliseconds a token\n\n%-8s %7s %8s",
           speed->info.threads, speed->info.cpu_level, speed->info.cache_slots, "", "tokens", "tok/s");
    for (size_t i = 0; i < PARTS; i++)
        printf(" %9s", part_names[i]);
    putchar('\n');
    print_parts("prefill", prefill);
    print_parts("decode", decode);
    printf("\nDecoding hit %.1f%% and read %s a token. The threads forked and joined %.0f times a token.\n",
           100 * hit_rate, size_text(decode->bytes_read / decode->tokens).text,
           (double)speed->forks / tokens);
    printf("Alone, its arithmetic takes %.2f ms, and its reads %.2f ms at %.2f GB/s.\n",
           1e3 * speed->compute_seconds, 1e3 * read_seconds, disk_rate / 1e9);
    printf("The longer of the two, token by token, is %.2f ms. It reached %.0f%% of the limit.\n",
           1e3 * speed->limit_seconds, 100 * share);
    if (fabs(drift) > NOTABLE_DRIFT)
        printf("That share is unreliable: the machine was %.0f%% %s while the arithmetic ran alone.\n",
               100 * fabs(drift), drift > 0 ? "slower" : "faster");
    return EXIT_DONE;
}

int bench_speed(int argc, char **argv) {
    SpeedFlags own = {.count = 64};
    EngineFlags engine;
    Command command = {.usage = usage, .flags = flags, .values = &own, .help = &own.help};
    int status = parse_with_model(argc, argv, command, &engine);
    if (status != EXIT_DONE || own.help)
        return status;
    if (!own.prompt == !own.prompt_file || own.count == 0)
        return CONSOLE_USAGE("give a prompt with either -p or -f, and decode at least one token");
    Speed speed = {.info.size = sizeof speed.info};
    status = run_model(&engine, &own, &speed) || run_reads(engine, &speed) || print_speed(&speed, own.json);
    free(speed.tokens);
    free(speed.routes);
    return status;
}
