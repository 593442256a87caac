/* The prompt for a conversation's next reply. It is built turn by turn, so that replies keep the tokens that
 * were generated, and so that a template refuses nothing. Only reasoning is dropped, where the template drops
 * it. */
#ifndef RUNTIME_TEXT_CHAT_PROMPT_H
#define RUNTIME_TEXT_CHAT_PROMPT_H

#include "runtime/text/chat/renderer.h"

typedef struct {
    int32_t *tokens; /* the caller frees them */
    size_t count;
    Opening opening;
    size_t lasting; /* the first tokens, with which the conversation's later prompts begin too */
} TurnPrompt;

Status prompt_build(const Renderer *renderer, const ChatRequest *request, TurnPrompt *prompt);

#endif
