/* What OpenAI's chat, completions and responses APIs have in common. */
#ifndef RUNTIME_SERVER_OPENAI_H
#define RUNTIME_SERVER_OPENAI_H

#include "runtime/server/reply.h"

RequestReader openai_read_chat, openai_read_completion, openai_read_response;
json_t *openai_error(const Problem *problem);

#endif
