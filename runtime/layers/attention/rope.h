/* Rotary position embedding. The angles are computed once a pass for all layers that share them. */
#ifndef RUNTIME_LAYERS_ATTENTION_ROPE_H
#define RUNTIME_LAYERS_ATTENTION_ROPE_H

#include "runtime/builder/builder.h"

typedef struct Rope Rope;

typedef struct {
    uint32_t rotated; /* values at the start of each head */
    RopePairing pairing;
    float default_base;
    const char *section;   /* of rope_parameters, where each kind of layer has its own; or NULL */
    const char *base_keys; /* in place of the usual ones; or NULL */
    bool unscaled;         /* whatever the config says of scaling is for other layers */
    /* These concern YaRN. */
    bool exact_ramp;     /* its ends are not rounded, unless the config says so */
    bool unit_magnitude; /* it leaves the vectors' lengths alone */
    bool scales_scores;  /* the layers apply rope_score_factor */
} RopeSpec;

/* Takes the base and any linear, Llama 3 or YaRN scaling from the config. */
const Rope *rope_create(NetworkBuilder *builder, RopeSpec spec);
/* Returns a RoPE that rotates each token as `rope` rotates the one `lag` positions before it. With `inverse`,
 * it rotates the other way. */
const Rope *rope_variant(NetworkBuilder *builder, const Rope *rope, uint32_t lag, bool inverse);
/* Returns how many of a head's values the config rotates, or `share` of them if it does not say. */
uint32_t rope_rotated_count(NetworkBuilder *builder, const char *section, uint32_t head_size, float share);
/* Returns how many values it rotates in each head, or 0 for NULL. */
uint32_t rope_width(const Rope *rope);
/* Returns the factor that DeepSeek's form of YaRN applies to attention scores, or 1 for NULL. */
float rope_score_factor(const Rope *rope);

/* The two channels of a head that are rotated together. */
typedef struct {
    uint32_t first, second;
} RopePair;

RopePair rope_pair(const Rope *rope, uint32_t pair);
/* Turns rotated heads in host memory into what they would have been so many positions later. */
void rope_advance(const Rope *rope, float *heads, uint32_t count, uint32_t head_size, uint32_t positions);

/* Rotates `x` in place. It has a row for each token of the pass. */
void rope_apply(const Rope *rope, Pass *pass, Buffer x, uint32_t head_size);
/* Does the same where the rows of `x` are the pass's tokens from `first_row` on. */
void rope_apply_from(const Rope *rope, Pass *pass, Buffer x, uint32_t head_size, uint32_t first_row);
/* Does the same where they are every step-th token from `first_row` on. */
void rope_apply_every(const Rope *rope, Pass *pass, Buffer x, uint32_t head_size, uint32_t first_row,
                      uint32_t step);

#endif
