/* A very small neural network that learns while it runs. For each expert it turns some inputs into two
 * corrections, which are added to log odds that the caller supplies. They start at zero. */
#ifndef CACHE_POLICY_LEARNER_H
#define CACHE_POLICY_LEARNER_H

#include "cache/policy/lanes.h"

enum { MOST_INPUTS = 20, HIDDEN_UNITS = 8, OUTPUTS = 2, UNITS = HIDDEN_UNITS + OUTPUTS };

/* Steps a linear congruential generator, with the constants of Numerical Recipes. Use only the upper 16 bits.
 */
static inline uint32_t next_noise(uint32_t noise) {
    return noise * 1664525 + 1013904223;
}

/* The outputs are units too, so they see the inputs directly as well as through the hidden units. */
typedef struct {
    float from_input[MOST_INPUTS][UNITS];
    float from_hidden[OUTPUTS][HIDDEN_UNITS];
} Weights;

typedef struct {
    uint32_t inputs, steps;
    Weights weights;
    Weights momentum, second_moment; /* running means of the gradient and of its square */
} Learner;

/* Experts come in blocks of LANES. A block's inputs are its OUTPUTS starting log odds, which are inputs
 * like any other, and then the rest. */
void learner_init(Learner *learner, uint32_t inputs);
void learner_predict(const Learner *learner, const Lanes *inputs, Lanes chances[OUTPUTS]);

/* The chance that an output should have given, and how much that matters. */
typedef struct {
    Lanes chance, weight;
} TrainingTarget;

/* One step of Adam on the cross-entropy. inputs: blocks x learner->inputs. targets: blocks x OUTPUTS. */
void learner_train(Learner *learner, const Lanes *inputs, uint32_t blocks, const TrainingTarget *targets);

#endif
