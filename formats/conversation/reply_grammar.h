/* The grammar of the replies that a request allows. */
#ifndef FORMATS_CONVERSATION_REPLY_GRAMMAR_H
#define FORMATS_CONVERSATION_REPLY_GRAMMAR_H

#include "formats/conversation/request.h"
#include "formats/grammar/grammar.h"

typedef struct {
    const Request *request;
    const Dialect *dialect; /* spelled; NULL for plain text */
    Opening opening;
    bool may_think;
} ReplyShape;

/* Whether the answer must be JSON or a call. If not, a grammar covers only the thinking. */
static inline bool request_restricts_answer(const Request *request) {
    return request->schema || request->choice == CHOICE_REQUIRED;
}

/* `unenforced` is as for schema_rule. Release the grammar on failure too. */
Status reply_grammar_build(const ReplyShape *shape, const Trie *trie, json_t *unenforced, Grammar *grammar);

#endif
