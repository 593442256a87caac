/* A job's life in its seat: from a prompt, a token at a time, to the end of the reply. */
#ifndef RUNTIME_PROGRAMS_SERVE_SCHEDULER_GENERATE_H
#define RUNTIME_PROGRAMS_SERVE_SCHEDULER_GENERATE_H

#include "runtime/programs/serve/scheduler/engine.h"

void generate_start(Conversation *conversation, Job *job);
/* Records that this many tokens of the prompt are computed, and tells a client that has asked to know. */
void generate_note_progress(Conversation *conversation, size_t processed);
/* Delivers the log probability of the prompt's token at `position`, from the logits of the token before it.
 */
void generate_score_prompt_token(Conversation *conversation, size_t position, const float *logits);
/* Call it after the reply has advanced. */
void generate_end_if_over(Conversation *conversation);
/* Gives the job back, as failed if its problem is set. */
void generate_end(Conversation *conversation);
/* With the library's last error. */
void generate_fail(Conversation *conversation);

#endif
