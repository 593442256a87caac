/* The log probabilities of a reply's tokens, in each API's shape. They are kept as columns of JSON text,
 * which is far smaller than a tree. */
#ifndef RUNTIME_PROGRAMS_SERVE_API_LOGPROBS_H
#define RUNTIME_PROGRAMS_SERVE_API_LOGPROBS_H

#include "runtime/programs/serve/api/reply.h"

/* Each adds one token's PIECE_LOGPROBS to the reply's columns. Completions fill four columns, and the others
 * one. */
void logprobs_add_chat(Reply *reply, const ReplyPiece *piece);
void logprobs_add_llama_cpp(Reply *reply, const ReplyPiece *piece);
void logprobs_add_completion(Reply *reply, const ReplyPiece *piece);
/* Writes a column to reply->out as a JSON array, and empties it. */
void logprobs_write_column(Reply *reply, size_t index);

#endif
