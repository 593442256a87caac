/* Restricts sampling to the tokens that a turn's grammar and tool choice allow. It allocates only when it is
 * created. */
#ifndef RUNTIME_SAMPLING_CONSTRAINT_H
#define RUNTIME_SAMPLING_CONSTRAINT_H

#include "io/base/error.h"
#include "runtime/offload.h"

typedef struct Constraint Constraint;

/* *out is NULL if the turn has nothing to enforce. `max_tokens` is 0 for no limit. */
Status constraint_create(const offload_turn *turn, uint32_t max_tokens, Constraint **out);
void constraint_destroy(Constraint *constraint);
/* Sets the logits of the tokens that may not come next to -infinity. Returns true if a grammar chose them. */
bool constraint_apply(Constraint *constraint, float *logits, uint32_t count);
void constraint_accept(Constraint *constraint, int32_t token);
/* Does the work of sampler_forced_tokens. */
size_t constraint_forced_tokens(const Constraint *constraint, int32_t *tokens, size_t capacity);

#endif
