/* --prefer-cached: lets an expert that is at hand replace a missing one that the router liked only a little
 * more. The engine and the simulation of `offload-bench hits` share this rule. */
#ifndef CACHE_POLICY_PREFERENCE_H
#define CACHE_POLICY_PREFERENCE_H

#include <stdint.h>

/* One of the experts that a router has ranked for a token. */
typedef struct {
    uint16_t expert;
    float merit;     /* what the router ranks by */
    float readiness; /* from 0 for an expert in the slowest tier to 1 for one in the fastest */
} RankedExpert;

/* Reorders a ranking of the top_k chosen experts and some runners-up, best first. Afterwards its first top_k
 * are the experts to use, and both parts are still in the router's order. `strength` is from 0 to 1. Returns
 * how many of the router's choices were replaced. */
uint32_t preference_apply(RankedExpert *ranking, uint32_t count, uint32_t top_k, float strength);

#endif
