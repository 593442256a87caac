/* Decides how many tokens to draft, from how often drafts have been right and what passes have cost. A verify
 * pass reads every expert that any of its tokens chooses, so a wrong draft costs disk time as well as
 * arithmetic, and only long runs that are right save any. A zeroed governor knows nothing yet. */
#ifndef RUNTIME_DRAFT_GOVERNOR_H
#define RUNTIME_DRAFT_GOVERNOR_H

#include <stdbool.h>
#include <stdint.h>

/* Both lengths of matches and rows of passes are grouped by powers of two, from 1 to 64. */
enum { DRAFT_GROUPS = 7 };

typedef struct {
    /* For each length of match, how often its next token was right, and how often one was seen. Both decay.
     */
    float right[DRAFT_GROUPS], tried[DRAFT_GROUPS];
    /* For each size of pass, its seconds divided by rows ^ COST_EXPONENT. It is 0 until one is measured. */
    double pass_seconds[DRAFT_GROUPS];
} DraftGovernor;

/* Learns whether the token after a match of this length was the one that the model chose. Call it for every
 * token, drafted or not. */
void draft_governor_record_token(DraftGovernor *governor, uint32_t match_length, bool right);
void draft_governor_record_pass(DraftGovernor *governor, uint32_t rows, double seconds);

/* A pass that is being put together. */
typedef struct {
    uint32_t rows;
    double expected_tokens;
} PassEstimate;

/* Returns the number of tokens, up to `most`, that is best drafted from a match, and adds them to the
 * estimate. It is 0 unless drafting is expected to gain. */
uint32_t draft_governor_choose(const DraftGovernor *governor, uint32_t match_length, uint32_t most,
                               PassEstimate *pass);

#endif
