/* What a request asks its answer to fit, in the spellings of OpenAI, Anthropic, llama.cpp and vLLM. */
#ifndef RUNTIME_PROGRAMS_SERVE_API_REQUEST_CONSTRAINTS_H
#define RUNTIME_PROGRAMS_SERVE_API_REQUEST_CONSTRAINTS_H

#include "runtime/programs/serve/api/request.h"

/* Reads a response format, whose schema lies beside its type or under "json_schema". NULL is skipped. */
void request_read_format(Request *request, const json_t *format);
/* Reads llama.cpp's and vLLM's members. Call it after the API's own format has been read. */
void request_read_constraints(Request *request);

#endif
