/* An expert cache over a file of three size classes, and the routing to drive it with. */
#ifndef TESTS_UNIT_CACHE_RIG_H
#define TESTS_UNIT_CACHE_RIG_H

#include "cache/guesses.h"
#include "cache/retiring.h"
#include "cache/serving.h"
#include "cache/warming.h"
#include "tests/unit/support.h"

enum { LAYERS = 6, EXPERTS = 12, TOP_K = 3, EXTENTS = 3, KEYS = LAYERS * EXPERTS, MAX_TOKENS = 16 };
enum { SLAB_BYTES = 192 << 10, SCRATCH_SLABS = 3, STATE_SLABS = 3, FILE_BYTES = 4 << 20 };

typedef struct {
    const char *path;
    uint8_t *content;
    File *file;
    Extent extents[KEYS][EXTENTS];
    LayerExperts layers[LAYERS];
    ExpertLayout layout;
    Arena *arena;
    ReadQueue *queue;
    ExpertCache *cache;
    uint64_t random, uses;
    bool memory_is_short; /* slabs are retired and restored in the middle of a layer */
    uint16_t routes[LAYERS][MAX_TOKENS * TOP_K];
} Rig;

void rig_open(Rig *rig, CacheOptions options, uint32_t slot_slabs, uint64_t seed);
void rig_close(Rig *rig);
/* Each token chooses neighbours, from the first `span` experts. */
void draw_routes(Rig *rig, uint32_t tokens, uint32_t span);
/* About half of the guesses are right. Before the first layer, `layer` is UINT32_MAX. */
void guess(Rig *rig, uint32_t layer);
void check_arrival(const Rig *rig, uint32_t layer, const Arrival *arrival);
/* Scribbles over all that it takes, so that a slot which was left there shows. */
void press_on_arena(Rig *rig, PageSupply *pages);

#endif
