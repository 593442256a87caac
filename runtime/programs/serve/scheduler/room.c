#include "runtime/programs/serve/scheduler/room.h"

#include "io/base/basics.h"
#include "runtime/programs/common/console.h"
#include "runtime/programs/serve/scheduler/saving.h"

/* A job starts beside others only if the context leaves its reply this many tokens. More would make jobs wait
 * sooner, and fewer would park them more often. */
enum { REPLY_ROOM = 256 };

/* Saving starts this far ahead of a full context: one token of each reply for every 128 of the context, since
 * larger states take longer to write. That ratio is an estimate. The limit keeps a job that has just started
 * from being parked at once. */
enum { CONTEXT_PER_TOKEN_AHEAD = 128, MOST_TOKENS_AHEAD = REPLY_ROOM / 2 };

/* Returns the tokens that a job has, plus up to `ahead` of those that its reply may yet add. */
static size_t tokens_wanted(size_t tokens, const Job *job, size_t ahead) {
    return tokens + min_u64(job->request->max_tokens - job->outcome.generated_tokens, ahead);
}

static size_t wanted_by_running(Engine *engine, size_t ahead) {
    size_t wanted = 0;
    FOR_EACH_CONVERSATION(conversation, engine) {
        if (is_running(conversation))
            wanted += tokens_wanted(conversation->count, conversation->job, ahead);
    }
    return wanted;
}

/* Returns how much of the context the running jobs and one more would need together. */
static size_t wanted_with_job(Engine *engine, size_t tokens, const Job *job) {
    return wanted_by_running(engine, REPLY_ROOM) + tokens_wanted(tokens, job, REPLY_ROOM);
}

bool room_admits(Engine *engine, size_t tokens, const Job *job) {
    return wanted_with_job(engine, tokens, job) <= engine->info.context;
}

static bool can_be_evicted(const Conversation *conversation, const Conversation *spared) {
    return conversation != spared && !is_running(conversation) &&
           offload_session_length(conversation->session) > 0;
}

/* Returns the tokens of a conversation and of all that would be evicted after it. */
static size_t held_from(const Conversation *first, const Conversation *spared) {
    size_t held = 0;
    FOR_EACH_CONVERSATION(conversation, first->engine) {
        if (can_be_evicted(conversation, spared) && conversation->used >= first->used)
            held += offload_session_length(conversation->session);
    }
    return held;
}

/* Schedules saves of the conversations that must be evicted before `needed` tokens fit. Returns whether any
 * is still pending. */
static bool save_those_in_the_way(Engine *engine, size_t needed, const Conversation *spared) {
    bool saving = false;
    FOR_EACH_CONVERSATION(conversation, engine) {
        bool in_the_way = can_be_evicted(conversation, spared) &&
                          needed + held_from(conversation, spared) > engine->info.context;
        if (in_the_way && saving_schedule_whole(conversation))
            saving = true;
    }
    return saving;
}

bool room_must_wait(const Conversation *target, size_t tokens, const Job *job) {
    return save_those_in_the_way(target->engine, wanted_with_job(target->engine, tokens, job), target);
}

/* A parked job waits until another has finished. Returns false if fewer than two are running. */
static bool park_youngest(Engine *engine) {
    Conversation *youngest = NULL;
    size_t running = 0;
    FOR_EACH_CONVERSATION(conversation, engine) {
        if (!is_running(conversation))
            continue;
        running++;
        if (!youngest || conversation->job->number > youngest->job->number)
            youngest = conversation;
    }
    if (!youngest || running < 2)
        return false;
    console_say("request %lu: waiting, because the others fill the context; a larger -c avoids this",
                youngest->job->number);
    youngest->parked = true;
    youngest->parked_at = engine->totals.finished;
    youngest->used = clock_seconds();
    youngest->unsaved = true;
    return true;
}

void room_look_ahead(Engine *engine) {
    size_t ahead = min_u64(engine->info.context / CONTEXT_PER_TOKEN_AHEAD, MOST_TOKENS_AHEAD);
    if (wanted_by_running(engine, ahead) > engine->info.context)
        park_youngest(engine);
    save_those_in_the_way(engine, wanted_by_running(engine, ahead), NULL);
}

/* If the conversation's saving is not done yet, the replies do have to wait for the rest. */
static bool evict_oldest(Engine *engine) {
    Conversation *oldest = NULL;
    FOR_EACH_CONVERSATION(conversation, engine) {
        if (can_be_evicted(conversation, NULL) && (!oldest || conversation->used < oldest->used))
            oldest = conversation;
    }
    if (!oldest)
        return false;
    saving_save_now(oldest);
    offload_session_truncate(oldest->session, 0);
    return true;
}

static size_t held_by_all(Engine *engine) {
    size_t held = 0;
    FOR_EACH_CONVERSATION(conversation, engine) {
        held += offload_session_length(conversation->session);
    }
    return held;
}

void room_make(Engine *engine, size_t tokens) {
    while (held_by_all(engine) + tokens > engine->info.context && evict_oldest(engine))
        continue;
}

bool room_free_some(Engine *engine) {
    return evict_oldest(engine) || park_youngest(engine);
}
