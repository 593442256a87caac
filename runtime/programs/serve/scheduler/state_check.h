/* Checks that a restored state was computed by this model, for old files that cannot say so themselves. */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_STATE_CHECK_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_STATE_CHECK_H

#include "runtime/programs/serve/scheduler/engine.h"

/* The conversation's session must begin with these tokens. If this returns true, it is left with exactly
 * those. */
bool state_is_this_models(const Conversation *conversation, const int32_t *tokens, size_t count);

#endif
