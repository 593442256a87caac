#include "runtime/layers/head.h"

#include <math.h>

#include "runtime/layers/embedding.h"

/* Logits are computed for this many rows at a time. More would read the weights less often, but each row
 * takes a float of scratch for every token of the vocabulary. */
enum { GROUP_TOKENS = 16 };

/* The loop has no early exit, so that the compiler can vectorise it. */
static bool all_finite(const float *values, size_t count) {
    bool finite = true;
    for (size_t i = 0; i < count; i++)
        finite &= fabsf(values[i]) < INFINITY;
    return finite;
}

/* Room for one group of rows. */
typedef struct {
    Operand normed;
    Buffer logits;
} HeadScratch;

static HeadScratch take_scratch(const Head *head, Scratch *scratch, Buffer stream) {
    uint32_t rows = min_u64(stream.rows, GROUP_TOKENS);
    HeadScratch taken;
    taken.normed = scratch_new_operand(scratch, rows, head->weights.columns);
    taken.logits = scratch_buffer(scratch, rows, head->weights.rows);
    return taken;
}

static void measure(const Layer *layer, Scratch *scratch, Buffer stream) {
    const Head *head = (const Head *)layer;
    HeadScratch work = take_scratch(head, scratch, stream);
    layer_measure(head->from_stream, scratch, buffer_rows(stream, 0, work.logits.rows));
}

static Status compute_logits(const Head *head, Pass *pass, Buffer stream, HeadScratch work) {
    Device *device = pass->device;
    work.normed.values.rows = stream.rows;
    work.logits.rows = stream.rows;
    TRY(layer_run(head->from_stream, pass, stream, work.normed.values));
    device->ops->reset_operand(device, &work.normed);
    device->ops->multiply(device, &work.normed,
                          &(Product){.weights = &head->original->weights, .out = work.logits}, 1);
    if (head->scale != 1)
        device->ops->scale(device, work.logits, head->scale);
    if (head->cap > 0)
        device->ops->soft_cap(device, work.logits, head->cap);
    return pass_check_abandoned(pass);
}

/* Hands one row's logits to the caller. If the caller rejects the next row, the sequence ends at this one. */
static Status deliver_row(Pass *pass, uint32_t index, uint32_t row, Buffer logits) {
    const Sequence *sequence = &pass->request.sequences[index];
    const PassOutputs *outputs = &pass->request.outputs;
    /* Any further rows of the matrix are padding. */
    logits.columns = pass->resources.network->vocab_size;
    pass->device->ops->download(pass->device, sequence->logits, logits);
    if (!all_finite(sequence->logits, logits.columns))
        return pass_fail_not_finite(pass, "a logit");
    if (outputs->logits_ready && !outputs->logits_ready(outputs->user, index, pass->rows_before + row))
        pass->kept_rows[index] = row + 1;
    return STATUS_OK;
}

static Status forward(const Layer *layer, Pass *pass, Buffer stream, Buffer out) {
    (void)out;
    const Head *head = (const Head *)layer;
    LogitsWanted wanted = pass->request.outputs.logits;
    HeadScratch work = take_scratch(head, &pass->scratch, stream);
    RowRange computed = {0}; /* the rows of the pass whose logits are in the scratch */
    for (uint32_t index = 0; wanted != LOGITS_NONE && index < pass->request.sequence_count; index++) {
        const Sequence *sequence = &pass->request.sequences[index];
        uint32_t row = wanted == LOGITS_OF_ALL_ROWS ? 0 : sequence->rows - 1;
        for (; row < pass->kept_rows[index]; row++) {
            uint32_t pass_row = sequence->first_row + row;
            if (pass_row >= computed.first + computed.count) {
                computed = (RowRange){pass_row, min_u64(work.logits.rows, stream.rows - pass_row)};
                TRY(pass_check(pass));
                TRY(compute_logits(head, pass, buffer_rows(stream, computed.first, computed.count), work));
            }
            TRY(deliver_row(pass, index, row, buffer_rows(work.logits, pass_row - computed.first, 1)));
        }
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
    *head = (Head){.layer = {.forward = forward, .measure = measure},
                   .original = head,
                   .from_stream = from_stream,
                   .tied = tied,
                   .scale = scale,
                   .cap = cap};
    if (cap > 0)
        NETWORK_NEEDS(builder->network, builder->layer, soft_cap);
    weights_matrix(builder, tied ? EMBEDDING_NAMES : HEAD_NAMES, embedding_table_rows(builder), width,
                   &head->weights);
    return head;
}

const Layer *head_variant(NetworkBuilder *builder, const Head *head, const Layer *from_stream) {
    Head *variant = builder_allocate(builder, sizeof *variant);
    if (!variant)
        return NULL;
    *variant = *head;
    variant->from_stream = from_stream;
    return &variant->layer;
}
