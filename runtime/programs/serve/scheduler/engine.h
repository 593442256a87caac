/* The engine is the one thread that uses the model. It has a Conversation for each of --parallel: a session
 * and its tokens, which stay after a job has ended so that the next job can reuse them. */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_ENGINE_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_ENGINE_H

#include "runtime/programs/common/output_file.h"
#include "runtime/programs/serve/prefix_cache/store.h"
#include "runtime/programs/serve/scheduler/model_switch.h"
#include "runtime/programs/serve/scheduler/status.h"

typedef struct Engine Engine;

/* Says which file to write for a conversation. */
typedef struct {
    StoredKind kind; /* a state or a checkpoint */
    size_t length;   /* how many of the first tokens it covers; 0 means no task */
} SaveTask;

typedef struct {
    Engine *engine;
    offload_session *session;
    int32_t *tokens; /* has room for the context; the session holds the first ones, and the rest are its next
                        work */
    size_t count, prompt_count;
    size_t lasting;        /* the prompt's tokens that a later turn, or the same request, can start from */
    double used;           /* when its last job ended or was parked */
    bool unsaved;          /* a job has changed it since it last went to the store */
    SaveTask pending_save; /* a job is waiting for this save, or soon will be */
    unsigned long shared_with; /* the number of the latest job that its prefix was saved for */

    Job *job; /* NULL while it is idle */
    offload_sampler *sampler;
    offload_reply *reply;
    size_t limit;            /* the most tokens of the job's reply */
    size_t fork;             /* where the prompt left another, if that deserves a checkpoint; or 0 */
    size_t checkpointed;     /* the session's length at the last checkpoint */
    bool parked;             /* it waits, and its state may be evicted, because the context ran out */
    unsigned long parked_at; /* the engine's count of finished jobs when it was parked */
    bool scoring;            /* the session computes logits after every token, for the job's `echo` */
    size_t scored;           /* the prompt's first tokens that need no log probability, or have got theirs */
    size_t logits_length;    /* in a prefill that scores: how many tokens the latest logits follow */
    bool in_prefill;         /* the session's callbacks are about the job's prompt */
    double started;          /* when the job left the queue */
    double progress_sent;    /* when its client was last told how far the prompt is */
} Conversation;

/* A save that is under way. */
typedef struct {
    Conversation *conversation; /* NULL if there is none */
    SaveTask task;
    StateWriting writing;
} Saving;

struct Engine {
    const char *model_path;
    offload_model_options options;
    double sleep_seconds; /* 0: never */
    Queue *queue;
    ModelSwitch *model_switch;
    Store *store;
    MetricsSnapshot *metrics;
    const offload_vocab *vocab;
    Output *trace;   /* of --trace-out, or NULL */
    bool saves_idle; /* idle conversations are saved, because the store outlives the process */

    offload_model *model; /* NULL while the server sleeps, and while no model is loaded */
    offload_model_info info;
    Conversation conversations[OFFLOAD_MAX_BATCH];
    size_t conversation_count;
    Totals totals;
    double decode_credit; /* seconds that decoding may take before the next chunk of a prompt */
    double idle_since;
    Saving saving;
};

#define FOR_EACH_CONVERSATION(conversation, engine)                                                          \
    for (Conversation * (conversation) = (engine)->conversations;                                            \
         (conversation) < (engine)->conversations + (engine)->conversation_count; (conversation)++)

/* A conversation that is not running is idle or parked. */
static inline bool is_running(const Conversation *conversation) {
    return conversation->job && !conversation->parked;
}

/* Loads the model and returns an exit status. Fill in the members before `model` first; `vocab` may follow.
 */
int engine_open(Engine *engine);
/* Replaces a conversation's session by an empty one, which with `scoring` computes the logits after every
 * token. That would slow other prompts down, and is fixed when a session is created. */
offload_status engine_renew_session(Conversation *conversation, bool scoring);
/* Answers requests until another model is wanted, and returns that one. The caller loads it and calls
 * model_switch_end. After a signal, it fails all requests and returns NULL. */
ServedModel *engine_run(Engine *engine);
/* Saves the conversations, and gives the model's memory back to the system. */
void engine_unload(Engine *engine);
/* Closes the model. With `save`, the conversations go to the store first. */
void engine_close(Engine *engine, bool save);

#endif
