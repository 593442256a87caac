/* The scratch in which a pass ranks one MoE layer's experts, and guesses those of later layers. */
#ifndef RUNTIME_MOE_CHOICES_H
#define RUNTIME_MOE_CHOICES_H

#include "runtime/layers/linear.h"

/* This many experts are ranked beyond the chosen ones, to tell the cache what the next token may choose. */
enum { RUNNERS_UP = MAX_GUESSES - MAX_TOP_K };

typedef struct {
    uint16_t *routes; /* tokens x top_k */
    float *weights;   /* likewise */
    ExpertGuess near_misses[RUNNERS_UP];
    uint32_t near_miss_count;
    Buffer logits, merits;
    /* The output of the device's `route`. A row has the ranked experts' ids, and then a value for each. The
     * tokens' own rows come first, and then those of later layers' routers. */
    Buffer ranking;
    float *host_ranking;
    float *host_logits; /* for preferred_routing.h: a row for each decoded token, and one for merits */
    Operand early;      /* the stream's last rows, as a later layer would see them now */
    uint32_t early_rows[MAX_LOOK_AHEAD]; /* by distance, where its ranking starts; 0 if it has none yet */
} Choices;

static inline bool pass_decodes_one_token(const Pass *pass) {
    return pass->request.kind != PASS_PREFILL && pass->request.rows == 1;
}

/* Returns how many experts are ranked for a single decoded token: the top-k and the runners-up. */
uint32_t choices_most_ranked(const Router *router);
/* Takes the scratch. `width` is that of the router's input. With `ranks_later_layers`, the ranking has rows
 * for those too. */
Choices choices_take(const Network *network, const Router *router, Scratch *scratch, uint32_t tokens,
                     uint32_t width, bool ranks_later_layers);
/* The runners-up of a single decoded token tell the cache what the next may choose. Any other pass ranks only
 * the chosen experts, and this narrows the ranking to them. */
void choices_fit_to_pass(Choices *choices, const Router *router, const Pass *pass);
/* Brings the first rows of the ranking to the host, for the two below. */
void choices_fetch(const Choices *choices, Pass *pass, uint32_t rows);
float *choices_row(const Choices *choices, size_t row);
/* Copies the first `count` ids of a row. Returns false if the row's scores were not finite, or a failing
 * device has left anything but ids there. */
bool choices_read(const Choices *choices, size_t row, uint32_t count, uint16_t *ranked);

#endif
