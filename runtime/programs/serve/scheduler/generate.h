/* Runs one job in its conversation, from the prompt to the end of the reply, and sends the pieces to its
 * client. */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_GENERATE_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_GENERATE_H

#include "runtime/programs/serve/scheduler/engine.h"

void generate_start(Conversation *conversation, Job *job);
/* Records that this many tokens of the prompt are computed, and tells a client that has asked to know. */
void generate_note_progress(Conversation *conversation, size_t processed);
/* Delivers the log probability of the prompt's token at `position`, from the logits of the token before it.
 */
void generate_score_prompt_token(Conversation *conversation, size_t position, const float *logits);
/* Ends the job if its reply is over or has failed. Call it after each pass. */
void generate_end_if_over(Conversation *conversation);
/* Hands the job back to its connection. It has failed if its problem is set. */
void generate_end(Conversation *conversation);
/* Ends the job with the library's last error. */
void generate_fail(Conversation *conversation);

#endif
