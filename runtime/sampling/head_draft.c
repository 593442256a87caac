#include "runtime/sampling/head_draft.h"

#include "runtime/layers/draft_head.h"

bool head_can_draft(const offload_model *model) {
    return network_has_draft_head(model->network) && !model->draft_head_failed;
}

/* Whatever the sampler's settings, the likeliest token has the best chance of being the one that it picks. */
static int32_t likeliest_token(const offload_session *session) {
    uint32_t best = 0;
    for (uint32_t token = 1; token < session->model->network->vocab_size; token++)
        if (session->logits[token] > session->logits[best])
            best = token;
    return (int32_t)best;
}

/* Returns the error, or what came of a GPU's failure. A head that is damaged is given up, since the model
 * does not need it. */
static Status handle_failure(offload_model *model, Status status) {
    if (status == STATUS_CANCELLED || status == STATUS_CONTEXT_FULL)
        return status;
    if (model->gpu_fault == GPU_FAULT_ERROR || model->gpu_fault == GPU_FAULT_MISMATCH) {
        TRY(model_recover(model, status, MAX_BATCH));
        return status;
    }
    model->gpu_fault = GPU_FAULT_NONE;
    model->draft_head_failed = true;
    report_note("the MTP head is no longer used: %s", error_message());
    return status;
}

Status head_draft(offload_model *model, const HeadDraft *drafts, uint32_t count) {
    for (uint32_t place = 0; place < MOST_PREDICTED_TOKENS; place++) {
        double start = clock_seconds();
        SessionTokens parts[MAX_BATCH];
        uint32_t part_count = 0;
        for (const HeadDraft *draft = drafts; draft < drafts + count; draft++)
            if (place < draft->length)
                parts[part_count++] =
                    (SessionTokens){.session = draft->session, .tokens = draft->tokens, .count = 1 + place};
        if (part_count == 0)
            break;
        Status status = sessions_predict(parts, part_count);
        if (status != STATUS_OK)
            return handle_failure(model, status);
        for (const HeadDraft *draft = drafts; draft < drafts + count; draft++)
            if (place < draft->length)
                draft->tokens[1 + place] = likeliest_token(draft->session);
        draft_governor_record_prediction(&model->draft_governor, clock_seconds() - start);
    }
    return STATUS_OK;
}
