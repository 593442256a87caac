/* Decides where a draft comes from and how long it is, from how often drafts have been right and what passes
 * have cost. A verify pass reads every expert that any of its tokens chooses, so a wrong draft costs disk
 * time as well as arithmetic, and only long runs that are right save any. A zeroed governor knows nothing
 * yet. */
#ifndef RUNTIME_DRAFT_GOVERNOR_H
#define RUNTIME_DRAFT_GOVERNOR_H

#include <stdbool.h>
#include <stdint.h>

#include "runtime/layers/draft_head.h"

/* Both lengths of matches and rows of passes are grouped by powers of two, from 1 to 64. */
enum { DRAFT_GROUPS = 7 };

typedef enum {
    DRAFT_COPIED,    /* from an earlier place in the context */
    DRAFT_FORCED,    /* by the reply's grammar */
    DRAFT_PREDICTED, /* by the model's MTP head */
    DRAFT_SOURCES
} DraftSource;

/* The sum and the number of some observations. Both decay, so their mean follows the recent ones. */
typedef struct {
    double sum, count;
} FadingMean;

typedef struct {
    /* These three observe 1 for a right guess and 0 for a wrong one. */
    FadingMean copied[DRAFT_GROUPS]; /* by the length of the match */
    FadingMean forced;
    FadingMean predicted[MOST_PREDICTED_TOKENS]; /* by the place in the draft */
    /* For each size of pass, its seconds divided by rows ^ COST_EXPONENT. */
    FadingMean pass_costs[DRAFT_GROUPS];
    FadingMean prediction_seconds; /* that the head takes to guess one token */
    uint64_t passes;
} DraftGovernor;

typedef struct {
    DraftSource source;
    uint32_t length;
} DraftChoice;

/* Learns whether the token after a match of this length was the one that the model chose. Call it for every
 * token, drafted or not. */
void draft_governor_record_copy(DraftGovernor *governor, uint32_t match_length, bool right);
/* Learns whether token number `place` of a draft was right. Those before it must have been. */
void draft_governor_record_verdict(DraftGovernor *governor, DraftSource source, uint32_t place, bool right);
void draft_governor_record_prediction(DraftGovernor *governor, double seconds);
void draft_governor_record_pass(DraftGovernor *governor, uint32_t rows, double seconds);

/* What one reply could draft. */
typedef struct {
    uint32_t most[DRAFT_SOURCES]; /* tokens */
    uint32_t match_length;
} DraftOffer;

/* A pass that is being put together. */
typedef struct {
    uint32_t rows;
    uint32_t predictions; /* the length of its longest predicted draft; the replies share those passes */
    double expected_tokens;
} PassEstimate;

/* Returns the best draft of the offer, and adds it to the estimate. It is empty unless drafting is expected
 * to gain. */
DraftChoice draft_governor_choose(const DraftGovernor *governor, const DraftOffer *offer, PassEstimate *pass);

#endif
