#include "runtime/programs/serve/scheduler/saving.h"

#include "io/base/basics.h"
#include "runtime/programs/common/console.h"
#include "runtime/programs/serve/scheduler/prefix.h"

/* An agent's next turn comes within moments, and rewriting gigabytes for each would wear the disk out. */
#define LEAST_IDLE_SECONDS 1.0
#define BYTES_PER_IDLE_SECOND 200e6

static size_t match_saved(const Conversation *conversation, PrefixMatch saved[STORE_MAX_STATES]) {
    return store_match(conversation->engine->store, STORED_STATE, conversation->tokens,
                       offload_session_length(conversation->session), saved);
}

/* Starts to write the state. Returns false if it is too short, is stored already, or cannot be written. */
static bool begin(const Conversation *conversation, StateWriting *writing) {
    size_t length = offload_session_length(conversation->session);
    if (length < LEAST_GAIN)
        return false;
    PrefixMatch saved[STORE_MAX_STATES];
    size_t count = match_saved(conversation, saved);
    for (size_t i = 0; i < count; i++)
        if (!saved[i].doubtful && saved[i].common == length && saved[i].count == length)
            return false;
    StateRecord record = {.kind = STORED_STATE,
                          .key = prefix_key(conversation, length),
                          .tokens = conversation->tokens,
                          .count = length,
                          .detail = conversation->lasting + 1};
    return store_begin_state(conversation->engine->store, &record, conversation->session, writing);
}

static void remove_earlier_turns(const Conversation *conversation) {
    PrefixMatch saved[STORE_MAX_STATES];
    size_t count = match_saved(conversation, saved);
    for (size_t i = 0; i < count; i++)
        if (!saved[i].doubtful && prefix_continues(&saved[i]) &&
            saved[i].count < offload_session_length(conversation->session))
            store_remove(conversation->engine->store, saved[i].id);
}

/* Returns whether more steps are needed. */
static bool advance(const Conversation *conversation, StateWriting *writing) {
    WritingProgress progress = store_continue_state(writing);
    if (progress == WRITING_DONE) {
        conversation->engine->totals.states_saved++;
        remove_earlier_turns(conversation);
    }
    return progress == WRITING_GOES_ON;
}

void saving_save_now(Conversation *conversation) {
    Engine *engine = conversation->engine;
    StateWriting writing = engine->writing;
    conversation->unsaved = conversation->blocks_job = false;
    if (engine->being_saved == conversation)
        engine->being_saved = NULL;
    else if (!begin(conversation, &writing))
        return;
    while (advance(conversation, &writing))
        continue;
}

static bool is_due(const Conversation *conversation) {
    if (conversation->job || !conversation->unsaved)
        return false;
    double idle = clock_seconds() - conversation->used;
    return conversation->blocks_job ||
           (conversation->engine->saves_idle && idle >= LEAST_IDLE_SECONDS &&
            idle * BYTES_PER_IDLE_SECOND >= (double)offload_session_state_size(conversation->session));
}

bool saving_ask_for(Conversation *conversation) {
    conversation->blocks_job = conversation->unsaved;
    return conversation->unsaved || conversation->engine->being_saved == conversation;
}

bool saving_step(Engine *engine) {
    for (Conversation *conversation = engine->conversations;
         conversation < engine->conversations + engine->conversation_count; conversation++) {
        if (engine->being_saved || !is_due(conversation))
            continue;
        conversation->unsaved = conversation->blocks_job = false;
        if (begin(conversation, &engine->writing))
            engine->being_saved = conversation;
    }
    if (!engine->being_saved)
        return false;
    if (!advance(engine->being_saved, &engine->writing))
        engine->being_saved = NULL;
    return true;
}

void saving_stop(const Conversation *conversation) {
    Engine *engine = conversation->engine;
    if (engine->being_saved != conversation)
        return;
    store_abandon_state(&engine->writing);
    engine->being_saved = NULL;
}
