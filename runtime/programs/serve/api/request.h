/* What a client asks for, in one form for every API, and the helpers with which an API's reader fills it in.
 * Nothing here needs a socket or a model. */
#ifndef RUNTIME_PROGRAMS_SERVE_API_REQUEST_H
#define RUNTIME_PROGRAMS_SERVE_API_REQUEST_H

#include "io/base/message_content.h"
#include "runtime/offload.h"
#include "runtime/programs/serve/api/blob.h"
#include "runtime/programs/serve/api/problem.h"

/* MAX_TOP_LOGPROBS and MAX_CHOICES are OpenAI's limits. MAX_PROMPTS bounds how long one request can run. */
enum { MAX_TOP_LOGPROBS = 20, MAX_CHOICES = 128, MAX_PROMPTS = 2048, MAX_LOGIT_BIASES = 1024 };

/* A token with its bias or its log probability. */
typedef offload_logit_bias TokenValue;

/* The limits and defaults that are the same for every request to a model. */
typedef struct {
    size_t tree_bytes; /* see body_parse */
    size_t text_bytes; /* of messages and tools; more counts as too long for the context */
    uint32_t context, vocab_size;
    const offload_vocab *vocab;
    offload_sampling sampling;
    bool fixed_seed;     /* otherwise a request that gives none gets a random one */
    const json_t *turn;  /* defaults for the members of Request.turn */
    uint32_t max_tokens; /* 0: no limit */
} RequestRules;

typedef struct {
    const RequestRules *rules;
    Problem problem;
    json_t *turn;    /* as offload_turn_create takes it; every message's content is a string */
    json_t *prompts; /* in place of messages: a list of prompts, each a string or a list of ids and strings */
    json_t *tool_origins; /* by the name that the model sees, of the tools that the API knows otherwise */
    offload_sampling sampling;
    Blob biases;         /* of TokenValue */
    uint32_t max_tokens; /* with 0, the prompt is computed and nothing is generated */
    uint32_t top_logprobs;
    uint32_t prompt_count, choices_per_prompt;
    bool stream, stream_usage, logprobs;
    bool echo;                               /* a choice begins with its prompt */
    bool return_tokens;                      /* the client wants the ids of the generated tokens */
    bool return_progress, timings_per_token; /* llama.cpp's additions to a stream */
    bool reasoning_as_summary;
    bool legacy_functions; /* the client offered "functions", and expects a "function_call" */

    /* These are used only while the request is being read. */
    json_t *body, *unread;
    json_t *message;  /* the one being added to */
    MessageRole role; /* of that message */
    Blob content, reasoning;
    size_t text_bytes;
} Request;

typedef void RequestReader(Request *request);

/* Frees `text` as soon as it can. On failure, see request->problem. Clear the request either way. */
bool request_read(Request *request, RequestReader *read, const RequestRules *rules, Blob *text);
void request_clear(Request *request);

/* Returns whether the client wants the log probability of each token of the prompt. */
static inline bool request_scores_prompt(const Request *request) {
    return request->echo && request->logprobs;
}

/* ---- For readers. After a problem these do nothing harmful, so a reader need not check each. ---- */

#define REQUEST_REFUSE(request, ...) problem_set(&(request)->problem, PROBLEM_INVALID, __VA_ARGS__)

/* Returns a member, or NULL if it is absent or null. The body's members that no reader asks for are logged.
 */
json_t *field(Request *request, const json_t *object, const char *name);
/* Does the same, and refuses a value of another type. JSON_TRUE stands for booleans and JSON_REAL for
 * numbers. */
json_t *typed_field(Request *request, const json_t *object, const char *name, json_type type);
json_t *required_field(Request *request, const json_t *object, const char *name, json_type type);
/* Returns "" if the member is absent. */
const char *text_field(Request *request, const json_t *object, const char *name);
bool flag_field(Request *request, const json_t *object, const char *name);
double number_field(Request *request, const json_t *object, const char *name, double least, double most,
                    double fallback);
/* Returns whether the value is an id in the model's vocabulary. */
bool request_is_token(const Request *request, const json_t *value);
/* Converts a count that is not negative, limiting it to INT32_MAX. */
static inline uint32_t saturate(double count) {
    return count < INT32_MAX ? (uint32_t)count : INT32_MAX;
}

/* Logs that something is ignored, once in the server's life. */
void request_note_ignored(const char *what, const char *name);

/* Returns a random number for a seed or an id. It comes from the clock if the system has none to give. */
uint64_t request_random_number(void);

/* Sets a member of the turn and takes over the reference. NULL is skipped. */
void request_set(Request *request, const char *name, json_t *value);
void request_read_max_tokens(Request *request, const char *name);
void request_read_stop(Request *request, const char *name);
/* Reads "prompt", which holds one prompt or a list of them. */
void request_read_prompts(Request *request);
/* Reads how many choices each prompt gets, from "n" or llama.cpp's "n_cmpl". */
void request_read_choices(Request *request);
/* Reads "return_progress" and "timings_per_token", which count only in a stream. */
void request_read_progress(Request *request);

#endif
