#include "runtime/programs/serve/scheduler/prefix.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "runtime/programs/common/console.h"
#include "runtime/programs/serve/api/request_sampling.h"
#include "runtime/programs/serve/scheduler/room.h"
#include "runtime/programs/serve/scheduler/saving.h"
#include "runtime/programs/serve/scheduler/state_check.h"

/* Moving a token's state to or from the disk is some hundred times cheaper than computing it. */
enum { TOKENS_MOVED_PER_GAIN = 64 };
/* A checkpoint in the middle of a chunk costs a second pass over the experts, so a fork gets one only if it
 * saves this many tokens. Closer spacing would recompute less after an edit, and write more. */
enum { LEAST_FORK_GAIN = 128, CHECKPOINT_SPACING = 2048 };

typedef struct {
    Engine *engine;
    const int32_t *tokens;
    size_t count;
    PrefixMatch checkpoints[STORE_MAX_STATES];
    size_t checkpoint_count;
    PrefixMatch nearest; /* the longest match of all that were looked at */
} PrefixSearch;

static bool worth_moving(size_t gain, size_t moved) {
    return gain >= LEAST_GAIN && gain >= moved / TOKENS_MOVED_PER_GAIN;
}

static size_t excerpt_length(size_t from, size_t count) {
    return count - from < EXCERPT_TOKENS ? count - from : EXCERPT_TOKENS;
}

/* Compares a conversation with a prompt. The last token is left out, since it must be computed for its
 * logits. */
static PrefixMatch match_conversation(const Conversation *conversation, const int32_t *tokens, size_t count) {
    PrefixMatch match = {.detail = conversation->lasting + 1,
                         .count = offload_session_length(conversation->session)};
    while (match.common < match.count && match.common + 1 < count &&
           conversation->tokens[match.common] == tokens[match.common])
        match.common++;
    memcpy(match.after, conversation->tokens + match.common,
           excerpt_length(match.common, match.count) * sizeof *tokens);
    return match;
}

/* Tokens that differ only in the reply, or in the prompt's very end, are the same conversation. */
bool prefix_continues(const PrefixMatch *match) {
    return match->common + 1 >= match->detail || match->common == match->count;
}

/* Returns whether taking the prompt would overwrite a different conversation that is worth saving. */
static bool loses_conversation(const PrefixMatch *match) {
    return !prefix_continues(match) && worth_moving(match->count - match->common, match->count);
}

uint64_t prefix_key(const Conversation *conversation, size_t length) {
    return XXH3_64bits(conversation->tokens, length * sizeof *conversation->tokens);
}

static void empty_conversation(Conversation *conversation) {
    offload_session_truncate(conversation->session, 0);
}

Conversation *prefix_choose_conversation(Engine *engine, const int32_t *tokens, size_t count) {
    Conversation *best = NULL;
    double best_merit = 0;
    FOR_EACH_CONVERSATION(conversation, engine) {
        if (conversation->job)
            continue;
        PrefixMatch match = match_conversation(conversation, tokens, count);
        double merit = loses_conversation(&match) ? -conversation->used : (double)match.common;
        if (!best || merit > best_merit) {
            best = conversation;
            best_merit = merit;
        }
    }
    return best;
}

static void start_search(PrefixSearch *search, Engine *engine, const int32_t *tokens, size_t count) {
    *search = (PrefixSearch){.engine = engine, .tokens = tokens, .count = count};
    if (engine->info.forgets)
        search->checkpoint_count =
            store_match(engine->store, STORED_CHECKPOINT, tokens, count - 1, search->checkpoints);
}

/* Returns the longest checkpoint that is a prefix of the prompt and has at most `length` tokens, or NULL. */
static const PrefixMatch *checkpoint_within(const PrefixSearch *search, size_t length) {
    const PrefixMatch *best = NULL;
    for (const PrefixMatch *match = search->checkpoints;
         match < search->checkpoints + search->checkpoint_count; match++)
        if (match->common == match->count && match->count <= length && (!best || match->count > best->count))
            best = match;
    return best;
}

/* Returns how many tokens can be reused from a matching state, by truncating it or by a checkpoint. `session`
 * is NULL if the state is only in the store. */
static size_t reusable(PrefixSearch *search, const PrefixMatch *match, const offload_session *session) {
    if (match->common > search->nearest.common || search->nearest.count == 0)
        search->nearest = *match;
    size_t kept = 0;
    if (session)
        kept = offload_session_can_keep(session, match->common);
    else if (!search->engine->info.forgets || match->common == match->count)
        kept = match->common;
    const PrefixMatch *checkpoint = checkpoint_within(search, match->common);
    return checkpoint && checkpoint->count > kept ? checkpoint->count : kept;
}

/* Returns how much can be reused at best, and sets *best if that takes a stored state. */
static size_t search_store(PrefixSearch *search, size_t at_hand, PrefixMatch *best) {
    PrefixMatch saved[STORE_MAX_STATES];
    size_t count = store_match(search->engine->store, STORED_STATE, search->tokens, search->count - 1, saved);
    size_t most = at_hand;
    for (const PrefixMatch *match = saved; match < saved + count; match++) {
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

/* Another conversation that shares a prefix with the prompt. It must be saved first, since a state moves
 * between sessions only through the store. */
typedef struct {
    Conversation *conversation; /* NULL if there is none */
    size_t length;              /* how many of its tokens must be saved */
} PrefixSource;

/* Returns the conversation with the longest reusable prefix, if its gain over the `most` tokens that are
 * already reusable is worth a save and a restore. */
static PrefixSource find_source(PrefixSearch *search, const Conversation *target, size_t most) {
    PrefixSource best = {0};
    size_t best_kept = most;
    FOR_EACH_CONVERSATION(other, search->engine) {
        if (other == target)
            continue;
        PrefixMatch match = match_conversation(other, search->tokens, search->count);
        size_t kept = reusable(search, &match, NULL);
        /* Saving only the shared part lets a running conversation go on meanwhile. */
        size_t length = is_running(other) && !search->engine->info.forgets ? kept : match.count;
        if (kept > best_kept && worth_moving(kept - most, 2 * length)) {
            best = (PrefixSource){.conversation = other, .length = length};
            best_kept = kept;
        }
    }
    return best;
}

/* Returns the stored state to start from, or a match with no tokens. prefix_must_wait has already saved a
 * running conversation's prefix, and what it has computed since is not worth a stall. */
static PrefixMatch find_state(PrefixSearch *search, const Conversation *conversation, size_t at_hand) {
    PrefixMatch best = {0};
    PrefixSource source = find_source(search, conversation, search_store(search, at_hand, &best));
    if (source.conversation && !is_running(source.conversation)) {
        saving_save_now(source.conversation);
        best = (PrefixMatch){0};
        search_store(search, at_hand, &best);
    }
    return best;
}

/* Returns whether the save is still pending. It is tried only once for a job, so a full disk blocks nobody.
 */
static bool schedule_source_save(PrefixSource source, const Job *job) {
    Conversation *conversation = source.conversation;
    if (!is_running(conversation))
        return saving_schedule_whole(conversation);
    if (!saving_is_pending(conversation) && conversation->shared_with < job->number) {
        saving_schedule(conversation, (SaveTask){.kind = STORED_STATE, .length = source.length});
        conversation->shared_with = job->number;
    }
    return saving_is_pending(conversation);
}

bool prefix_must_wait(Conversation *target, const Job *job) {
    /* A prompt that is to be scored reuses nothing. */
    size_t searched = request_scores_prompt(job->request) ? 1 : job->prompt_count;
    PrefixMatch own = match_conversation(target, job->prompt, searched);
    if (loses_conversation(&own) && saving_schedule_whole(target))
        return true;
    PrefixSearch search;
    start_search(&search, target->engine, job->prompt, searched);
    size_t most = search_store(&search, reusable(&search, &own, target->session), &(PrefixMatch){0});
    PrefixSource source = find_source(&search, target, most);
    return source.conversation && schedule_source_save(source, job);
}

static bool restore(Conversation *conversation, const PrefixMatch *state, FILE *file, const int32_t *tokens) {
    Engine *engine = conversation->engine;
    empty_conversation(conversation);
    room_make(engine, state->count);
    if (!store_load(engine->store, state->id, file, conversation->session) ||
        offload_session_length(conversation->session) != state->count ||
        (state->doubtful && !state_is_this_models(conversation, tokens, state->common))) {
        empty_conversation(conversation);
        return false;
    }
    engine->totals.states_restored++;
    return true;
}

/* Takes the session back to its first `common` tokens, or as near to that as the model and its checkpoints
 * allow. */
static void rewind_to(const PrefixSearch *search, Conversation *conversation, size_t common) {
    Store *store = search->engine->store;
    const PrefixMatch *checkpoint = checkpoint_within(search, common);
    if (checkpoint && checkpoint->count > offload_session_can_keep(conversation->session, common))
        store_load(store, checkpoint->id, store_read(store, checkpoint->id), conversation->session);
    size_t length = offload_session_length(conversation->session);
    length = offload_session_can_keep(conversation->session, common < length ? common : length);
    if (length == 0 || offload_session_truncate(conversation->session, length) != OFFLOAD_OK)
        empty_conversation(conversation);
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

static void log_reuse(const PrefixSearch *search, const Conversation *conversation, bool restored) {
    const PrefixMatch *nearest = &search->nearest;
    Blob line = {0};
    if (nearest->common < nearest->count && nearest->common + 1 < search->count) {
        blob_printf(&line, "; diverged at token %zu, from ", nearest->common);
        add_excerpt(&line, search->engine->vocab, nearest->after,
                    excerpt_length(nearest->common, nearest->count));
        blob_add_text(&line, " to ");
        add_excerpt(&line, search->engine->vocab, search->tokens + nearest->common,
                    excerpt_length(nearest->common, search->count));
    }
    console_say("request %lu: reusing %zu of %zu prompt tokens%s%s", conversation->job->number,
                offload_session_length(conversation->session), conversation->count,
                restored ? " from a saved state" : "", line.data ? line.data : "");
    blob_free(&line);
}

void prefix_attach(Conversation *conversation, const int32_t *tokens, size_t count) {
    Engine *engine = conversation->engine;
    /* No logits are stored, so a token that must yet be scored needs the one before it to be computed. */
    size_t searched = conversation->scored < conversation->job->prompt_count ? conversation->scored : count;
    PrefixSearch search;
    start_search(&search, engine, tokens, searched);
    PrefixMatch own = match_conversation(conversation, tokens, searched);
    PrefixMatch state = find_state(&search, conversation, reusable(&search, &own, conversation->session));
    /* Opened first, because saving may remove it to make room. */
    FILE *file = state.count > 0 ? store_read(engine->store, state.id) : NULL;
    if (loses_conversation(&own))
        saving_save_now(conversation);
    saving_stop(conversation);
    bool restored = file && restore(conversation, &state, file, tokens);
    rewind_to(&search, conversation, restored ? state.common : own.common);
    if (restored)
        offload_session_set_tokens(conversation->session, tokens,
                                   offload_session_length(conversation->session));

    memmove(conversation->tokens, tokens, count * sizeof *tokens);
    conversation->count = count;
    log_reuse(&search, conversation, restored);
    conversation->checkpointed = offload_session_length(conversation->session);
    /* What two prompts share, a third is likely to: typically the system prompt. */
    conversation->fork =
        search.nearest.common >= conversation->checkpointed + LEAST_FORK_GAIN ? search.nearest.common : 0;
}

static bool is_checkpoint_place(const Conversation *conversation, size_t length) {
    return length == conversation->fork || length == conversation->lasting;
}

size_t prefix_next_stop(const Conversation *conversation, bool alone) {
    const Engine *engine = conversation->engine;
    size_t length = offload_session_length(conversation->session);
    size_t stop = length + 1;
    bool checkpoints = engine->info.forgets && engine->store;
    while (stop < conversation->count && !(checkpoints && is_checkpoint_place(conversation, stop)))
        stop++;
    /* A pass of several chunks would keep other requests waiting. */
    if (!alone && stop > length + engine->info.chunk)
        stop = length + engine->info.chunk;
    return length + offload_session_next_pass(conversation->session, stop - length);
}

void prefix_passed(Conversation *conversation) {
    size_t length = offload_session_length(conversation->session);
    bool due = is_checkpoint_place(conversation, length) ||
               length >= conversation->checkpointed + CHECKPOINT_SPACING;
    if (!conversation->engine->info.forgets || !due || conversation->scoring || length < LEAST_GAIN ||
        length == conversation->count)
        return;
    saving_schedule(conversation, (SaveTask){.kind = STORED_CHECKPOINT, .length = length});
    conversation->checkpointed = length;
}
