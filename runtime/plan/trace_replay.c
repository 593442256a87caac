/* Replays a routing trace for a plan, a token at a time, so that memory use does not grow with the trace. */
#include "cache/policy/residency.h"
#include "formats/trace.h"
#include "runtime/plan/hit_rate.h"

typedef struct {
    Residency *residency;
    uint32_t slots;
    uint64_t misses; /* of decoded tokens */
} ReplayedCache;

/* Brings one layer's experts into the cache, and returns how many were missing. The hits are pinned first, so
 * that no miss evicts one. */
static uint32_t serve_layer(const ReplayedCache *cache, ExpertKey first, const uint16_t *routes,
                            uint32_t top_k) {
    Residency *residency = cache->residency;
    for (uint32_t i = 0; i < top_k; i++)
        if (residency_holds(residency, first + routes[i]))
            residency_pin(residency, first + routes[i], true);
    uint32_t misses = 0;
    for (uint32_t i = 0; i < top_k; i++) {
        if (residency_holds(residency, first + routes[i]))
            continue;
        ExpertKey victim;
        if (residency_count(residency) == cache->slots && residency_victim(residency, ANY_GROUP, &victim))
            residency_remove(residency, victim);
        residency_add(residency, first + routes[i]);
        misses++;
    }
    for (uint32_t i = 0; i < top_k; i++)
        residency_pin(residency, first + routes[i], false);
    return misses;
}

/* Prompt tokens warm the caches, and are not counted. */
static Status replay_tokens(TraceReader *reader, Policy *policy, ReplayedCache *caches, size_t count,
                            uint64_t *decoded) {
    CacheShape shape = policy_shape(policy);
    for (;;) {
        TraceToken token;
        TRY(trace_next(reader, &token));
        if (!token.routes)
            return STATUS_OK;
        if (!token.prompt)
            (*decoded)++;
        for (uint32_t layer = 0; layer < shape.layers; layer++) {
            const uint16_t *routes = token.routes + (size_t)layer * shape.top_k;
            policy_observe(policy, layer, routes, 1);
            for (size_t i = 0; i < count; i++) {
                uint32_t misses = serve_layer(&caches[i], shape_key(shape, layer, 0), routes, shape.top_k);
                if (!token.prompt)
                    caches[i].misses += misses;
            }
        }
    }
}

static Status check_shape(const TraceHeader *header, const char *path, CacheShape shape) {
    if (header->layers == shape.layers && header->experts == shape.experts && header->top_k == shape.top_k)
        return STATUS_OK;
    return FAIL(STATUS_INVALID,
                "%s is a trace of another model: it has %u layers that choose %u of %u experts, and this "
                "model has %u that choose %u of %u",
                path, header->layers, header->top_k, header->experts, shape.layers, shape.top_k,
                shape.experts);
}

Status trace_hit_rates(const offload_model *model, const char *path, const uint32_t *slots, size_t count,
                       double *hit_rates) {
    CacheShape shape = model->layout.shape;
    shape.draft_layers = 0;
    TraceReader *reader;
    TRY(trace_open(path, &reader));
    Policy *policy = NULL;
    ReplayedCache caches[MOST_CURVE_POINTS] = {0};
    uint64_t decoded = 0;
    Status status = check_shape(trace_header(reader), path, shape);
    if (status == STATUS_OK)
        status = policy_create(model_policy(model), shape, 1, &policy);
    for (size_t i = 0; status == STATUS_OK && i < count; i++) {
        caches[i].slots = slots[i];
        status = residency_create(policy, NULL, &caches[i].residency);
    }
    if (status == STATUS_OK)
        status = replay_tokens(reader, policy, caches, count, &decoded);
    if (status == STATUS_OK && decoded == 0)
        status =
            FAIL(STATUS_INVALID, "%s has no decoded ('d') token; record a run that generates some", path);
    for (size_t i = 0; i < count; i++) {
        if (status == STATUS_OK)
            hit_rates[i] = 1 - (double)caches[i].misses / ((double)decoded * shape.layers * shape.top_k);
        residency_destroy(caches[i].residency);
    }
    policy_destroy(policy);
    trace_close(reader);
    return status;
}
