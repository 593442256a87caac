/* What OpenAI's chat, completions and responses APIs have in common. */
#ifndef RUNTIME_PROGRAMS_SERVE_API_OPENAI_H
#define RUNTIME_PROGRAMS_SERVE_API_OPENAI_H

#include "runtime/programs/serve/api/reply.h"

RequestReader openai_read_chat, openai_read_completion, openai_read_response;
json_t *openai_error(const Problem *problem);

#endif
