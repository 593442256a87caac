#include "runtime/programs/serve/scheduler/prefix.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "runtime/programs/common/console.h"
#include "runtime/programs/serve/scheduler/saving.h"
#include "runtime/programs/serve/scheduler/state_check.h"

/* Moving a token's state to or from the disk is some hundred times cheaper than computing it. */
enum { TOKENS_MOVED_PER_GAIN = 64 };
/* A checkpoint in mid-chunk costs a second pass over the experts. */
enum { LEAST_FORK_GAIN = 128, CHECKPOINT_SPACING = 2048 };

typedef struct {
    Engine *engine;
    const int32_t *tokens;
    size_t count;
    Match checkpoints[STORE_MAX_STATES];
    size_t checkpoint_count;
    Match nearest; /* of all that was looked at, for the log */
} Search;

static bool worth_moving(size_t gain, size_t moved) {
    return gain >= LEAST_GAIN && gain >= moved / TOKENS_MOVED_PER_GAIN;
}

static size_t excerpt_length(size_t from, size_t count) {
    return count - from < EXCERPT_TOKENS ? count - from : EXCERPT_TOKENS;
}

/* The last token is left out, since it must be computed for its logits. */
static Match match_seat(const Seat *seat, const int32_t *tokens, size_t count) {
    Match match = {.detail = seat->lasting + 1, .count = offload_session_length(seat->session)};
    while (match.common < match.count && match.common + 1 < count &&
           seat->tokens[match.common] == tokens[match.common])
        match.common++;
    memcpy(match.after, seat->tokens + match.common,
           excerpt_length(match.common, match.count) * sizeof *tokens);
    return match;
}

/* Tokens that differ only in the reply, or in the prompt's very end, are the same conversation. */
bool prefix_continues(const Match *match) {
    return match->common + 1 >= match->detail || match->common == match->count;
}

static bool loses_conversation(const Match *match) {
    return !prefix_continues(match) && worth_moving(match->count - match->common, match->count);
}

uint64_t prefix_key(const Seat *seat, size_t length) {
    return XXH3_64bits(seat->tokens, length * sizeof *seat->tokens);
}

static void empty_seat(Seat *seat) {
    offload_session_truncate(seat->session, 0);
}

void prefix_evict(Seat *seat) {
    saving_save_now(seat);
    empty_seat(seat);
}

bool prefix_evict_idle(Engine *engine) {
    Seat *oldest = NULL;
    for (Seat *seat = engine->seats; seat < engine->seats + engine->seat_count; seat++)
        if (!seat->job && offload_session_length(seat->session) > 0 && (!oldest || seat->used < oldest->used))
            oldest = seat;
    if (oldest)
        prefix_evict(oldest);
    return oldest;
}

Seat *prefix_choose_seat(Engine *engine, const int32_t *tokens, size_t count) {
    Seat *best = NULL;
    double best_merit = 0;
    for (Seat *seat = engine->seats; seat < engine->seats + engine->seat_count; seat++) {
        if (seat->job)
            continue;
        Match match = match_seat(seat, tokens, count);
        double merit = loses_conversation(&match) ? -seat->used : (double)match.common;
        if (!best || merit > best_merit) {
            best = seat;
            best_merit = merit;
        }
    }
    return best;
}

static const Match *checkpoint_within(const Search *search, size_t length) {
    const Match *best = NULL;
    for (const Match *match = search->checkpoints; match < search->checkpoints + search->checkpoint_count;
         match++)
        if (match->common == match->count && match->count <= length && (!best || match->count > best->count))
            best = match;
    return best;
}

/* How many tokens a session that matches so can keep. `session` is NULL if it is only in the store. */
static size_t reusable(Search *search, const Match *match, const offload_session *session) {
    if (match->common > search->nearest.common || search->nearest.count == 0)
        search->nearest = *match;
    size_t kept = session ? offload_session_can_keep(session, match->common)
                  : !search->engine->info.forgets || match->common == match->count ? match->common
                                                                                   : 0;
    const Match *checkpoint = checkpoint_within(search, match->common);
    return checkpoint && checkpoint->count > kept ? checkpoint->count : kept;
}

/* Returns how much can be reused at best, and sets *best if that takes a stored state. */
static size_t search_store(Search *search, size_t at_hand, Match *best) {
    Match saved[STORE_MAX_STATES];
    size_t count = store_match(search->engine->store, STORED_STATE, search->tokens, search->count - 1, saved);
    size_t most = at_hand;
    for (const Match *match = saved; match < saved + count; match++) {
        size_t kept = reusable(search, match, NULL);
        bool better = kept > most ||
                      (kept == most && !match->doubtful && (best->doubtful || match->count < best->count));
        if (better && match->count <= search->engine->info.context &&
            worth_moving(kept - at_hand, match->count)) {
            most = kept;
            *best = *match;
        }
    }
    return most;
}

/* Another seat's prefix travels through the store too. */
static Match find_state(Search *search, const Seat *seat, size_t at_hand) {
    Engine *engine = search->engine;
    Match best = {0};
    size_t most = search_store(search, at_hand, &best);
    for (Seat *other = engine->seats; other < engine->seats + engine->seat_count; other++) {
        Match match = match_seat(other, search->tokens, search->count);
        size_t kept = other == seat ? 0 : reusable(search, &match, NULL);
        if (kept > most && worth_moving(kept - most, 2 * match.count)) {
            saving_save_now(other);
            best = (Match){0};
            most = search_store(search, at_hand, &best);
        }
    }
    return best;
}

static size_t held_by_all(const Engine *engine) {
    size_t held = 0;
    for (size_t i = 0; i < engine->seat_count; i++)
        held += offload_session_length(engine->seats[i].session);
    return held;
}

bool prefix_must_wait(Engine *engine, const int32_t *tokens, size_t count, size_t room) {
    Seat *chosen = prefix_choose_seat(engine, tokens, count);
    Match own = match_seat(chosen, tokens, count);
    bool crowded = held_by_all(engine) - own.count + room > engine->info.context;
    bool waits = loses_conversation(&own) && saving_ask_for(chosen);
    for (Seat *other = engine->seats; other < engine->seats + engine->seat_count; other++) {
        if (other == chosen || other->job)
            continue;
        Match match = match_seat(other, tokens, count);
        bool lends_prefix =
            match.common > own.common && worth_moving(match.common - own.common, 2 * match.count);
        if (crowded || lends_prefix)
            waits |= saving_ask_for(other);
    }
    return waits;
}

static bool restore(Seat *seat, const Match *state, FILE *file, const int32_t *tokens) {
    Engine *engine = seat->engine;
    empty_seat(seat);
    while (held_by_all(engine) + state->count > engine->info.context && prefix_evict_idle(engine))
        continue;
    if (!store_load(engine->store, state->id, file, seat->session) ||
        offload_session_length(seat->session) != state->count ||
        (state->doubtful && !state_is_this_models(seat, tokens, state->common))) {
        empty_seat(seat);
        return false;
    }
    engine->totals.states_restored++;
    return true;
}

static void rewind_to(const Search *search, Seat *seat, size_t common) {
    Store *store = search->engine->store;
    const Match *checkpoint = checkpoint_within(search, common);
    if (checkpoint && checkpoint->count > offload_session_can_keep(seat->session, common))
        store_load(store, checkpoint->id, store_read(store, checkpoint->id), seat->session);
    size_t length = offload_session_length(seat->session);
    length = offload_session_can_keep(seat->session, common < length ? common : length);
    if (length == 0 || offload_session_truncate(seat->session, length) != OFFLOAD_OK)
        empty_seat(seat);
}

static void add_excerpt(Blob *line, const offload_vocab *vocab, const int32_t *tokens, size_t count) {
    Blob text = {0};
    for (size_t i = 0; i < count; i++) {
        size_t length;
        const char *bytes = offload_token_bytes(vocab, tokens[i], &length);
        blob_add(&text, bytes, length);
    }
    blob_add_json(line, lossy_string(text.data, text.length));
    blob_free(&text);
}

static void log_reuse(const Search *search, const Seat *seat, bool restored) {
    const Match *nearest = &search->nearest;
    Blob line = {0};
    if (nearest->common < nearest->count && nearest->common + 1 < search->count) {
        blob_printf(&line, "; diverged at token %zu, from ", nearest->common);
        add_excerpt(&line, search->engine->vocab, nearest->after,
                    excerpt_length(nearest->common, nearest->count));
        blob_add_text(&line, " to ");
        add_excerpt(&line, search->engine->vocab, search->tokens + nearest->common,
                    excerpt_length(nearest->common, search->count));
    }
    console_say("request %lu: reusing %zu of %zu prompt tokens%s%s", seat->job->number,
                offload_session_length(seat->session), search->count, restored ? " from a saved state" : "",
                line.data ? line.data : "");
    blob_free(&line);
}

void prefix_attach(Seat *seat, const int32_t *tokens, size_t count) {
    Engine *engine = seat->engine;
    Search search = {engine, tokens, .count = count};
    if (engine->info.forgets)
        search.checkpoint_count =
            store_match(engine->store, STORED_CHECKPOINT, tokens, count - 1, search.checkpoints);
    Match own = match_seat(seat, tokens, count);
    Match state = find_state(&search, seat, reusable(&search, &own, seat->session));
    /* Opened first, because saving may remove it to make room. */
    FILE *file = state.count > 0 ? store_read(engine->store, state.id) : NULL;
    if (loses_conversation(&own))
        saving_save_now(seat);
    saving_stop(seat);
    bool restored = file && restore(seat, &state, file, tokens);
    rewind_to(&search, seat, restored ? state.common : own.common);
    if (restored)
        offload_session_set_tokens(seat->session, tokens, offload_session_length(seat->session));
    log_reuse(&search, seat, restored);

    memmove(seat->tokens, tokens, count * sizeof *tokens);
    seat->count = count;
    seat->checkpointed = offload_session_length(seat->session);
    /* What two prompts share, a third is likely to: typically the system prompt. */
    seat->fork = search.nearest.common >= seat->checkpointed + LEAST_FORK_GAIN ? search.nearest.common : 0;
}

static bool is_checkpoint_place(const Seat *seat, size_t length) {
    return length == seat->fork || length == seat->lasting;
}

size_t prefix_next_stop(const Seat *seat) {
    const Engine *engine = seat->engine;
    size_t length = offload_session_length(seat->session), stop = length + 1;
    bool checkpoints = engine->info.forgets && engine->store;
    while (stop < seat->count && stop - length < engine->info.chunk &&
           !(checkpoints && is_checkpoint_place(seat, stop)))
        stop++;
    return stop;
}

void prefix_passed(Seat *seat) {
    size_t length = offload_session_length(seat->session);
    bool due = is_checkpoint_place(seat, length) || length >= seat->checkpointed + CHECKPOINT_SPACING;
    if (!seat->engine->info.forgets || !due || length < LEAST_GAIN || length == seat->count)
        return;
    Record record = {STORED_CHECKPOINT, prefix_key(seat, length), seat->tokens, .count = length};
    store_write(seat->engine->store, &record, seat->session);
    seat->checkpointed = length;
}
