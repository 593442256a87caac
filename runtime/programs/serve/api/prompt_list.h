/* The tokens of prompts that need no template. They are charged to the allowance, like any Blob. */
#ifndef RUNTIME_PROGRAMS_SERVE_API_PROMPT_LIST_H
#define RUNTIME_PROGRAMS_SERVE_API_PROMPT_LIST_H

#include "runtime/programs/serve/api/request.h"

/* Starts zeroed. */
typedef struct {
    Blob tokens, text; /* of all the prompts, one after another */
    Blob ends;         /* of PromptEnd */
} PromptList;

typedef struct {
    const int32_t *tokens;
    size_t count;
    const char *text; /* kept only for a request with `echo` */
    size_t length;
} PlainPrompt;

/* Tokenizes the request's prompts. One that is empty, or too long for the context, is a problem. */
bool prompt_list_fill(PromptList *list, const Request *request, Problem *problem);
PlainPrompt prompt_list_get(const PromptList *list, size_t index);
void prompt_list_free(PromptList *list);

#endif
