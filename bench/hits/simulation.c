#include "bench/hits/simulation.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bench/hits/slot_cache.h"
#include "cache/policy/preference.h"
#include "cache/prefetch/guess_confidence.h"
#include "io/base/basics.h"
#include "kernels/router.h"

/* This many reads are in flight during prefill. Each holds a slot until its expert has been used. */
enum { PREFILL_DEPTH = 16 };
/* A score of 0 has no logarithm, so it counts as the least that a trace can record. */
#define LEAST_SCORE 0.001

_Static_assert((int)TRACE_MOST_EXTRAS <= (int)MAX_GUESSES, "every recorded guess has a confidence");

/* The tiers' capacities add, so the disk sees one cache with the slots of both. */
typedef struct {
    SlotCache *memory;
    SlotCache *vram; /* or NULL */
} CacheTiers;

struct Simulation {
    const PolicyVariant *variant;
    CacheShape shape;
    Policy *worth; /* scores the experts for every size at once; NULL unless the policy evicts by worth */
    GuessConfidence confidence;
    HitCounts *counts;
    CacheTiers *tiers;
    size_t size_count;

    /* These describe the layer that is running. */
    uint16_t *routes;      /* tokens x top_k */
    uint32_t route_tokens; /* that `routes` has room for */
    ExpertKey *used;       /* the distinct experts */
    uint32_t used_count;
    bool *is_used; /* by expert */
    GuessClues clues[TRACE_MOST_EXTRAS];
};

Status simulation_create(const PolicyVariant *variant, CacheShape shape, HitCounts *counts, size_t count,
                         Simulation **out) {
    assert(count == 1 || variant->prefer_cached == 0);
    Simulation *self = malloc(sizeof *self);
    *out = self;
    if (!self)
        return FAIL_NO_MEMORY();
    *self = (Simulation){.variant = variant,
                         .shape = shape,
                         .counts = counts,
                         .tiers = calloc(count, sizeof(CacheTiers)),
                         .size_count = count,
                         .used = calloc(shape.experts, sizeof(ExpertKey)),
                         .is_used = calloc(shape.experts, sizeof(bool))};
    if (!self->tiers || !self->used || !self->is_used)
        return FAIL_NO_MEMORY();
    confidence_init(&self->confidence, shape.top_k);
    const NamedPolicy *policy = variant->policy;
    if (policy->method == EVICT_BY_WORTH)
        TRY(policy_create(policy->kind, shape, 1, &self->worth));
    for (size_t size = 0; size < count; size++) {
        uint32_t vram_slots = counts[size].vram_slots;
        uint32_t slots = min_u64(counts[size].slots + vram_slots, (uint64_t)shape.layers * shape.experts);
        TRY(slot_cache_create(policy, self->worth, shape, slots, &self->tiers[size].memory));
        if (vram_slots > 0)
            TRY(slot_cache_create(policy, self->worth, shape, vram_slots, &self->tiers[size].vram));
    }
    return STATUS_OK;
}

void simulation_destroy(Simulation *self) {
    if (!self)
        return;
    for (size_t size = 0; self->tiers && size < self->size_count; size++) {
        slot_cache_destroy(self->tiers[size].memory);
        slot_cache_destroy(self->tiers[size].vram);
    }
    policy_destroy(self->worth);
    free(self->tiers);
    free(self->routes);
    free(self->used);
    free(self->is_used);
    free(self);
}

/* Applies the engine's preference to the recorded scores. Returns how many choices it replaced. */
static uint32_t prefer_cached(Simulation *self, uint32_t layer, const TraceDetail *detail) {
    ExpertKey first_key = layer * self->shape.experts;
    uint32_t top_k = self->shape.top_k;
    uint32_t count = min_u64(top_k + detail->runner_up_count, MAX_RANKED);
    RankedExpert ranking[MAX_RANKED];
    for (uint32_t rank = 0; rank < count; rank++) {
        uint16_t expert = rank < top_k ? self->routes[rank] : detail->runners_up[rank - top_k];
        /* Scores are multiples of the last chosen one's. Under a router with a bias, a chosen expert can
         * score below that one, though it ranked above it. */
        double score = fmax(detail->scores[rank], rank < top_k ? 1 : LEAST_SCORE);
        ranking[rank] =
            (RankedExpert){.expert = expert,
                           .merit = (float)log(score),
                           .readiness = slot_cache_holds(self->tiers[0].memory, first_key + expert) ? 1 : 0};
    }
    uint32_t replaced = preference_apply(ranking, count, top_k, (float)self->variant->prefer_cached);
    for (uint32_t rank = 0; rank < top_k; rank++)
        self->routes[rank] = ranking[rank].expert;
    return replaced;
}

static void list_used(Simulation *self, uint32_t layer, uint32_t tokens) {
    ExpertKey first_key = layer * self->shape.experts;
    for (uint32_t i = 0; i < self->used_count; i++)
        self->is_used[self->used[i] % self->shape.experts] = false;
    self->used_count = 0;
    for (size_t i = 0; i < (size_t)tokens * self->shape.top_k; i++) {
        uint16_t expert = self->routes[i];
        if (!self->is_used[expert])
            self->used[self->used_count++] = first_key + expert;
        self->is_used[expert] = true;
    }
}

/* Tells the policy how likely each guess is, and has every cache read them. */
static void prefetch(Simulation *self, uint32_t layer, const TraceDetail *detail) {
    if (self->worth) {
        ExpertGuess guesses[TRACE_MOST_EXTRAS];
        for (uint32_t rank = 0; rank < detail->guess_count; rank++) {
            uint16_t expert = detail->guesses[rank];
            self->clues[rank] =
                (GuessClues){.rank = rank, .chance = policy_chance(self->worth, layer, expert)};
            guesses[rank] = (ExpertGuess){expert, confidence_of(&self->confidence, self->clues[rank])};
        }
        policy_look_ahead(self->worth, layer, guesses, detail->guess_count);
    }
    for (size_t size = 0; size < self->size_count; size++)
        for (uint32_t rank = 0; rank < detail->guess_count; rank++)
            slot_cache_prefetch(self->tiers[size].memory,
                                layer * self->shape.experts + detail->guesses[rank]);
}

/* Teaches the policy what the engine would: the layer's choices, its runners-up, and which guesses were
 * right. */
static void teach_policy(Simulation *self, uint32_t layer, uint32_t tokens, const TraceDetail *detail) {
    policy_observe(self->worth, layer, self->routes, tokens);
    if (!detail)
        return;
    ExpertGuess near_misses[TRACE_MOST_EXTRAS];
    uint32_t count = 0;
    for (uint32_t i = 0; detail->scores && i < detail->runner_up_count; i++)
        if (!self->is_used[detail->runners_up[i]])
            near_misses[count++] =
                (ExpertGuess){detail->runners_up[i], detail->scores[self->shape.top_k + i]};
    if (count > 0)
        policy_near_misses(self->worth, layer, near_misses, count);
    for (uint32_t rank = 0; self->variant->prefetch && rank < detail->guess_count; rank++)
        confidence_record(&self->confidence, self->clues[rank], self->is_used[detail->guesses[rank]]);
}

static Status serve_tiers(const Simulation *self, const CacheTiers *tiers, const TracePass *pass,
                          UseCounts *outcome) {
    uint32_t depth = pass->tokens > 1 ? PREFILL_DEPTH : self->shape.top_k;
    TRY(slot_cache_serve(tiers->memory, self->used, self->used_count, depth, outcome));
    if (!tiers->vram)
        return STATUS_OK;
    UseCounts upper;
    if (self->worth)
        upper = slot_cache_promote(tiers->vram, self->used, self->used_count, pass->details != NULL);
    else
        TRY(slot_cache_serve(tiers->vram, self->used, self->used_count, depth, &upper));
    /* The two caches are simulated apart, so VRAM can hold an expert that the larger one lacks. */
    outcome->vram_hits =
        min_u64(upper.uses - upper.misses, outcome->uses - outcome->prefetched - outcome->misses);
    return STATUS_OK;
}

static Status run_layer(Simulation *self, const TracePass *pass, uint32_t layer) {
    CacheShape shape = self->shape;
    for (size_t token = 0; token < pass->tokens; token++)
        memcpy(self->routes + token * shape.top_k,
               pass->routes + (token * shape.layers + layer) * shape.top_k,
               shape.top_k * sizeof *self->routes);
    const TraceDetail *detail = pass->details ? &pass->details[layer] : NULL;
    double start = clock_seconds();
    if (detail && self->variant->prefetch)
        prefetch(self, layer, detail);
    uint32_t swapped = 0;
    if (detail && detail->scores && self->variant->prefer_cached > 0)
        swapped = prefer_cached(self, layer, detail);
    list_used(self, layer, pass->tokens);
    if (self->worth)
        teach_policy(self, layer, pass->tokens, detail);
    double now = clock_seconds();
    double shared_seconds = now - start;

    for (size_t size = 0; size < self->size_count; size++) {
        HitCounts *counts = &self->counts[size];
        UseCounts outcome;
        TRY(serve_tiers(self, &self->tiers[size], pass, &outcome));
        outcome.swapped = swapped;
        if (detail)
            counts_add(counts, pass->decoded_before, layer, outcome);
        else
            counts->prompt_misses += outcome.misses;
        start = now;
        now = clock_seconds();
        counts->cpu_seconds += shared_seconds + now - start;
    }
    return STATUS_OK;
}

Status simulation_run(Simulation *self, const TracePass *pass) {
    if (pass->tokens > self->route_tokens) {
        uint16_t *routes = reallocarray(self->routes, pass->tokens, self->shape.top_k * sizeof *routes);
        if (!routes)
            return FAIL_NO_MEMORY();
        self->routes = routes;
        self->route_tokens = pass->tokens;
    }
    for (uint32_t layer = 0; layer < self->shape.layers; layer++)
        TRY(run_layer(self, pass, layer));
    return STATUS_OK;
}
