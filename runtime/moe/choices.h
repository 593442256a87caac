/* Where a pass ranks one MoE layer's experts, and those of later layers ahead of time. */
#ifndef RUNTIME_MOE_CHOICES_H
#define RUNTIME_MOE_CHOICES_H

#include "runtime/layers/linear.h"

/* Experts ranked beyond the chosen ones, for the cache's sake. */
enum { RUNNERS_UP = MAX_GUESSES - MAX_TOP_K };

typedef struct {
    uint16_t *routes; /* tokens x top_k */
    float *weights;   /* likewise */
    Buffer logits, merits;
    /* What the device's `route` gives: the tokens' own rows, then those of later layers' routers. */
    Buffer ranking;
    float *host_ranking;
    Operand early;                       /* the stream's last rows, as a later layer would see them now */
    uint32_t early_rows[MAX_LOOK_AHEAD]; /* by distance, where its ranking starts; 0 if it has none yet */
} Choices;

/* The experts that a ranking of one token has. */
uint32_t choices_most_ranked(const Router *router);
/* Takes the scratch, when measuring too. `width` is that of the router's input. */
Choices choices_take(const Router *router, uint32_t width, Pass *pass);
/* Ranks each row of the input into the ranking, from `first_row` on. */
void choices_rank(const Choices *choices, Pass *pass, const Linear *scorer, const Router *router,
                  const Operand *input, uint32_t first_row);
/* Brings the first rows of the ranking to the host, for the two below. */
void choices_fetch(const Choices *choices, Pass *pass, uint32_t rows);
float *choices_row(const Choices *choices, size_t row);
/* False if the row's scores were not finite, or a failing device has left anything but ids there. */
bool choices_read(const Choices *choices, size_t row, uint32_t count, uint16_t *ranked);

#endif
