/* Carries a loaded model on from the CPU once its GPU has failed. */
#include <stdio.h>

#include "runtime/session.h"

static const char *const FAULT_NAMES[] = {
    [GPU_FAULT_ERROR] = "error", [GPU_FAULT_MISMATCH] = "mismatch", [GPU_FAULT_NOT_FINITE] = "not finite"};

Status model_check_usable(const offload_model *model) {
    return model->failure == STATUS_OK ? STATUS_OK : FAIL(model->failure, "%s", model->failure_message);
}

static Status fail_for_good(offload_model *model, Status status) {
    model->failure = status;
    snprintf(model->failure_message, sizeof model->failure_message, "%s", error_message());
    return status;
}

/* A value that is not finite may come from one prompt alone, so the GPU stays in use for others. */
static Status stay_on_gpu(offload_model *model, GpuFault fault, Status status) {
    return fault == GPU_FAULT_NOT_FINITE ? status : fail_for_good(model, status);
}

/* The slots that were asked for become an upper limit, since the dense weights now take their part of RAM. */
static Status plan_with_context(offload_model *model, uint32_t context) {
    PlanWishes wishes = {.budget = model->plan.budget,
                         .slots = model->options.cache_slots,
                         .context = context,
                         .most_chunk = model->plan.chunk};
    Status status = model_plan_for_cpu(model, wishes);
    if (status == STATUS_OK || wishes.slots == 0)
        return status;
    wishes.slots = 0;
    return model_plan_for_cpu(model, wishes);
}

/* Plans for the CPU alone. Callers have been told the context length, so it is kept if it fits. Otherwise a
 * context that the user did not set is halved until it fits, but never below what the sessions hold. */
static Status plan_within_budget(offload_model *model, size_t added_tokens) {
    uint64_t needed = added_tokens;
    for (const offload_session *session = model->sessions; session; session = session->next)
        needed += session->length;
    uint32_t context = model->plan.context;
    uint32_t least = model->options.context ? context : min_u64(max_u64(needed, 1), context);
    for (;;) {
        Status status = plan_with_context(model, context);
        if (status == STATUS_OK || context == least)
            return status;
        context = max_u64(context / 2, least);
    }
}

static Status move_to_cpu(offload_model *model, GpuFault fault, Status status, size_t added_tokens) {
    char cause[512];
    snprintf(cause, sizeof cause, "%s", error_message());
    uint32_t context = model->plan.context;
    model_lock(model);
    Status planned = plan_within_budget(model, added_tokens);
    /* The background threads must not run while the plan is new and the memory is still the old one. */
    if (planned == STATUS_OK)
        model_stop_threads(model);
    model_unlock(model);
    if (planned != STATUS_OK) {
        error_set("%s, and the CPU cannot take over: %s", cause, error_message());
        return stay_on_gpu(model, fault, status);
    }
    report_note("%s; carrying on from the CPU", cause);
    if (model->plan.context < context)
        report_note("the context is now %u tokens, since RAM must hold what the GPU held",
                    model->plan.context);
    for (offload_session *session = model->sessions; session; session = session->next)
        session_lose_state(session);
    model_empty_memory(model);
    model->gpu_fallback = FAULT_NAMES[fault];
    status = model_fill_memory(model, NULL);
    if (status == STATUS_OK)
        return STATUS_OK;
    error_set("%s, and the model could not be loaded for the CPU: %s", cause, error_message());
    return fail_for_good(model, status);
}

Status model_recover(offload_model *model, Status status, size_t added_tokens) {
    GpuFault fault = model->gpu_fault;
    model->gpu_fault = GPU_FAULT_NONE;
    if (fault == GPU_FAULT_NONE)
        return status;
    if (model->automatic)
        return move_to_cpu(model, fault, status, added_tokens);
    if (fault == GPU_FAULT_NOT_FINITE)
        error_set(
            "%s; --device auto would repeat the work on the CPU, which shows whether the GPU is at fault",
            error_message());
    else
        error_set("%s; --device auto would carry on from the CPU", error_message());
    return stay_on_gpu(model, fault, status);
}
