/* Whether a restored state was computed by this model, where its file cannot say. */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_STATE_CHECK_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_STATE_CHECK_H

#include "runtime/programs/serve/scheduler/engine.h"

/* The seat's session begins with these tokens. If the answer is yes, it is left with exactly those. */
bool state_is_this_models(const Conversation *conversation, const int32_t *tokens, size_t count);

#endif
