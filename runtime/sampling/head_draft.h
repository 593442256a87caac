/* Drafts with the model's own head for multi-token prediction (MTP). */
#ifndef RUNTIME_SAMPLING_HEAD_DRAFT_H
#define RUNTIME_SAMPLING_HEAD_DRAFT_H

#include "runtime/session.h"

/* A draft that is to be predicted. */
typedef struct {
    offload_session *session;
    int32_t *tokens; /* the token that follows the session, and room for the draft after it */
    uint32_t length; /* at most MOST_PREDICTED_TOKENS */
} HeadDraft;

bool head_can_draft(const offload_model *model);
/* Fills in the drafts, with one pass of the head for each place in the longest. It uses up the sessions'
 * logits. */
Status head_draft(offload_model *model, const HeadDraft *drafts, uint32_t count);

#endif
