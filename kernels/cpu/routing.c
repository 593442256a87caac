/* The CPU's `route` operation, which runs router.h on each token of a chunk. */
#include <math.h>

#include "kernels/cpu/state.h"

/* One token is too little work to hand to another thread. */
enum { TOKENS_PER_PIECE = 16 };

typedef struct {
    Buffer ranking, logits, merits;
    const Router *router;
} RouteJob;

/* Fills one row of the ranking, as device.h describes it. Returns false if a number is not finite. */
static bool route_token(const RouteJob *job, size_t row) {
    const Router *router = job->router;
    uint32_t count = job->ranking.columns / 2;
    const float *logits = buffer_row(job->logits, row);
    float *merits = buffer_row(job->merits, row);
    float *ids = buffer_row(job->ranking, row);
    float *values = ids + count;
    uint16_t ranked[MAX_RANKED] = {0};
    if (router->table) {
        for (uint32_t i = 0; i < count; i++)
            ranked[i] = (uint16_t)ids[i];
    } else if (!router_rank(router, logits, merits, count, ranked)) {
        return false;
    }
    for (uint32_t i = 0; i < count; i++)
        ids[i] = ranked[i];
    for (uint32_t i = router->top_k; i < count; i++)
        values[i] = router_nearness(router, logits, merits, ranked[i], ranked[router->top_k - 1]);
    return router_weigh(router, logits, ranked, values);
}

static void route_piece(const void *context, size_t piece, uint32_t thread) {
    (void)thread;
    const RouteJob *job = context;
    size_t end = min_u64(job->ranking.rows, (piece + 1) * TOKENS_PER_PIECE);
    for (size_t row = piece * TOKENS_PER_PIECE; row < end; row++)
        if (!route_token(job, row))
            *buffer_row(job->ranking, row) = NAN;
}

static void route(Device *device, Buffer ranking, Buffer logits, Buffer merits, const Router *router) {
    RouteJob job = {.ranking = ranking, .logits = logits, .merits = merits, .router = router};
    cpu_run(cpu_of(device), route_piece, &job, divide_up(ranking.rows, TOKENS_PER_PIECE));
}

void cpu_fill_routing(DeviceOps *ops) {
    ops->route = route;
}
