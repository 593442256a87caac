/* The prompt for a conversation's next reply. It is built turn by turn, so that it starts with the previous
 * prompt and the reply to that, and so that a template refuses or drops nothing. */
#ifndef FORMATS_CONVERSATION_PROMPT_H
#define FORMATS_CONVERSATION_PROMPT_H

#include "formats/conversation/renderer.h"

typedef struct {
    int32_t *tokens; /* the caller frees them */
    size_t count;
    Opening opening;
} TurnPrompt;

Status prompt_build(const Renderer *renderer, const Request *request, TurnPrompt *prompt);

#endif
