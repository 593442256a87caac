#include "runtime/moe/preferred_routing.h"

#include <math.h>

#include "cache/policy/preference.h"

bool preferred_routing_applies(const RoutingLayer *routing, const Pass *pass) {
    return routing->network->cache_preference > 0 && pass->request.kind != PASS_PREFILL &&
           !routing->router.table;
}

/* Fills one row of the ranking, as `route` in device.h does. Returns false if a number is not finite. */
static bool rank_token(const RoutingLayer *routing, const Pass *pass, const float *logits, float *merits,
                       float *row, uint32_t wanted) {
    const Router *router = &routing->router;
    uint32_t count = choices_most_ranked(router);
    uint16_t ranked[MAX_RANKED];
    if (!router_rank(router, logits, merits, count, ranked))
        return false;
    RankedExpert ranking[MAX_RANKED];
    for (uint32_t rank = 0; rank < count; rank++)
        ranking[rank] = (RankedExpert){
            .expert = ranked[rank],
            .merit = merits[ranked[rank]],
            .readiness = expert_cache_readiness(pass->resources.cache, routing->index, ranked[rank])};
    preference_apply(ranking, count, router->top_k, routing->network->cache_preference);
    for (uint32_t rank = 0; rank < wanted; rank++) {
        ranked[rank] = ranking[rank].expert;
        row[rank] = ranked[rank];
    }
    float *values = row + wanted;
    /* An expert that was passed over may have beaten the last one that is used. It counts as a tie. */
    for (uint32_t rank = router->top_k; rank < wanted; rank++)
        values[rank] =
            fminf(router_nearness(router, logits, merits, ranked[rank], ranked[router->top_k - 1]), 1);
    return router_weigh(router, logits, ranked, values);
}

void preferred_routing_rank(const RoutingLayer *routing, Pass *pass, const Choices *choices,
                            uint32_t first_row, uint32_t rows) {
    Device *device = pass->device;
    size_t experts = routing->router.experts;
    float *merits = choices->host_logits + rows * experts;
    device->ops->download(device, choices->host_logits, buffer_rows(choices->logits, 0, rows));
    for (uint32_t row = 0; row < rows; row++) {
        float *ranking = choices_row(choices, first_row + row);
        if (!rank_token(routing, pass, choices->host_logits + row * experts, merits, ranking,
                        choices->ranking.columns / 2))
            ranking[0] = NAN;
    }
    device->ops->upload(device, buffer_rows(choices->ranking, first_row, rows),
                        choices_row(choices, first_row));
}
