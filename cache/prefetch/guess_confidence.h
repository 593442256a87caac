/* How likely a guess about a later layer is to come true, learnt from the guesses so far. */
#ifndef CACHE_PREFETCH_GUESS_CONFIDENCE_H
#define CACHE_PREFETCH_GUESS_CONFIDENCE_H

#include <stdbool.h>
#include <stdint.h>

enum { MAX_GUESSES = 32, CLUES = 4 };

/* What is known when the guess is made. */
typedef struct {
    uint32_t rank; /* from 0: at the early router, or by votes if the pass has several tokens */
    float margin; /* the log of its score there, over the score that divides the chosen from the rest; or 0 */
    float chance; /* by the policy, which knows only earlier tokens; or 0 */
} GuessClues;

/* The record of each rank gives the first estimate. A logistic regression corrects it by the other clues,
 * which spares a third of the wrong reads. */
typedef struct {
    float right[MAX_GUESSES], made[MAX_GUESSES]; /* fading counts, by rank */
    double weights[CLUES], covariance[CLUES][CLUES];
} GuessConfidence;

void confidence_init(GuessConfidence *confidence, uint32_t top_k);
float confidence_of(const GuessConfidence *confidence, GuessClues clues);
void confidence_record(GuessConfidence *confidence, GuessClues clues, bool right);

#endif
