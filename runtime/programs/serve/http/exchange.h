/* An exchange takes one request from its body to the end of its reply. It knows nothing of sockets. */
#ifndef RUNTIME_PROGRAMS_SERVE_HTTP_EXCHANGE_H
#define RUNTIME_PROGRAMS_SERVE_HTTP_EXCHANGE_H

#include "runtime/programs/serve/api/prompt_list.h"
#include "runtime/programs/serve/api/tokenizing.h"
#include "runtime/programs/serve/prefix_cache/store.h"
#include "runtime/programs/serve/scheduler/model_switch.h"
#include "runtime/programs/serve/scheduler/status.h"

/* What all exchanges share. */
typedef struct {
    /* These describe the current model, so only an exchange whose claim is granted may read them. */
    RequestRules rules;
    const offload_vocab *vocab;
    const char *model; /* its name for clients */

    const char *chat_template; /* NULL for the model's own */
    uint32_t parallel;         /* requests that are answered at once */
    size_t max_body;
    Catalog catalog;
    ModelSwitch model_switch;
    Store *store;
    MetricsSnapshot *metrics;
    Queue queue;
    pthread_mutex_t preparing; /* one request at a time, since the budget has room for one's JSON trees */
} Service;

/* Starts zeroed but for `service` and `api`. */
typedef struct {
    Service *service;
    const Api *api;
    const char *named_in_url; /* a model's name, or NULL */
    Blob body;
    ModelClaim claim;
    Problem problem;
    Request request;
    Job job;
    Reply reply;

    PromptList prompts; /* empty for a chat, whose turn holds the prompt */
    Blob turn_text;     /* the turn's request, kept while further choices need turns of their own */
    int64_t time;       /* for the template, so that every choice has the same prompt */
    size_t charged;     /* to the allowance, for the turn */
    uint64_t conversation;
    bool as_sent; /* set it before exchange_prepare to keep remembered replies out of the prompt */
    bool remember, submitted, over;
} Exchange;

/* Returns the model with this name, or NULL with a problem. If there is only one, every name means that. */
ServedModel *exchange_find_model(Exchange *exchange, const char *name, size_t length);
/* Claims the model that the body names, or for a request without a body the one in the URL. Returns false
 * with a problem. */
bool exchange_claim_model(Exchange *exchange, bool has_body);
/* Waits a while, and returns whether the wait is over. The problem is set if the model cannot be had. The
 * calls below, but for the last two, need the model. */
bool exchange_await_model(Exchange *exchange, double seconds);
/* Reads the body and makes the prompt. */
bool exchange_prepare(Exchange *exchange);
/* Answers a request that needs only the vocabulary, in reply.out, or sets the problem. */
void exchange_answer_tokenizing(Exchange *exchange, TokenizingRoute *route);
/* Queues the job, and writes a stream's opening to reply.out. False if the problem is to be the response. */
bool exchange_start(Exchange *exchange);
/* Waits a while for more of reply.out, and sets `over` at its end. Only a stream words its own problem. */
void exchange_advance(Exchange *exchange, double seconds);
/* Cancels the job if it still runs, and lets other models have their turn. reply.out stays. */
void exchange_leave_model(Exchange *exchange);
/* Does the same, and frees everything. */
void exchange_release(Exchange *exchange);

#endif
