/* Runs tokens through caches of several sizes under one policy, as the engine would without reading anything.
 * The counting rules are in docs/guide/hit-rates.md. */
#ifndef BENCH_HITS_SIMULATION_H
#define BENCH_HITS_SIMULATION_H

#include "bench/hits/counts.h"
#include "bench/hits/policies.h"
#include "formats/trace.h"

/* A policy with the settings that it is simulated under. Each makes a row of the table and a curve. */
typedef struct {
    const NamedPolicy *policy;
    bool prefetch;
    double prefer_cached; /* from 0, which leaves the routing as it was, to 1 */
    char label[280];
} PolicyVariant;

/* One decoded token, or a chunk of a prompt. */
typedef struct {
    const uint16_t *routes; /* tokens x layers x top_k */
    uint32_t tokens;
    const TraceDetail *details; /* a decoded token's, by layer; NULL for a prompt */
    uint64_t decoded_before;
} TracePass;

typedef struct Simulation Simulation;

/* Creates a cache for each of `count` entries of `counts`, which give the sizes and receive the results. A
 * variant that prefers cached experts routes differently at each size, so it takes only one. Destroy the
 * simulation even after a failure. */
Status simulation_create(const PolicyVariant *variant, CacheShape shape, HitCounts *counts, size_t count,
                         Simulation **out);
Status simulation_run(Simulation *self, const TracePass *pass);
void simulation_destroy(Simulation *self);

#endif
