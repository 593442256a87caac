/* A chat template with a request's variables, and what it can do. That is found by probing: rendering small
 * made-up conversations and looking at the text.
 *
 * Templates rewrite earlier turns as a conversation grows, so a template never sees a whole one. It renders
 * the "opening", which is the messages before the first reply, and each "seam", which is the text between the
 * end of one reply and the start of the next. For a seam it is given a stand-in for the reply followed by the
 * next messages, and the text after the stand-in is kept. */
#ifndef RUNTIME_TEXT_CHAT_RENDERER_H
#define RUNTIME_TEXT_CHAT_RENDERER_H

#include "runtime/text/chat/request.h"
#include "runtime/text/dialect/draft.h"

/* How a template shows the model its own replies. One is "answered" once a user's message has followed it. */
typedef struct {
    bool keeps_reasoning_of_calls, keeps_answered_reasoning;
    /* Where an answered reply loses its reasoning, the end of its generation prompt may change too, as when
     * "<think>" goes or becomes "</think>". */
    char fresh_ending[64], answered_ending[64];
} HistoryRules;

typedef struct {
    const ChatTemplate *chat;
    const Tokenizer *tokenizer;
    int64_t now;
    json_t *variables;
    json_t *no_tools; /* what the template gets for "tools" when there are none */

    const Dialect *dialect;
    bool takes_system, takes_late_system, takes_repeated_user;
    bool lists_tools, writes_calls, takes_results;
    bool may_think;
    bool always_thinks; /* a reply with no reasoning still has the tags */
    bool pads_text;     /* a reply starts with a space */
    int32_t ends[3];    /* what follows a reply before a user, tool or system message; or NO_TOKEN */
    HistoryRules history;
} Renderer;

/* Sets the template's variables from the request, and probes it. Release the renderer on failure too. */
Status renderer_start(Renderer *renderer, const ChatTemplate *chat, const Tokenizer *tokenizer,
                      const ChatRequest *request, int64_t now);
void renderer_release(Renderer *renderer);
/* Tells whether the token ends a reply. */
bool renderer_is_end(const Renderer *renderer, int32_t token);

/* Adds the opening to the draft, up to and including the generation prompt. `tools` may be NULL. */
Status renderer_add_opening(const Renderer *renderer, json_t *messages, json_t *tools, Draft *draft);
/* Adds a seam to the draft, up to and including the generation prompt. `calls` are those of the reply that
 * `messages` answer with tool results: [{"name", "id"}], or NULL. `first_number` counts the conversation's
 * earlier calls. */
Status renderer_add_seam(const Renderer *renderer, const json_t *calls, size_t first_number, json_t *messages,
                         Draft *draft);

#endif
