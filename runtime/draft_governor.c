#include "runtime/draft_governor.h"

#include <math.h>

/* The cost of a pass grows about as its rows to this power: on Qwen3-30B in 3.5 GiB, passes of 4, 16 and 64
 * tokens took 2.7, 7 and 18 times as long as one of a single token. Measured passes correct it. */
#define COST_EXPONENT 0.72
/* A draft must be expected to speed decoding by this factor, since the estimates are rough. */
#define LEAST_GAIN 1.15
/* The estimates for an MTP head are better, because its drafts are short and are tried regularly. */
#define LEAST_PREDICTED_GAIN 1.05
/* Costs are averaged over about this many passes. One pass varies by a third with its misses, and with a
 * short memory a few slow plain passes would make drafts seem cheap. */
#define REMEMBERED_PASSES 64.0
/* The cost that COST_EXPONENT predicts has the weight of this many measured passes. So a size that seemed
 * slow is tried again once its measurements have faded. */
#define PRIOR_PASSES 0.1
/* The counts follow about this many tokens, so that the governor notices when prose gives way to a copied
 * file. */
#define REMEMBERED_TOKENS 128.0
/* A prior has the weight of this many observed tokens. */
#define PRIOR_TOKENS 8.0
/* The priors of a guess being right. Forced text is certain, but the model may split it into other tokens. */
#define FORCED_PRIOR 0.9
#define PREDICTED_PRIOR 0.75
/* A head's guesses are only checked in a verify pass, and a plain pass is only timed when nothing is drafted.
 * So now and then a pass does what the governor would not. Such trials are spaced to lose about this
 * share of the time. In simulation, twice as much noticed a change little sooner. */
#define TRIAL_SHARE 0.005

enum {
    /* The least and the most passes from one trial to the next. */
    SHORTEST_TRIAL_INTERVAL = 16,
    LONGEST_TRIAL_INTERVAL = 128,
    /* Until this many of a head's guesses have been checked, every second pass tries one. */
    FIRST_TRIALS = 4,
};

/* Returns floor(log2(count)), or the last group if that is less. */
static uint32_t group_of(uint32_t count) {
    uint32_t group = 0;
    while (group + 1 < DRAFT_GROUPS && count >= 2u << group)
        group++;
    return group;
}

/* Makes the observations so far count for less, so that about the last `remembered` steps matter. */
static void fade(FadingMean *mean, double remembered) {
    mean->sum *= 1 - 1 / remembered;
    mean->count *= 1 - 1 / remembered;
}

static void observe(FadingMean *mean, double value) {
    mean->sum += value;
    mean->count++;
}

/* Returns the mean, as if `prior` had also been observed `prior_count` times. */
static double mean_with_prior(FadingMean mean, double prior, double prior_count) {
    return (mean.sum + prior_count * prior) / (mean.count + prior_count);
}

static void count_guess(FadingMean *guesses, bool right) {
    fade(guesses, REMEMBERED_TOKENS);
    observe(guesses, right ? 1 : 0);
}

void draft_governor_record_copy(DraftGovernor *governor, uint32_t match_length, bool right) {
    if (match_length > 0)
        count_guess(&governor->copied[group_of(match_length)], right);
}

void draft_governor_record_verdict(DraftGovernor *governor, DraftSource source, uint32_t place, bool right) {
    if (source == DRAFT_FORCED)
        count_guess(&governor->forced, right);
    if (source == DRAFT_PREDICTED)
        count_guess(&governor->predicted[place], right);
}

static double share_right(FadingMean guesses, double prior) {
    return mean_with_prior(guesses, prior, PRIOR_TOKENS);
}

/* A head is checked only when it drafts, so a few unlucky guesses would keep a good one idle for long. It
 * gets the benefit of one standard error, which shrinks as it is used. */
static double hopeful_share_right(FadingMean guesses, double prior) {
    double share = share_right(guesses, prior);
    return share + sqrt(share * (1 - share) / (guesses.count + PRIOR_TOKENS));
}

/* Returns the chance that token number `place` of a draft is right, if those before it are. */
static double chance_of_right(const DraftGovernor *governor, const DraftOffer *offer, DraftSource source,
                              uint32_t place) {
    if (source == DRAFT_FORCED)
        return share_right(governor->forced, FORCED_PRIOR);
    if (source == DRAFT_PREDICTED) {
        double prior = place == 0 ? PREDICTED_PRIOR : share_right(governor->predicted[0], PREDICTED_PRIOR);
        return hopeful_share_right(governor->predicted[place], prior);
    }
    /* Until more is known, a match of n tokens is taken to go on for about n more. */
    uint32_t match_length = offer->match_length + place;
    return share_right(governor->copied[group_of(match_length)], match_length / (match_length + 2.0));
}

void draft_governor_record_prediction(DraftGovernor *governor, double seconds) {
    observe(&governor->prediction_seconds, seconds);
}

void draft_governor_record_pass(DraftGovernor *governor, uint32_t rows, double seconds) {
    for (uint32_t group = 0; group < DRAFT_GROUPS; group++)
        fade(&governor->pass_costs[group], REMEMBERED_PASSES);
    fade(&governor->prediction_seconds, REMEMBERED_PASSES);
    observe(&governor->pass_costs[group_of(rows)], seconds / pow(rows, COST_EXPONENT));
    governor->passes++;
    /* Forced tokens are only checked when drafted, so a bad record must wear off by itself. */
    fade(&governor->forced, REMEMBERED_TOKENS);
}

/* Returns the expected seconds of a pass. Each size's prior is the estimate for the size below it, and that
 * of a single row comes from all the passes together. */
static double cost_of_pass(const DraftGovernor *governor, uint32_t rows) {
    FadingMean all = {0};
    for (uint32_t group = 0; group < DRAFT_GROUPS; group++) {
        all.sum += governor->pass_costs[group].sum;
        all.count += governor->pass_costs[group].count;
    }
    double cost = all.sum > 0 ? all.sum / all.count : 1;
    for (uint32_t group = 0; group <= group_of(rows); group++)
        cost = mean_with_prior(governor->pass_costs[group], cost, PRIOR_PASSES);
    return cost * pow(rows, COST_EXPONENT);
}

/* Returns the expected seconds of a pass, with the head's guesses for it. */
static double seconds_of(const DraftGovernor *governor, PassEstimate pass) {
    double prediction_seconds = mean_with_prior(governor->prediction_seconds, 0, PRIOR_PASSES);
    return cost_of_pass(governor, pass.rows) + pass.predictions * prediction_seconds;
}

static double speed_of(const DraftGovernor *governor, PassEstimate pass) {
    return pass.expected_tokens / seconds_of(governor, pass);
}

static PassEstimate with_draft(const DraftGovernor *governor, const DraftOffer *offer, PassEstimate pass,
                               DraftChoice draft) {
    double all_right = 1;
    for (uint32_t place = 0; place < draft.length; place++) {
        all_right *= chance_of_right(governor, offer, draft.source, place);
        pass.expected_tokens += all_right;
    }
    pass.rows += draft.length;
    if (draft.source == DRAFT_PREDICTED)
        pass.predictions = max_u64(pass.predictions, draft.length);
    return pass;
}

static DraftChoice fastest_draft(const DraftGovernor *governor, const DraftOffer *offer, PassEstimate pass) {
    double plain_speed = speed_of(governor, pass);
    double best_speed = 0;
    DraftChoice best = {0};
    for (DraftSource source = 0; source < DRAFT_SOURCES; source++) {
        double least_gain = source == DRAFT_PREDICTED ? LEAST_PREDICTED_GAIN : LEAST_GAIN;
        for (DraftChoice draft = {source, 1}; draft.length <= offer->most[source]; draft.length++) {
            double speed = speed_of(governor, with_draft(governor, offer, pass, draft));
            if (speed > best_speed && speed > least_gain * plain_speed) {
                best_speed = speed;
                best = draft;
            }
        }
    }
    return best;
}

/* Returns whether this pass should be `trial` instead of `best`. The more time a trial is expected to lose,
 * the rarer it is. Intervals are powers of two, so a change of interval never skips the trials that the
 * longest one would make. */
static bool trial_is_due(const DraftGovernor *governor, PassEstimate best, PassEstimate trial) {
    double lost_seconds = seconds_of(governor, trial) - trial.expected_tokens / speed_of(governor, best);
    uint64_t interval = SHORTEST_TRIAL_INTERVAL;
    while (interval < LONGEST_TRIAL_INTERVAL &&
           lost_seconds > TRIAL_SHARE * (double)interval * seconds_of(governor, best))
        interval *= 2;
    return governor->passes % interval == 0;
}

/* Returns the draft for a pass in which the choice is between the head's guesses and no draft. */
static DraftChoice best_or_trial(const DraftGovernor *governor, const DraftOffer *offer, PassEstimate pass,
                                 DraftChoice best) {
    if (governor->predicted[0].count < FIRST_TRIALS - 0.5)
        return (DraftChoice){DRAFT_PREDICTED, governor->passes % 2};
    DraftChoice trial = {DRAFT_PREDICTED, best.length > 0 ? 0 : 1};
    bool due = trial_is_due(governor, with_draft(governor, offer, pass, best),
                            with_draft(governor, offer, pass, trial));
    return due ? trial : best;
}

DraftChoice draft_governor_choose(const DraftGovernor *governor, const DraftOffer *offer,
                                  PassEstimate *pass) {
    DraftChoice draft = fastest_draft(governor, offer, *pass);
    if (offer->most[DRAFT_PREDICTED] > 0 && (draft.length == 0 || draft.source == DRAFT_PREDICTED))
        draft = best_or_trial(governor, offer, *pass, draft);
    *pass = with_draft(governor, offer, *pass, draft);
    return draft;
}
