/* Reads a trace once, and gives each token to every simulation. Only Belady's rule makes it keep the tokens.
 */
#include <stdlib.h>

#include "bench/hits/belady.h"
#include "bench/hits/hits.h"
#include "io/base/basics.h"

typedef struct {
    const HitReport *report;
    Sweep *sweep;
    Simulation **simulations;
    size_t simulation_count;
    Recording chunk; /* prompt tokens that have yet to be run */
    Recording whole;
    bool keeps_whole;
    bool has_scores, has_guesses;
} TraceReplay;

static Status create_simulations(TraceReplay *replay, CacheShape shape) {
    const HitReport *report = replay->report;
    const Sweep *sweep = replay->sweep;
    replay->simulations = calloc(report->variant_count * sweep->size_count, sizeof(Simulation *));
    if (!replay->simulations)
        return FAIL_NO_MEMORY();
    for (size_t index = 0; index < report->variant_count; index++) {
        const PolicyVariant *variant = &report->variants[index];
        if (variant->policy->method == EVICT_BY_FUTURE) {
            replay->keeps_whole = true;
            continue;
        }
        size_t together = variant->prefer_cached > 0 ? 1 : sweep->size_count;
        for (size_t size = 0; size < sweep->size_count; size += together) {
            Simulation **simulation = &replay->simulations[replay->simulation_count];
            replay->simulation_count++;
            TRY(simulation_create(variant, shape, sweep_counts(sweep, index, size), together, simulation));
        }
    }
    return STATUS_OK;
}

static Status run_pass(const TraceReplay *replay, const TracePass *pass) {
    for (size_t i = 0; i < replay->simulation_count; i++)
        TRY(simulation_run(replay->simulations[i], pass));
    return STATUS_OK;
}

static Status run_chunk(TraceReplay *replay) {
    TracePass pass = {.routes = replay->chunk.routes, .tokens = (uint32_t)replay->chunk.tokens};
    replay->chunk.tokens = 0;
    return pass.tokens > 0 ? run_pass(replay, &pass) : STATUS_OK;
}

static Status run_decoded(TraceReplay *replay, const TraceToken *token) {
    Sweep *sweep = replay->sweep;
    const TraceHeader *header = &sweep->header;
    for (size_t layer = 0; layer < header->layers; layer++) {
        if (token->details[layer].scores)
            replay->has_scores = true;
        if (token->details[layer].guess_count > 0)
            replay->has_guesses = true;
        for (uint32_t rank = 0; rank < header->top_k; rank++)
            sweep->popularity[layer * header->experts + token->routes[layer * header->top_k + rank]]++;
    }
    TracePass pass = {
        .routes = token->routes, .tokens = 1, .details = token->details, .decoded_before = sweep->decoded};
    sweep->decoded++;
    return run_pass(replay, &pass);
}

static Status run_tokens(TraceReplay *replay, TraceReader *reader) {
    for (;;) {
        TraceToken token;
        TRY(trace_next(reader, &token));
        bool joins_chunk =
            token.prompt && !token.starts_conversation && replay->chunk.tokens < replay->report->chunk;
        if (!joins_chunk)
            TRY(run_chunk(replay));
        if (!token.routes)
            return STATUS_OK;
        replay->sweep->tokens++;
        if (replay->keeps_whole)
            TRY(recording_add(&replay->whole, token.routes, token.prompt));
        if (token.prompt)
            TRY(recording_add(&replay->chunk, token.routes, true));
        else
            TRY(run_decoded(replay, &token));
    }
}

static Status check_contents(const TraceReplay *replay) {
    const char *path = replay->sweep->path;
    if (replay->sweep->decoded == 0)
        return FAIL(STATUS_INVALID,
                    "%s has no decoded ('d') token, and only those count; record a run that generates some",
                    path);
    if (replay->report->prefer_cached && !replay->has_scores)
        return FAIL(STATUS_INVALID,
                    "%s has no router scores, which --prefer-cached needs; record it with --trace-details",
                    path);
    if (replay->report->prefetch && !replay->has_guesses)
        return FAIL(
            STATUS_INVALID,
            "%s has no guesses, which --prefetch needs; record it with --trace-details --prefetch on, "
            "and a cache that is smaller than the model",
            path);
    return STATUS_OK;
}

static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static Status run_all(TraceReplay *replay, TraceReader *reader) {
    const HitReport *report = replay->report;
    Sweep *sweep = replay->sweep;
    double wall_start = clock_seconds();
    double cpu_start = thread_seconds();
    TRY(run_tokens(replay, reader));
    TRY(check_contents(replay));
    /* The CPU clock is too slow to read at every layer, so wall time is scaled by the share that ran. */
    double running = (thread_seconds() - cpu_start) / (clock_seconds() - wall_start + 1e-9);
    for (size_t i = 0; i < report->variant_count * sweep->size_count; i++)
        sweep->counts[i].cpu_seconds *= running;

    for (size_t index = 0; index < report->variant_count; index++) {
        const NamedPolicy *policy = report->variants[index].policy;
        if (policy->method == EVICT_BY_FUTURE)
            TRY(belady_replay(&replay->whole, policy->by_layer, sweep_counts(sweep, index, 0),
                              sweep->size_count));
    }
    return STATUS_OK;
}

Status hits_replay(const HitReport *report, TraceReader *reader, Sweep *sweep) {
    const TraceHeader *header = &sweep->header;
    CacheShape shape = {.layers = header->layers, .experts = header->experts, .top_k = header->top_k};
    TraceReplay replay = {.report = report, .sweep = sweep, .chunk.shape = shape, .whole.shape = shape};
    Status status = create_simulations(&replay, shape);
    if (status == STATUS_OK)
        status = run_all(&replay, reader);
    for (size_t i = 0; i < replay.simulation_count; i++)
        simulation_destroy(replay.simulations[i]);
    free(replay.simulations);
    recording_free(&replay.chunk);
    recording_free(&replay.whole);
    return status;
}
