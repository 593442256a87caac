#include "runtime/programs/serve/scheduler/saving.h"

#include "io/base/basics.h"
#include "runtime/programs/serve/scheduler/prefix.h"

/* An agent's next turn comes within moments, and rewriting gigabytes for each would wear the disk out. */
#define LEAST_IDLE_SECONDS 1.0
#define BYTES_PER_IDLE_SECOND 200e6

/* While a job waits for a save, writing gets this long between two passes; otherwise it gets one layer. The
 * value is a guess at the longest gap in a reply that a reader does not notice. */
#define TURN_SECONDS 0.05

static SaveTask whole_state(const Conversation *conversation) {
    return (SaveTask){.kind = STORED_STATE, .length = offload_session_length(conversation->session)};
}

static size_t match_saved(const Conversation *conversation, size_t length,
                          PrefixMatch saved[STORE_MAX_STATES]) {
    return store_match(conversation->engine->store, STORED_STATE, conversation->tokens, length, saved);
}

static bool is_stored(const Conversation *conversation, size_t length) {
    PrefixMatch saved[STORE_MAX_STATES];
    size_t count = match_saved(conversation, length, saved);
    for (size_t i = 0; i < count; i++)
        if (!saved[i].doubtful && saved[i].common == length && saved[i].count == length)
            return true;
    return false;
}

/* Starts to write. Returns false if the task has too few tokens, is stored already, or cannot be written. */
static bool begin(Saving *saving, Conversation *conversation, SaveTask task) {
    bool is_state = task.kind == STORED_STATE;
    if (task.length < LEAST_GAIN || (is_state && is_stored(conversation, task.length)))
        return false;
    StateRecord record = {.kind = task.kind,
                          .key = prefix_key(conversation, task.length),
                          .tokens = conversation->tokens,
                          .count = task.length,
                          .detail = is_state ? conversation->lasting + 1 : 0};
    if (!store_begin_state(conversation->engine->store, &record, conversation->session, &saving->writing))
        return false;
    saving->conversation = conversation;
    saving->task = task;
    return true;
}

static void remove_earlier_turns(const Conversation *conversation, size_t length) {
    PrefixMatch saved[STORE_MAX_STATES];
    size_t count = match_saved(conversation, length, saved);
    for (size_t i = 0; i < count; i++)
        if (!saved[i].doubtful && prefix_continues(&saved[i]) && saved[i].count < length)
            store_remove(conversation->engine->store, saved[i].id);
}

static void advance(Saving *saving) {
    Conversation *conversation = saving->conversation;
    WritingProgress progress = store_continue_state(&saving->writing);
    if (progress == WRITING_GOES_ON)
        return;
    if (progress == WRITING_DONE && saving->task.kind == STORED_STATE) {
        conversation->engine->totals.states_saved++;
        remove_earlier_turns(conversation, saving->task.length);
    }
    conversation->pending_save = (SaveTask){0};
    saving->conversation = NULL;
}

void saving_save_now(Conversation *conversation) {
    Saving *under_way = &conversation->engine->saving;
    while (under_way->conversation == conversation)
        advance(under_way);
    conversation->unsaved = false;
    conversation->pending_save = (SaveTask){0};
    Saving saving;
    if (!begin(&saving, conversation, whole_state(conversation)))
        return;
    while (saving.conversation)
        advance(&saving);
}

bool saving_is_pending(const Conversation *conversation) {
    return conversation->pending_save.length > 0;
}

void saving_schedule(Conversation *conversation, SaveTask task) {
    conversation->pending_save = task;
}

bool saving_schedule_whole(Conversation *conversation) {
    bool under_way = conversation->engine->saving.conversation == conversation;
    if (!saving_is_pending(conversation) && (conversation->unsaved || under_way)) {
        saving_schedule(conversation, whole_state(conversation));
        conversation->unsaved = false;
    }
    return saving_is_pending(conversation);
}

bool saving_any_pending(Engine *engine) {
    FOR_EACH_CONVERSATION(conversation, engine) {
        if (saving_is_pending(conversation))
            return true;
    }
    return false;
}

bool saving_pauses_job(const Conversation *conversation) {
    return conversation->engine->info.forgets && saving_is_pending(conversation);
}

static bool has_been_idle_long_enough(const Conversation *conversation) {
    if (conversation->job || !conversation->unsaved || !conversation->engine->saves_idle)
        return false;
    double idle = clock_seconds() - conversation->used;
    return idle >= LEAST_IDLE_SECONDS &&
           idle * BYTES_PER_IDLE_SECOND >= (double)offload_session_state_size(conversation->session);
}

/* One file is written at a time, because the store can only make room for one. Pending saves go before those
 * of conversations that are merely idle. */
static void begin_next(Engine *engine) {
    FOR_EACH_CONVERSATION(conversation, engine) {
        if (!saving_is_pending(conversation))
            continue;
        if (begin(&engine->saving, conversation, conversation->pending_save))
            return;
        conversation->pending_save = (SaveTask){0};
    }
    FOR_EACH_CONVERSATION(conversation, engine) {
        if (!has_been_idle_long_enough(conversation))
            continue;
        conversation->unsaved = false;
        if (begin(&engine->saving, conversation, whole_state(conversation)))
            return;
    }
}

bool saving_take_turn(Engine *engine) {
    Saving *saving = &engine->saving;
    bool pending = saving_any_pending(engine);
    double deadline = clock_seconds() + (pending ? TURN_SECONDS : 0);
    if (!saving->conversation)
        begin_next(engine);
    /* A pending save may have needed no writing, and then its job can start without an idle wait. */
    if (!saving->conversation)
        return pending;
    do
        advance(saving);
    while (saving->conversation && clock_seconds() < deadline);
    return true;
}

void saving_stop(Conversation *conversation) {
    Saving *saving = &conversation->engine->saving;
    conversation->pending_save = (SaveTask){0};
    if (saving->conversation != conversation)
        return;
    store_abandon_state(&saving->writing);
    saving->conversation = NULL;
}
