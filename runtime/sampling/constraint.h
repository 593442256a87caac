/* Holds sampling to what a turn allows. It allocates only when it is created. */
#ifndef RUNTIME_SAMPLING_CONSTRAINT_H
#define RUNTIME_SAMPLING_CONSTRAINT_H

#include "io/base/error.h"
#include "runtime/offload.h"

typedef struct Constraint Constraint;

/* *out is NULL if the turn has nothing to enforce. `max_tokens` is 0 for no limit. */
Status constraint_create(const offload_turn *turn, uint32_t max_tokens, Constraint **out);
void constraint_destroy(Constraint *constraint);
/* Sets the logits of the tokens that may not come next to -infinity. True if a grammar chose them. */
bool constraint_apply(Constraint *constraint, float *logits, uint32_t count);
void constraint_accept(Constraint *constraint, int32_t token);

#endif
