#include "runtime/layers/head.h"

#include <math.h>

#include "runtime/layers/embedding.h"

#define HEAD_NAMES "output|lm_head|language_model.lm_head|head"

enum { GROUP_TOKENS = 16 };

static bool all_finite(const float *values, size_t count) {
    bool finite = true;
    for (size_t i = 0; i < count; i++)
        finite &= fabsf(values[i]) < INFINITY;
    return finite;
}

static Status emit_logits(const Head *head, Pass *pass, Buffer stream, Operand normed, Buffer logits) {
    Device *device = pass->device;
    normed.values.rows = logits.rows = stream.rows;
    TRY(layer_run(head->from_stream, pass, stream, normed.values));
    device->ops->reset_operand(device, &normed);
    device->ops->multiply(device, &normed, &(Product){.weights = &head->weights, .out = logits}, 1);
    if (head->scale != 1)
        device->ops->scale(device, logits, head->scale);
    if (head->cap > 0)
        device->ops->soft_cap(device, logits, head->cap);
    TRY(pass_check_abandoned(pass));
    for (uint32_t row = 0; row < logits.rows; row++) {
        device->ops->download(device, pass->logits, buffer_rows(logits, row, 1));
        if (!all_finite(pass->logits, logits.columns))
            return pass_fail_not_finite(pass, "a logit");
        if (pass->logits_ready)
            pass->logits_ready(pass->user, pass->logits);
    }
    return STATUS_OK;
}

static Status forward(const Layer *layer, Pass *pass, Buffer stream, Buffer out) {
    (void)out;
    const Head *head = (const Head *)layer;
    uint32_t group = min_u64(stream.rows, GROUP_TOKENS);
    Operand normed = pass_operand(pass, pass_buffer(pass, group, head->weights.columns));
    Buffer logits = pass_buffer(pass, group, head->weights.rows);
    if (pass_is_measuring(pass))
        return layer_run(head->from_stream, pass, buffer_rows(stream, 0, group), normed.values);
    if (!pass->logits)
        return STATUS_OK;

    /* Unless every token's logits are wanted, only the last token's are computed. */
    for (uint32_t first = pass->logits_ready ? 0 : stream.rows - 1; first < stream.rows; first += group) {
        TRY(pass_check(pass));
        TRY(emit_logits(head, pass, buffer_rows(stream, first, min_u64(group, stream.rows - first)), normed,
                        logits));
    }
    pass_add_time(pass, WORK_HEAD);
    return STATUS_OK;
}

const Head *head_create(NetworkBuilder *builder, const Layer *from_stream, uint32_t width, float scale,
                        float cap) {
    Head *head = builder_allocate(builder, sizeof *head);
    if (!head)
        return NULL;
    /* A GGUF shows a tie only by leaving the head out. */
    bool tied = !weights_exist(builder, HEAD_NAMES) && config_flag_or(builder, "tie_word_embeddings", true);
    *head = (Head){{.forward = forward}, from_stream, .tied = tied, .scale = scale, .cap = cap};
    if (cap > 0)
        NETWORK_NEEDS(builder->network, builder->layer, soft_cap);
    weights_matrix(builder, tied ? EMBEDDING_NAMES : HEAD_NAMES, builder->network->vocab_size, width,
                   &head->weights);
    return head;
}
