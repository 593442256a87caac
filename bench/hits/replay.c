#include "bench/hits/replay.h"

#include <stdlib.h>
#include <string.h>

#include "cache/policy/residency.h"
#include "io/base/basics.h"

/* Reads in flight during prefill; each holds a slot until its expert has been used. */
enum { PREFILL_DEPTH = 16 };

static Status append_token(Recording *recording, const TraceToken *token, size_t *capacity) {
    size_t ids = (size_t)recording->header.layers * recording->header.top_k;
    if (recording->tokens == *capacity) {
        *capacity = *capacity * 2 + 16;
        uint16_t *routes = reallocarray(recording->routes, *capacity, ids * sizeof *routes);
        if (!routes)
            return FAIL_NO_MEMORY();
        recording->routes = routes;
        uint8_t *roles = realloc(recording->roles, *capacity);
        if (!roles)
            return FAIL_NO_MEMORY();
        recording->roles = roles;
    }
    memcpy(recording->routes + recording->tokens * ids, token->routes, ids * sizeof *token->routes);
    TokenRole prompt_role = token->starts_conversation ? TOKEN_STARTS_PROMPT : TOKEN_PROMPT;
    recording->roles[recording->tokens++] = token->prompt ? prompt_role : TOKEN_DECODED;
    recording->decoded += !token->prompt;
    return STATUS_OK;
}

Status recording_load(const char *path, Recording *recording) {
    *recording = (Recording){0};
    TraceReader *reader;
    TRY(trace_open(path, &reader));
    recording->header = *trace_header(reader);
    size_t capacity = 0;
    TraceToken token;
    Status status;
    while ((status = trace_next(reader, &token)) == STATUS_OK && token.routes)
        if ((status = append_token(recording, &token, &capacity)) != STATUS_OK)
            break;
    trace_close(reader);
    if (status == STATUS_OK && recording->decoded == 0)
        return FAIL(STATUS_INVALID,
                    "%s has no decoded ('d') token, and only those count; record a run that "
                    "generates some",
                    path);
    return status;
}

void recording_free(Recording *recording) {
    free(recording->routes);
    free(recording->roles);
}

/* A policy knows nothing of the cache, so one serves every size at once. */
typedef struct {
    CacheShape shape;
    Policy *policy;
    Residency **residencies;
    HitCounts *tallies;
    size_t count;
    double policy_seconds;

    uint16_t *routes; /* of one layer, for a chunk */
    bool *listed;     /* for each expert; all false between layers */
    ExpertKey *used, *missing;
} TraceReplay;

static uint32_t list_used(TraceReplay *replay, uint32_t layer, uint32_t tokens) {
    ExpertKey first = layer * replay->shape.experts;
    uint32_t count = 0;
    for (size_t i = 0; i < (size_t)tokens * replay->shape.top_k; i++) {
        if (!replay->listed[replay->routes[i]])
            replay->used[count++] = first + replay->routes[i];
        replay->listed[replay->routes[i]] = true;
    }
    for (uint32_t i = 0; i < count; i++)
        replay->listed[replay->used[i] - first] = false;
    return count;
}

static bool admit(Residency *residency, uint32_t slots, ExpertKey key) {
    if (residency_count(residency) == slots) {
        ExpertKey victim;
        if (!residency_victim(residency, ANY_GROUP, &victim))
            return false;
        residency_remove(residency, victim);
    }
    residency_add(residency, key);
    return true;
}

/* Pins the hits, starts as many reads as may be in flight, uses the hits, and then starts another read
 * as each one is used. Returns the number of misses. */
static uint32_t serve_layer(TraceReplay *replay, size_t size, uint32_t used, uint32_t depth) {
    Residency *residency = replay->residencies[size];
    uint32_t slots = replay->tallies[size].slots;
    ExpertKey *missing = replay->missing, *hits = missing + used;
    uint32_t misses = 0, started = 0;
    for (uint32_t i = 0; i < used; i++) {
        if (residency_holds(residency, replay->used[i]))
            residency_pin(residency, *--hits = replay->used[i], true);
        else
            missing[misses++] = replay->used[i];
    }
    for (uint32_t done = 0; done <= misses; done++) {
        while (started < misses && started - done < depth && admit(residency, slots, missing[started]))
            started++;
        for (; hits < missing + used; hits++)
            residency_pin(residency, *hits, false);
        if (started == done && done < misses) /* the hits had filled the cache */
            started += admit(residency, slots, missing[started]);
        if (done < misses)
            residency_pin(residency, missing[done], false);
    }
    return misses;
}

static void replay_chunk(TraceReplay *replay, const uint16_t *routes, uint32_t tokens, bool prompt) {
    CacheShape shape = replay->shape;
    for (uint32_t layer = 0; layer < shape.layers; layer++) {
        for (size_t token = 0; token < tokens; token++)
            memcpy(replay->routes + token * shape.top_k,
                   routes + (token * shape.layers + layer) * shape.top_k, shape.top_k * sizeof *routes);
        uint32_t used = list_used(replay, layer, tokens);
        double start = clock_seconds();
        policy_observe(replay->policy, layer, replay->routes, tokens);
        double now = clock_seconds();
        replay->policy_seconds += now - start;
        for (size_t size = 0; size < replay->count; size++) {
            HitCounts *tally = &replay->tallies[size];
            uint32_t misses = serve_layer(replay, size, used, tokens > 1 ? PREFILL_DEPTH : shape.top_k);
            *(prompt ? &tally->prompt_misses : &tally->misses) += misses;
            start = now;
            now = clock_seconds();
            tally->cpu_seconds += now - start;
        }
    }
}

static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void replay_tokens(TraceReplay *replay, const Recording *recording, uint32_t chunk) {
    double wall_start = clock_seconds(), cpu_start = thread_seconds();
    size_t ids = (size_t)replay->shape.layers * replay->shape.top_k;
    for (size_t first = 0, end; first < recording->tokens; first = end) {
        bool prompt = recording->roles[first] != TOKEN_DECODED;
        end = first + 1;
        while (prompt && end < recording->tokens && end - first < chunk &&
               recording->roles[end] == TOKEN_PROMPT)
            end++;
        replay_chunk(replay, recording->routes + first * ids, (uint32_t)(end - first), prompt);
    }
    /* The CPU clock is too slow to read at every layer, so wall time is scaled by the share that ran. */
    double running = (thread_seconds() - cpu_start) / (clock_seconds() - wall_start + 1e-9);
    for (size_t size = 0; size < replay->count; size++) {
        HitCounts *tally = &replay->tallies[size];
        tally->cpu_seconds = (tally->cpu_seconds + replay->policy_seconds) * running;
    }
}

Status replay_policy(const Recording *recording, PolicyKind kind, uint32_t chunk, HitCounts *tallies,
                     size_t count) {
    const TraceHeader *header = &recording->header;
    TraceReplay replay = {
        .shape = {header->layers, header->experts, header->top_k},
        .residencies = calloc(count, sizeof(Residency *)),
        .tallies = tallies,
        .count = count,
        .routes = calloc(min_u64(chunk, recording->tokens) * header->top_k, sizeof(uint16_t)),
        .listed = calloc(header->experts, sizeof(bool)),
        .used = calloc(header->experts, sizeof(ExpertKey)),
        .missing = calloc(header->experts, sizeof(ExpertKey)),
    };
    Status status = replay.residencies && replay.routes && replay.listed && replay.used && replay.missing
                        ? policy_create(kind, replay.shape, 1, &replay.policy)
                        : FAIL_NO_MEMORY();
    for (size_t size = 0; status == STATUS_OK && size < count; size++)
        status = residency_create(replay.policy, NULL, &replay.residencies[size]);
    if (status == STATUS_OK)
        replay_tokens(&replay, recording, chunk);

    for (size_t size = 0; replay.residencies && size < count; size++)
        residency_destroy(replay.residencies[size]);
    policy_destroy(replay.policy);
    free(replay.residencies);
    free(replay.routes);
    free(replay.listed);
    free(replay.used);
    free(replay.missing);
    return status;
}
