/* Teaches the eviction policy and the usage profile which experts the tokens of a pass have chosen. */
#include <assert.h>
#include <string.h>

#include "cache/expert_cache_state.h"
#include "kernels/router.h"

enum { MOST_GATHERED = MAX_VERIFIED_ROWS * MAX_TOP_K };
_Static_assert((int)MAX_TEXTS <= (int)MAX_VERIFIED_ROWS, "every sequence's first row can be gathered");

static void teach(ExpertCache *cache, uint32_t layer, const uint16_t *routes, uint32_t tokens) {
    /* The policy follows each token through all the layers, so it must see the same rows in each. */
    if (!cache->more_rows)
        policy_observe(cache->policy, layer, routes, tokens);
    if (layer < cache->shape.layers)
        profile_record(cache->profile, layer, routes, tokens);
}

void learning_begin_pass(ExpertCache *cache) {
    TextRows taught[MAX_TEXTS];
    for (uint32_t i = 0; i < cache->sequence_count; i++)
        taught[i] = (TextRows){cache->sequences[i].text, cache->verifying ? 1 : cache->sequences[i].rows};
    policy_set_texts(cache->policy, taught, cache->sequence_count);
}

void learning_observe_layer(ExpertCache *cache, Routing routing) {
    if (!cache->verifying) {
        teach(cache, cache->layer, routing.routes, routing.tokens);
        if (routing.near_miss_count > 0)
            policy_near_misses(cache->policy, cache->layer, routing.near_misses, routing.near_miss_count);
        return;
    }
    /* A sequence's first row is its last accepted token, so it is sure to be kept. The rest are drafts. */
    size_t top_k = cache->shape.top_k;
    uint16_t first_rows[MOST_GATHERED];
    const uint16_t *routes = routing.routes;
    for (uint32_t i = 0; i < cache->sequence_count; i++) {
        memcpy(first_rows + i * top_k, routes, top_k * sizeof *routes);
        routes += cache->sequences[i].rows * top_k;
    }
    teach(cache, cache->layer, first_rows, cache->sequence_count);
}

void expert_cache_learn_kept_rows(ExpertCache *cache, const uint16_t *routes, const uint32_t *kept_rows) {
    assert(cache->in_pass && cache->verifying);
    TextRows taught[MAX_TEXTS];
    uint32_t text_count = 0;
    uint32_t rows[MAX_VERIFIED_ROWS]; /* the numbers, within the pass, of the accepted drafts */
    uint32_t row_count = 0;
    uint32_t first_row = 0;
    for (uint32_t i = 0; i < cache->sequence_count; i++) {
        assert(kept_rows[i] <= cache->sequences[i].rows && first_row + kept_rows[i] <= MAX_VERIFIED_ROWS);
        for (uint32_t row = 1; row < kept_rows[i]; row++)
            rows[row_count++] = first_row + row;
        if (kept_rows[i] > 1)
            taught[text_count++] = (TextRows){cache->sequences[i].text, kept_rows[i] - 1};
        first_row += cache->sequences[i].rows;
    }
    if (row_count == 0)
        return;

    policy_set_texts(cache->policy, taught, text_count);
    size_t top_k = cache->shape.top_k;
    for (uint32_t layer = 0; layer < cache->shape.layers; layer++) {
        uint16_t gathered[MOST_GATHERED];
        for (uint32_t i = 0; i < row_count; i++)
            memcpy(gathered + i * top_k, routes + ((size_t)rows[i] * cache->shape.layers + layer) * top_k,
                   top_k * sizeof *routes);
        teach(cache, layer, gathered, row_count);
    }
}
