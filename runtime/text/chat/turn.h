/* One turn of a conversation: its prompt, the parser of its reply, and the grammar that the reply obeys. */
#ifndef RUNTIME_TEXT_CHAT_TURN_H
#define RUNTIME_TEXT_CHAT_TURN_H

#include "runtime/text/chat/prompt.h"
#include "runtime/text/chat/reply_grammar.h"
#include "runtime/text/reply/parser.h"
#include "runtime/text/vocab.h"

struct offload_turn {
    const Tokenizer *tokenizer;
    ChatRequest request;
    ChatTemplate *custom;
    Renderer renderer; /* zero if the request has no messages */
    SpelledDialect spelled;
    TurnPrompt prompt;

    const Trie *trie; /* NULL if there is no grammar */
    Grammar grammar;
    Bytes unenforced;
    Bytes spelled_reply; /* kept only for a GBNF grammar or a regular expression */

    Detokenizer detokenizer;
    ReplyParser parser;
};

bool turn_is_end(const offload_turn *turn, int32_t token);

#endif
