#include "runtime/programs/serve/scheduler/saving.h"

#include "runtime/programs/common/console.h"
#include "runtime/programs/serve/scheduler/prefix.h"

/* An agent's next turn comes within moments, and rewriting gigabytes for each would wear the disk out. */
#define LEAST_IDLE_SECONDS 1.0
#define BYTES_PER_IDLE_SECOND 200e6

static size_t match_saved(const Seat *seat, Match saved[STORE_MAX_STATES]) {
    return store_match(seat->engine->store, STORED_STATE, seat->tokens, offload_session_length(seat->session),
                       saved);
}

/* False if there is no need, or no way. */
static bool begin(const Seat *seat, StateWriting *writing) {
    size_t length = offload_session_length(seat->session);
    if (length < LEAST_GAIN)
        return false;
    Match saved[STORE_MAX_STATES];
    size_t count = match_saved(seat, saved);
    for (size_t i = 0; i < count; i++)
        if (!saved[i].doubtful && saved[i].common == length && saved[i].count == length)
            return false;
    Record record = {STORED_STATE, prefix_key(seat, length), seat->tokens, length, seat->lasting + 1};
    return store_begin_state(seat->engine->store, &record, seat->session, writing);
}

static void remove_earlier_turns(const Seat *seat) {
    Match saved[STORE_MAX_STATES];
    size_t count = match_saved(seat, saved);
    for (size_t i = 0; i < count; i++)
        if (!saved[i].doubtful && prefix_continues(&saved[i]) &&
            saved[i].count < offload_session_length(seat->session))
            store_remove(seat->engine->store, saved[i].id);
}

/* Returns whether more steps are needed. */
static bool advance(const Seat *seat, StateWriting *writing) {
    WritingProgress progress = store_continue_state(writing);
    if (progress == WRITING_DONE) {
        seat->engine->totals.states_saved++;
        remove_earlier_turns(seat);
    }
    return progress == WRITING_GOES_ON;
}

void saving_save_now(Seat *seat) {
    Engine *engine = seat->engine;
    StateWriting writing = engine->writing;
    seat->unsaved = seat->in_the_way = false;
    if (engine->being_saved == seat)
        engine->being_saved = NULL;
    else if (!begin(seat, &writing))
        return;
    while (advance(seat, &writing))
        continue;
}

static bool is_due(const Seat *seat) {
    if (seat->job || !seat->unsaved)
        return false;
    double idle = console_seconds() - seat->used;
    return seat->in_the_way ||
           (seat->engine->saves_idle && idle >= LEAST_IDLE_SECONDS &&
            idle * BYTES_PER_IDLE_SECOND >= (double)offload_session_state_size(seat->session));
}

bool saving_ask_for(Seat *seat) {
    seat->in_the_way = seat->unsaved;
    return seat->unsaved || seat->engine->being_saved == seat;
}

bool saving_step(Engine *engine) {
    for (Seat *seat = engine->seats; seat < engine->seats + engine->seat_count; seat++) {
        if (engine->being_saved || !is_due(seat))
            continue;
        seat->unsaved = seat->in_the_way = false;
        if (begin(seat, &engine->writing))
            engine->being_saved = seat;
    }
    if (!engine->being_saved)
        return false;
    if (!advance(engine->being_saved, &engine->writing))
        engine->being_saved = NULL;
    return true;
}

void saving_stop(const Seat *seat) {
    Engine *engine = seat->engine;
    if (engine->being_saved != seat)
        return;
    store_abandon_state(&engine->writing);
    engine->being_saved = NULL;
}
