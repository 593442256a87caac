#include "runtime/draft_governor.h"

#include <math.h>

/* The cost of a pass grows about as its rows to this power: on Qwen3-30B in 3.5 GiB, passes of 4, 16 and 64
 * tokens took 2.7, 7 and 18 times as long as one of a single token. Measured passes correct it. */
#define COST_EXPONENT 0.72
/* A draft must be expected to speed decoding by this factor, since the estimates are rough. */
#define LEAST_GAIN 1.15
/* The weight of a new measurement in the moving average of costs. One pass varies by a third with its misses.
 */
#define COST_WEIGHT 0.25
/* A size of pass that seemed slow is not chosen again, so its cost drifts back towards the usual one. */
#define COST_DRIFT 0.01
/* The counts follow about this many tokens, so that the governor notices when prose gives way to a copied
 * file. */
#define REMEMBERED_TOKENS 128.0f
/* The prior in chance_of_right has the weight of this many observed tokens. */
#define PRIOR_TOKENS 8.0f

/* Returns floor(log2(count)), or the last group if that is less. */
static uint32_t group_of(uint32_t count) {
    uint32_t group = 0;
    while (group + 1 < DRAFT_GROUPS && count >= 2u << group)
        group++;
    return group;
}

void draft_governor_record_token(DraftGovernor *governor, uint32_t match_length, bool right) {
    if (match_length == 0)
        return;
    uint32_t group = group_of(match_length);
    float fading = 1 - 1 / REMEMBERED_TOKENS;
    governor->tried[group] = governor->tried[group] * fading + 1;
    governor->right[group] = governor->right[group] * fading + (right ? 1.0f : 0.0f);
}

/* Returns the chance that the token after a match of this length is right. Until more is known, a match of n
 * tokens is taken to go on for about n more. */
static double chance_of_right(const DraftGovernor *governor, uint32_t match_length) {
    uint32_t group = group_of(match_length);
    double prior = match_length / (match_length + 2.0);
    return (governor->right[group] + PRIOR_TOKENS * prior) / (governor->tried[group] + PRIOR_TOKENS);
}

void draft_governor_record_pass(DraftGovernor *governor, uint32_t rows, double seconds) {
    uint32_t own = group_of(rows);
    double *cost = &governor->pass_seconds[own];
    double measured = seconds / pow(rows, COST_EXPONENT);
    *cost = *cost > 0 ? *cost + COST_WEIGHT * (measured - *cost) : measured;
    for (uint32_t group = own + 1; group < DRAFT_GROUPS; group++)
        if (governor->pass_seconds[group] > 0)
            governor->pass_seconds[group] += COST_DRIFT * (*cost - governor->pass_seconds[group]);
}

/* Returns the expected seconds of a pass. A size that has not been measured is scaled from the nearest
 * smaller one that has, or else from the smallest that has. */
static double cost_of_pass(const DraftGovernor *governor, uint32_t rows) {
    uint32_t own = group_of(rows);
    double cost = 0;
    for (uint32_t group = 0; group < DRAFT_GROUPS; group++)
        if (governor->pass_seconds[group] > 0 && (group <= own || cost == 0))
            cost = governor->pass_seconds[group];
    return (cost > 0 ? cost : 1) * pow(rows, COST_EXPONENT);
}

uint32_t draft_governor_choose(const DraftGovernor *governor, uint32_t match_length, uint32_t most,
                               PassEstimate *pass) {
    PassEstimate longer = *pass;
    double best_speed = LEAST_GAIN * pass->expected_tokens / cost_of_pass(governor, pass->rows);
    double all_right = 1;
    uint32_t best = 0;
    for (uint32_t length = 1; match_length > 0 && length <= most; length++) {
        /* A drafted token counts only if those before it were right, and then the match is that much longer.
         */
        all_right *= chance_of_right(governor, match_length + length - 1);
        longer.rows++;
        longer.expected_tokens += all_right;
        double speed = longer.expected_tokens / cost_of_pass(governor, longer.rows);
        if (speed > best_speed) {
            best_speed = speed;
            best = length;
            *pass = longer;
        }
    }
    return best;
}
