#include "cache/policy/learner.h"

#include <math.h>
#include <string.h>

/* Log odds span ten times the range of the other inputs. */
static const float LOG_ODDS_GAIN = 0.2f;

/* The rate starts high, to learn quickly, and its extra part has halved after RATE_HALVING_STEPS. It settles
 * low enough to average out noise, and high enough to follow a change. These are among the parameters that
 * were chosen on the traces named in docs/guide/hit-rates.md. */
static const float FINAL_RATE = 0.002f;
static const float EXTRA_RATE = 0.02f;
static const float RATE_HALVING_STEPS = 500;

/* These are the shares of Adam's two running means that a step replaces. A larger share reacts sooner, and is
 * noisier. The second mean starts as a plain mean, by adding the rest of 1 over the number of steps. */
static const float MOMENTUM_SHARE = 0.2f;
static const float SECOND_MOMENT_SHARE = 0.002f;
static const float SECOND_MOMENT_REST = 0.998f;
/* This keeps a weight whose gradients are tiny from taking full steps on noise. */
static const float ADAM_EPSILON = 1e-4f;
/* This keeps an unused input's means from decaying into slow subnormal numbers. */
static const float LEAST_SLOPE = 1e-12f;

void learner_init(Learner *learner, uint32_t inputs) {
    *learner = (Learner){.inputs = inputs};
    /* Hidden units must differ from the start, or they would all learn the same. */
    uint32_t noise = 1;
    for (uint32_t input = 0; input < inputs; input++) {
        for (int unit = OUTPUTS; unit < UNITS; unit++) {
            noise = next_noise(noise);
            learner->weights.from_input[input][unit] = (float)(noise >> 16) / 65536 - 0.5f;
        }
    }
}

INLINED Lanes scaled_input(const Lanes *inputs, uint32_t input) {
    return input < OUTPUTS ? inputs[input] * LOG_ODDS_GAIN : inputs[input];
}

INLINED void run_units(const Learner *learner, const Lanes *inputs, Lanes units[UNITS]) {
    UNROLLED
    for (int unit = 0; unit < UNITS; unit++)
        units[unit] = unit < OUTPUTS ? inputs[unit] : lanes_of(0);
    for (uint32_t input = 0; input < learner->inputs; input++) {
        Lanes value = scaled_input(inputs, input);
        UNROLLED
        for (int unit = 0; unit < UNITS; unit++)
            units[unit] += value * learner->weights.from_input[input][unit];
    }
    UNROLLED
    for (int hidden = 0; hidden < HIDDEN_UNITS; hidden++) {
        Lanes active = lanes_gate(units[OUTPUTS + hidden], units[OUTPUTS + hidden]);
        UNROLLED
        for (int output = 0; output < OUTPUTS; output++)
            units[output] += active * learner->weights.from_hidden[output][hidden];
    }
}

WIDE void learner_predict(const Learner *learner, const Lanes *inputs, Lanes chances[OUTPUTS]) {
    Lanes units[UNITS];
    run_units(learner, inputs, units);
    for (int output = 0; output < OUTPUTS; output++)
        chances[output] = lanes_chance(units[output]);
}

/* Applies one Adam step to one weight. `fresh` is the share of the newest squared gradient in its running
 * mean. */
INLINED void descend(float *weight, float *momentum, float *second_moment, Lanes slopes, float rate,
                     float fresh) {
    float slope = lanes_sum(slopes) + LEAST_SLOPE;
    *momentum += (slope - *momentum) * MOMENTUM_SHARE;
    *second_moment += (slope * slope - *second_moment) * fresh;
    *weight -= rate * *momentum / (sqrtf(*second_moment) + ADAM_EPSILON);
}

WIDE void learner_train(Learner *learner, const Lanes *inputs, uint32_t blocks,
                        const TrainingTarget *targets) {
    Lanes from_input[MOST_INPUTS][UNITS];
    Lanes from_hidden[OUTPUTS][HIDDEN_UNITS] = {0};
    memset(from_input, 0, learner->inputs * sizeof from_input[0]);
    Weights *weights = &learner->weights;
    Weights *momentum = &learner->momentum;
    Weights *second_moment = &learner->second_moment;
    for (uint32_t block = 0; block < blocks; block++, inputs += learner->inputs, targets += OUTPUTS) {
        Lanes units[UNITS];
        Lanes errors[UNITS];
        run_units(learner, inputs, units);
        for (int output = 0; output < OUTPUTS; output++)
            errors[output] = (lanes_chance(units[output]) - targets[output].chance) * targets[output].weight;
        for (int hidden = 0; hidden < HIDDEN_UNITS; hidden++) {
            Lanes unit = units[OUTPUTS + hidden];
            Lanes error = lanes_of(0);
            for (int output = 0; output < OUTPUTS; output++) {
                error += errors[output] * weights->from_hidden[output][hidden];
                from_hidden[output][hidden] += errors[output] * lanes_gate(unit, unit);
            }
            errors[OUTPUTS + hidden] = lanes_gate(error, unit);
        }
        for (uint32_t input = 0; input < learner->inputs; input++) {
            Lanes value = scaled_input(inputs, input);
            UNROLLED
            for (int unit = 0; unit < UNITS; unit++)
                from_input[input][unit] += value * errors[unit];
        }
    }

    if (learner->steps < UINT32_MAX)
        learner->steps++;
    float steps = (float)learner->steps;
    float rate = FINAL_RATE + EXTRA_RATE / (1 + steps / RATE_HALVING_STEPS);
    float fresh = SECOND_MOMENT_SHARE + SECOND_MOMENT_REST / steps;
    for (uint32_t input = 0; input < learner->inputs; input++)
        for (int unit = 0; unit < UNITS; unit++)
            descend(&weights->from_input[input][unit], &momentum->from_input[input][unit],
                    &second_moment->from_input[input][unit], from_input[input][unit], rate, fresh);
    for (int output = 0; output < OUTPUTS; output++)
        for (int hidden = 0; hidden < HIDDEN_UNITS; hidden++)
            descend(&weights->from_hidden[output][hidden], &momentum->from_hidden[output][hidden],
                    &second_moment->from_hidden[output][hidden], from_hidden[output][hidden], rate, fresh);
}
