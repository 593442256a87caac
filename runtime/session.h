/* One sequence of tokens: the state of each layer after it, and the logits of the next token. */
#ifndef RUNTIME_SESSION_H
#define RUNTIME_SESSION_H

#include "runtime/model.h"

struct offload_session {
    offload_model *model;
    offload_session_options options;
    UserObserver watcher;
    uint32_t length;
    void *states[MAX_LAYERS];
    StateMemory memory[PLACE_COUNT];
    float *logits;
    bool has_logits;
};

/* Takes the pages that a sequence of this length needs. */
Status session_reserve(offload_session *session, size_t length);

/* Forgets every token, and gives the pages back to the slots. */
void session_empty(offload_session *session);
uint64_t session_state_id(const offload_model *model);

#endif
