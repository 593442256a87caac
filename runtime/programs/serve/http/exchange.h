/* One request from its body to the end of its reply, with no knowledge of sockets. */
#ifndef RUNTIME_PROGRAMS_SERVE_HTTP_EXCHANGE_H
#define RUNTIME_PROGRAMS_SERVE_HTTP_EXCHANGE_H

#include "runtime/programs/serve/api/prompt_list.h"
#include "runtime/programs/serve/api/tokenizing.h"
#include "runtime/programs/serve/prefix_cache/store.h"
#include "runtime/programs/serve/scheduler/queue.h"
#include "runtime/programs/serve/scheduler/status.h"

/* What all exchanges share. */
typedef struct {
    RequestRules rules;
    const offload_vocab *vocab;
    const char *chat_template; /* NULL for the model's own */
    const char *model;         /* its name for clients */
    Store *store;
    MetricsSnapshot *metrics;
    Queue queue;
    pthread_mutex_t preparing; /* one request at a time, since the budget has room for one's trees */
} Service;

/* Starts zeroed but for `service` and `api`. */
typedef struct {
    Service *service;
    const Api *api;
    Blob body;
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

/* Reads the body and makes the prompt. */
bool exchange_prepare(Exchange *exchange);
/* Answers a request that needs only the vocabulary, in reply.out, or sets the problem. */
void exchange_answer_tokenizing(Exchange *exchange, TokenizingRoute *route);
/* Queues the job, and writes a stream's opening to reply.out. False if the problem is to be the response. */
bool exchange_start(Exchange *exchange);
/* Waits a while for more of reply.out, and sets `over` at its end. Only a stream words its own problem. */
void exchange_advance(Exchange *exchange, double seconds);
/* Cancels whatever is left. */
void exchange_release(Exchange *exchange);

#endif
