#include "cache/policy/preference.h"

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "io/base/basics.h"
#include "kernels/router.h"

/* The router's best choices always stay: this many, or half of the top-k if that is fewer, but at least one.
 */
enum { KEPT_CHOICES = 2 };
/* At a strength of 1, an expert that is at hand gains this many standard deviations of the ranked merits. It
 * was chosen on Granite 3.1 1B so that a strength of 0.5 about halves the misses. */
#define FULL_BONUS 2.0f

/* Returns the standard deviation of the merits. Routers' scales differ widely, between layers too. */
static float spread_of(const RankedExpert *ranking, uint32_t count) {
    float mean = 0;
    for (uint32_t rank = 0; rank < count; rank++)
        mean += ranking[rank].merit / (float)count;
    float squares = 0;
    for (uint32_t rank = 0; rank < count; rank++)
        squares += (ranking[rank].merit - mean) * (ranking[rank].merit - mean);
    return sqrtf(squares / (float)count);
}

uint32_t preference_apply(RankedExpert *ranking, uint32_t count, uint32_t top_k, float strength) {
    uint32_t kept = max_u64(1, min_u64(KEPT_CHOICES, top_k / 2));
    float bonus = FULL_BONUS * strength * spread_of(ranking, count);
    float preferred[MAX_RANKED];
    for (uint32_t rank = 0; rank < count; rank++)
        preferred[rank] = rank < kept ? INFINITY : ranking[rank].merit + bonus * ranking[rank].readiness;

    RankedExpert passed_over[MAX_RANKED];
    uint32_t used = 0;
    uint32_t replaced = 0;
    for (uint32_t rank = 0; rank < count; rank++) {
        uint32_t ahead = 0;
        for (uint32_t other = 0; other < count; other++)
            if (preferred[other] > preferred[rank] || (preferred[other] == preferred[rank] && other < rank))
                ahead++;
        if (ahead >= top_k) {
            passed_over[rank - used] = ranking[rank];
            continue;
        }
        ranking[used++] = ranking[rank];
        if (rank >= top_k)
            replaced++;
    }
    memcpy(ranking + used, passed_over, (count - used) * sizeof *ranking);
    return replaced;
}
