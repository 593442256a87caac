/* The grammar of the replies that a request allows. */
#ifndef RUNTIME_TEXT_CHAT_REPLY_GRAMMAR_H
#define RUNTIME_TEXT_CHAT_REPLY_GRAMMAR_H

#include "runtime/text/chat/request.h"
#include "runtime/text/grammar/grammar.h"

typedef struct {
    const ChatRequest *request;
    const SpelledDialect *dialects; /* NULL for plain text */
    const Tokenizer *tokenizer;
    Opening opening;
    bool may_think;
} ReplyShape;

/* `unenforced` is as in SchemaRules. Release the grammar on failure too. */
Status reply_grammar_build(const ReplyShape *shape, const Trie *trie, json_t *unenforced, Grammar *grammar);

#endif
