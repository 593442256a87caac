/* llama.cpp's /tokenize and /detokenize, and the text of a prompt for the routes that show one. */
#ifndef RUNTIME_PROGRAMS_SERVE_API_TOKENIZING_H
#define RUNTIME_PROGRAMS_SERVE_API_TOKENIZING_H

#include "runtime/programs/serve/api/reply.h"

/* Both answer `request->body` in reply->out, or set the request's problem. Of the request, only `rules` and
 * `body` need be set. */
typedef void TokenizingRoute(Request *request, Reply *reply);
TokenizingRoute tokenizing_encode, tokenizing_decode;

/* Adds the text of a prompt's tokens, with control tokens spelled out. */
void tokenizing_add_prompt(const offload_vocab *vocab, const int32_t *tokens, size_t count, Blob *text);
/* Returns that text as a JSON string, or NULL if memory ran out. It lacks a BOS token that tokenizing adds,
 * so that a client can send the text back as a prompt. */
json_t *tokenizing_prompt_string(const offload_vocab *vocab, const int32_t *tokens, size_t count);

#endif
