/* A reply as it grows, and the interface through which each API words it. */
#ifndef RUNTIME_PROGRAMS_SERVE_API_REPLY_H
#define RUNTIME_PROGRAMS_SERVE_API_REPLY_H

#include "runtime/programs/serve/api/request.h"
#include "runtime/programs/serve/api/spill.h"

enum { ID_BYTES = 32, LOGPROB_COLUMNS = 4 };

/* The comments say what a piece's data is. */
typedef enum {
    PIECE_TEXT,
    PIECE_REASONING,
    PIECE_CALL, /* the arguments */
    PIECE_STOP_STRING,
    PIECE_LOGPROBS, /* a token and then the likeliest ones, each a TokenValue */
    PIECE_TOKEN,    /* the id of a generated token, as int32_t */
    PIECE_PROGRESS, /* the Outcome so far, while the prompt is computed */
    PIECE_TIMINGS,  /* the Outcome so far, before each token's text */
} PieceKind;

/* The engine hands a reply to its connection in these pieces. */
typedef struct {
    PieceKind kind;
    const char *data;
    size_t length;
    const char *name; /* of the tool */
} ReplyPiece;

/* A block is a run of text or of reasoning, or one call. Its strings lie in the reply's `text`. */
typedef struct {
    PieceKind kind;
    size_t name_at, at, length;
} ReplyBlock;

typedef enum { FINISH_END, FINISH_STOP_STRING, FINISH_LENGTH, FINISH_CONTEXT_FULL } Finish;

static inline bool finish_cuts_short(Finish finish) {
    return finish == FINISH_LENGTH || finish == FINISH_CONTEXT_FULL;
}

typedef struct {
    Finish finish;
    size_t prompt_tokens, cached_tokens, generated_tokens, reasoning_tokens;
    size_t processed_tokens; /* of the prompt, including the cached ones */
    double prompt_seconds;   /* from leaving the queue until the first token */
    double reply_seconds;    /* from the first token until the latest */
} Outcome;

typedef struct Api Api;

typedef struct {
    const Api *api;
    const Request *request;
    const offload_vocab *vocab;
    const char *model;
    char id[ID_BYTES];
    json_int_t created;
    Outcome first;  /* of the first choice, once that has ended */
    Outcome totals; /* the token counts of the choices that have ended, with each prompt counted once */

    /* The members from here to `logprob_offset` belong to the choice that is being generated. */
    uint32_t choice;
    const int32_t *prompt;
    Outcome outcome; /* until the end, only prompt_tokens is sure to be set */

    Blob text, blocks, stop_string;
    Blob tokens;     /* of int32_t: the generated ids that are not yet sent */
    bool block_open; /* the last block may still grow */
    size_t calls;
    Blob logprobs[LOGPROB_COLUMNS];          /* JSON values and commas, not yet sent */
    FILE *earlier_logprobs[LOGPROB_COLUMNS]; /* what precedes those in a long reply that is not streamed */
    size_t logprob_count;                    /* tokens that the columns have been given */
    size_t echo_bytes, echo_offset; /* the length of the echoed prompt, and where its next token begins */
    size_t logprob_offset;          /* where the next token begins in the text, in characters */

    json_int_t events; /* sent so far */
    Blob out;          /* for the client */
    FILE *earlier_out; /* what precedes `out` in a long response that is not streamed */
} Reply;

/* The writers add to reply->out. `write_whole`, or `begin` and `end` in a stream, are called for each choice.
 */
struct Api {
    RequestReader *read;
    json_t *(*error)(const Problem *problem);
    bool streams_overflow; /* a stream reports an overlong prompt as an event, not by its status */
    void (*add_logprobs)(Reply *reply, const ReplyPiece *piece);
    void (*write_whole)(Reply *reply);

    /* The rest are for streams. */
    void (*begin)(Reply *reply);
    void (*open_block)(Reply *reply, size_t index);
    void (*add_to_block)(Reply *reply, size_t index, const char *text, size_t length);
    void (*close_block)(Reply *reply, size_t index);
    void (*progress)(Reply *reply);
    void (*heartbeat)(Reply *reply);
    void (*end)(Reply *reply);
    void (*fail)(Reply *reply, const Problem *problem);
};

extern const Api chat_api, completions_api, llama_cpp_api, messages_api, responses_api;

/* Begins the reply and its first choice. Fill in the members up to `model`, `prompt` and the prompt's length
 * first. */
void reply_begin(Reply *reply);
/* Begins the next choice, after reply_end. */
void reply_next_choice(Reply *reply, const int32_t *prompt, size_t count);
/* Makes the prompt's text the beginning of the choice. */
void reply_echo(Reply *reply, const char *text, size_t length);
void reply_add(Reply *reply, const ReplyPiece *piece);
/* Returns false if memory ran out at any point. */
bool reply_is_sound(const Reply *reply);
/* Ends the choice, and with the last one the reply. Set the outcome first. */
void reply_end(Reply *reply);
/* Ends a stream with an error. */
void reply_fail(Reply *reply, const Problem *problem);
void reply_release(Reply *reply);

bool reply_is_last_choice(const Reply *reply);
/* Moves a long response that is not streamed out of the memory for requests, to `earlier_out`. */
void reply_spill_if_long(Reply *reply);
size_t reply_block_count(const Reply *reply);
const ReplyBlock *reply_block(const Reply *reply, size_t index);
const char *reply_block_name(const Reply *reply, size_t index);
json_t *reply_block_text(const Reply *reply, size_t index);
/* Returns a call's arguments as an object. */
json_t *reply_block_arguments(const Reply *reply, size_t index);
/* Returns the call's entry in the request's tool_origins, or NULL. */
json_t *reply_block_origin(const Reply *reply, size_t index);
bool reply_block_is_custom(const Reply *reply, size_t index);
/* Returns the free text of a custom tool's call, and of any other block its own text. */
json_t *reply_block_input(const Reply *reply, size_t index);
/* Returns an id for the block: a prefix such as "call_", and then something unique. */
json_t *reply_block_id(const Reply *reply, size_t index, const char *prefix);
/* Returns all blocks of one kind, joined into one string. */
json_t *reply_joined_text(const Reply *reply, PieceKind kind);
/* Return llama.cpp's "timings" and "prompt_progress" objects. */
json_t *outcome_timings(const Outcome *outcome);
json_t *outcome_progress(const Outcome *outcome);
/* Sends an event that is named after its "type", and takes over the reference. */
void reply_send_event(Reply *reply, json_t *event);

#endif
