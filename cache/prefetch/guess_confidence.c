/* The regression is a Kalman filter on its weights. That needs few guesses, and no learning rate to suit the
 * scale of a router's margins. */
#include "cache/prefetch/guess_confidence.h"

#include <math.h>

/* With each guess, a rank's counts keep this share of their value, so about the last 200 guesses count. */
#define RECORD_FADE 0.995f
/* The first estimate for a rank weighs as much as this many guesses. */
#define PRIOR_GUESSES 2.f
/* With each guess, a weight regains this share of its first variance, so that it can follow a change. */
#define DRIFT 2e-5

enum { CLUE_ONE, CLUE_RANK, CLUE_MARGIN, CLUE_CHANCE };
static const double FIRST_VARIANCES[CLUES] = {0.5, 0.1, 16, 0.1};

void confidence_init(GuessConfidence *confidence, uint32_t top_k) {
    *confidence = (GuessConfidence){.weights[CLUE_RANK] = 1};
    for (uint32_t rank = 0; rank < MAX_GUESSES; rank++) {
        confidence->right[rank] = PRIOR_GUESSES * (rank < top_k ? 0.6f : 0.1f);
        confidence->made[rank] = PRIOR_GUESSES;
    }
    for (int i = 0; i < CLUES; i++)
        confidence->covariance[i][i] = FIRST_VARIANCES[i];
}

/* fmaxf turns NaN, which would poison the weights for good, into the lower bound. */
static float bounded(float value, float least, float most) {
    return fminf(fmaxf(value, least), most);
}

static float estimate(const GuessConfidence *confidence, GuessClues clues, double inputs[CLUES]) {
    float record = bounded(confidence->right[clues.rank] / confidence->made[clues.rank], 0.01f, 0.99f);
    inputs[CLUE_ONE] = 1;
    inputs[CLUE_RANK] = logf(record / (1 - record));
    inputs[CLUE_MARGIN] = bounded(clues.margin, -4, 4);
    inputs[CLUE_CHANCE] = logf(bounded(clues.chance, 1e-3f, 1) * 20); /* about 0 for a usual expert */
    double log_odds = 0;
    for (int i = 0; i < CLUES; i++)
        log_odds += confidence->weights[i] * inputs[i];
    return 1 / (1 + expf((float)-log_odds));
}

float confidence_of(const GuessConfidence *confidence, GuessClues clues) {
    double inputs[CLUES];
    return estimate(confidence, clues, inputs);
}

void confidence_record(GuessConfidence *confidence, GuessClues clues, bool right) {
    double outcome = right ? 1 : 0;
    double inputs[CLUES];
    double direction[CLUES] = {0};
    double doubt = 0;
    double expected = estimate(confidence, clues, inputs);
    for (int i = 0; i < CLUES; i++) {
        for (int j = 0; j < CLUES; j++)
            direction[i] += confidence->covariance[i][j] * inputs[j];
        doubt += direction[i] * inputs[i];
    }
    /* The floor bounds the step after a sure estimate that was wrong. */
    double slope = fmax(expected * (1 - expected), 0.02);
    double gain = 1 / (1 + slope * doubt);
    for (int i = 0; i < CLUES; i++) {
        confidence->weights[i] += gain * direction[i] * (outcome - expected);
        for (int j = 0; j < CLUES; j++)
            confidence->covariance[i][j] -= gain * slope * (direction[i] * direction[j]);
        if (confidence->covariance[i][i] < FIRST_VARIANCES[i])
            confidence->covariance[i][i] += DRIFT * FIRST_VARIANCES[i];
    }
    confidence->right[clues.rank] = confidence->right[clues.rank] * RECORD_FADE + (float)outcome;
    confidence->made[clues.rank] = confidence->made[clues.rank] * RECORD_FADE + 1;
}
