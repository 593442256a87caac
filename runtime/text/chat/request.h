/* A chat request in OpenAI's shape, checked and taken apart. */
#ifndef RUNTIME_TEXT_CHAT_REQUEST_H
#define RUNTIME_TEXT_CHAT_REQUEST_H

#include "runtime/text/dialect/dialect.h"

typedef enum { CHOICE_AUTO, CHOICE_NONE, CHOICE_REQUIRED } ToolChoice;
typedef enum { THINKING_DEFAULT, THINKING_OFF, THINKING_ON } Thinking;

typedef struct {
    json_t *whole;          /* the parsed request, which owns the const members below */
    const json_t *messages; /* NULL if the reply continues a prompt of the caller's */
    const json_t *kwargs;
    json_t *tools;    /* [{"type": "function", "function": {"name", "description", "parameters"}}] */
    json_t *callable; /* those of them that the tool choice allows */
    json_t *stops;
    /* What the answer must fit. At most one of these is set. */
    json_t *schema;
    const json_t *gbnf, *regex;
    ToolChoice choice;
    bool one_call;
    Thinking thinking;
    Effort effort;           /* EFFORT_COUNT if none is named */
    int64_t thinking_budget; /* negative for none */
} ChatRequest;

/* Parses and checks a request's JSON. Release the request on failure too. */
Status request_parse(const char *text, ChatRequest *request);
void request_release(ChatRequest *request);

static inline bool request_restricts_text(const ChatRequest *request) {
    return request->schema || request->gbnf || request->regex;
}

/* Tells whether the whole answer is held to a grammar. If not, a grammar covers only the thinking, and the
 * calls that the model opens. */
static inline bool request_restricts_answer(const ChatRequest *request) {
    return request_restricts_text(request) || request->choice == CHOICE_REQUIRED;
}

/* Returns the member, or NULL if it is absent or null. */
static inline json_t *stated_member(const json_t *object, const char *name) {
    json_t *member = json_object_get(object, name);
    return json_is_null(member) ? NULL : member;
}

static inline Span member_text(const json_t *object, const char *name) {
    return span_of_json(json_object_get(object, name));
}

static inline bool member_is(const json_t *object, const char *name, const char *text) {
    return span_equal(member_text(object, name), span_of(text));
}

/* Turns the result of a jansson function that adds to a list or an object into a Status. */
static inline Status check_added(int result) {
    return result == 0 ? STATUS_OK : FAIL(STATUS_NO_MEMORY, "out of memory for the conversation");
}

#endif
