/* Which experts a cache holds, and which one it should give up next. It knows neither bytes nor
 * tiers, so the runtime and the trace replay run the same code. Nothing allocates after creation. */
#ifndef CACHE_POLICY_RESIDENCY_H
#define CACHE_POLICY_RESIDENCY_H

#include "cache/policy/policy.h"

typedef struct Residency Residency;

enum { ANY_GROUP = -1 };

/* layer_groups[layer] says whose slots a layer's experts can take over (their size class); NULL puts
 * all in group 0. The array is copied; the policy must outlive the residency. */
Status residency_create(const Policy *policy, const uint32_t *layer_groups, Residency **residency);
size_t residency_bytes(CacheShape shape);
void residency_destroy(Residency *residency);

bool residency_holds(const Residency *residency, ExpertKey key);
uint32_t residency_count(const Residency *residency);
/* A new expert starts out pinned. */
void residency_add(Residency *residency, ExpertKey key);
void residency_remove(Residency *residency, ExpertKey key);
/* A pinned expert is never the victim. Pins are not counted. */
void residency_pin(Residency *residency, ExpertKey key, bool pinned);

/* Finds the group's unpinned expert with the least policy_worth. Returns false if there is none. */
bool residency_victim(Residency *residency, int group, ExpertKey *key);

#endif
