/* What a request asks its answer to fit, in the spellings of OpenAI, Anthropic, llama.cpp and vLLM. */
#ifndef RUNTIME_PROGRAMS_SERVE_API_REQUEST_CONSTRAINTS_H
#define RUNTIME_PROGRAMS_SERVE_API_REQUEST_CONSTRAINTS_H

#include "runtime/programs/serve/api/request.h"

/* A format whose name and schema lie beside its type. NULL is skipped. */
void request_read_format(Request *request, const json_t *format);
/* llama.cpp's and vLLM's members. Call it after the API's own format has been read. */
void request_read_constraints(Request *request);

#endif
