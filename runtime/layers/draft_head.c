#include "runtime/layers/draft_head.h"

#include "runtime/layers/linear.h"

#define JOIN_NAMES "nextn.eh_proj|eh_proj|fc"

/* A session keeps the model's newest hidden state, and then the head's for each guess. */
enum { HIDDEN_ROWS = 1 + MOST_PREDICTED_TOKENS };

typedef struct {
    Layer layer;
    const DraftHead *head;
} GuessingStep;

struct DraftHead {
    Layer layer; /* the last step of the model's passes, and the first of a draft pass */
    GuessingStep guess;
    DraftHeadSpec spec;
    const Norm *token_norm, *hidden_norm;
    /* The normed embedding and hidden state lie side by side. Either one matrix takes both, or each has its
     * own and the results are added. */
    Linear join, join_hidden;
    const Layer *attention, *feed_forward, *logits;
    uint32_t attention_step, first_state;
};

/* ---- What a session keeps. None of it is saved, so saved sessions are the same with and without a head. */

typedef struct {
    /* The head's cache begins at this position of the sequence. It is not 0 after a state is restored. */
    uint32_t start;
    uint32_t hidden_length; /* the length of the sequence that the first hidden row follows */
    DeviceMemory *hidden;
} DraftState;

static size_t state_bytes(const Layer *layer, uint32_t context) {
    (void)layer;
    (void)context;
    return sizeof(DraftState);
}

static size_t page_bytes(const Layer *layer, const Device *device) {
    (void)device;
    return (size_t)HIDDEN_ROWS * ((const DraftHead *)layer)->spec.stream_width * sizeof(float);
}

static uint32_t page_count(const Layer *layer, uint32_t tokens) {
    (void)layer;
    return tokens > 0 ? 1 : 0;
}

static bool reserve(const Layer *layer, void *state, StateMemory *memory, uint32_t tokens) {
    DraftState *draft = state;
    if (tokens > 0 && !draft->hidden)
        draft->hidden = arena_take_page(memory->arena, &memory->pages, page_bytes(layer, NULL));
    return tokens == 0 || draft->hidden;
}

static size_t no_saved_bytes(const Layer *layer, uint32_t tokens) {
    (void)layer;
    (void)tokens;
    return 0;
}

static void restore_nothing(const Layer *layer, void *state, Device *device, uint32_t tokens,
                            const void *from) {
    (void)layer;
    (void)state;
    (void)device;
    (void)tokens;
    (void)from;
}

static void begin_again(const Layer *layer, void *state, Device *device, uint32_t tokens, const void *from) {
    (void)layer;
    (void)device;
    (void)from;
    DraftState *draft = state;
    draft->start = tokens;
    draft->hidden_length = 0;
}

static const StateKind draft_state_kind = {.bytes = state_bytes,
                                           .page_bytes = page_bytes,
                                           .page_count = page_count,
                                           .reserve = reserve,
                                           .saved_bytes = no_saved_bytes,
                                           .restore = begin_again};

/* Keeps a state of the head's attention out of saved sessions and checkpoints. */
static void stop_saving(NetworkBuilder *builder, Layer *layer) {
    StateKind *kind = builder_allocate(builder, sizeof *kind);
    if (!kind)
        return;
    *kind = *layer->state;
    kind->saved_bytes = no_saved_bytes;
    kind->restore = restore_nothing;
    /* Going back may leave the head with one wrong key, which can only cost a guess. */
    kind->can_truncate = NULL;
    layer->state = kind;
    layer->forgets = false;
}

static DraftState *state_of(const DraftHead *head, const Sequence *sequence) {
    return sequence->states[head->layer.state_index];
}

static Buffer hidden_rows(const DraftHead *head, const Sequence *sequence, uint32_t first, uint32_t count) {
    Buffer all = {.memory = state_of(head, sequence)->hidden,
                  .rows = HIDDEN_ROWS,
                  .columns = head->spec.stream_width,
                  .stride = head->spec.stream_width};
    return buffer_rows(all, first, count);
}

/* Returns the part of the pass's stream that the head computes in. */
static Buffer own_stream(const DraftHead *head, Buffer stream) {
    return buffer_columns(stream, 0, head->spec.stream_width);
}

/* ---- The first step: joins each token to the hidden state before it, and attends. ---- */

typedef struct {
    Buffer previous; /* for each row, the hidden state of the token before it */
    Buffer embeddings;
    Operand tokens, hidden, pairs; /* the first two are the halves of the last */
    Buffer addend;
} JoinScratch;

static JoinScratch take_scratch(const DraftHead *head, Scratch *scratch, Buffer stream) {
    size_t width = head->spec.width;
    size_t stream_rows = (size_t)stream.rows * (stream.columns / width);
    JoinScratch taken = {0};
    taken.previous = scratch_buffer(scratch, stream.rows, stream.columns);
    taken.embeddings = scratch_buffer(scratch, stream.rows, width);
    Buffer pairs = scratch_buffer(scratch, stream_rows, 2 * width);
    if (head->join_hidden.weights.rows == 0) {
        taken.pairs = scratch_operand(scratch, pairs);
        return taken;
    }
    taken.pairs.values = pairs;
    taken.tokens = scratch_operand(scratch, buffer_columns(pairs, 0, width));
    taken.hidden = scratch_operand(scratch, buffer_columns(pairs, width, width));
    taken.addend = scratch_buffer(scratch, stream_rows, width);
    return taken;
}

static void measure(const Layer *layer, Scratch *scratch, Buffer stream) {
    const DraftHead *head = (const DraftHead *)layer;
    ScratchSize mark = scratch_mark(scratch);
    JoinScratch work = take_scratch(head, scratch, own_stream(head, stream));
    layer_measure(head->spec.embedding, scratch, work.embeddings);
    if (head->spec.model_hidden) {
        scratch_buffer(scratch, stream.rows, head->spec.stream_width);
        layer_measure(head->spec.model_hidden, scratch, stream);
    }
    scratch_release(scratch, mark);
    layer_measure(head->attention, scratch, own_stream(head, stream));
}

/* Shifts the hidden states of the model's own pass down by a row, and keeps the newest for the next pass. */
static void shift_hidden(const DraftHead *head, Pass *pass, Buffer hidden, Buffer previous) {
    Device *device = pass->device;
    for (uint32_t i = 0; i < pass->request.sequence_count; i++) {
        const Sequence *sequence = &pass->request.sequences[i];
        DraftState *state = state_of(head, sequence);
        Buffer newest = hidden_rows(head, sequence, 0, 1);
        Buffer first = buffer_rows(previous, sequence->first_row, 1);
        if (sequence->position > 0 && state->hidden_length == sequence->position) {
            device->ops->copy(device, first, newest);
        } else {
            /* A token with no known predecessor gets zeros. Scratch may hold NaNs, so it is filled first. */
            device->ops->copy(device, first, buffer_rows(hidden, sequence->first_row, 1));
            device->ops->scale(device, first, 0);
        }
        if (sequence->rows > 1)
            device->ops->copy(device, buffer_rows(previous, sequence->first_row + 1, sequence->rows - 1),
                              buffer_rows(hidden, sequence->first_row, sequence->rows - 1));
        device->ops->copy(device, newest,
                          buffer_rows(hidden, sequence->first_row + pass->kept_rows[i] - 1, 1));
        state->hidden_length = sequence->position + pass->kept_rows[i];
    }
}

static Status find_previous(const DraftHead *head, Pass *pass, Buffer stream, Buffer previous) {
    if (pass->request.kind != PASS_DRAFT) {
        ScratchSize mark = scratch_mark(&pass->scratch);
        Buffer hidden = stream;
        if (head->spec.model_hidden) {
            hidden = scratch_buffer(&pass->scratch, stream.rows, head->spec.stream_width);
            TRY(layer_run(head->spec.model_hidden, pass, stream, hidden));
        }
        shift_hidden(head, pass, hidden, previous);
        scratch_release(&pass->scratch, mark);
        return STATUS_OK;
    }
    for (uint32_t i = 0; i < pass->request.sequence_count; i++) {
        const Sequence *sequence = &pass->request.sequences[i];
        pass->device->ops->copy(pass->device, sequence_rows(sequence, previous),
                                hidden_rows(head, sequence, 0, sequence->rows));
    }
    return STATUS_OK;
}

static Status join(const DraftHead *head, Pass *pass, Buffer model_stream) {
    Buffer stream = own_stream(head, model_stream);
    Device *device = pass->device;
    size_t width = head->spec.width;
    JoinScratch work = take_scratch(head, &pass->scratch, stream);
    TRY(find_previous(head, pass, model_stream, work.previous));
    TRY(layer_run(head->spec.embedding, pass, work.embeddings, work.embeddings));

    Buffer pairs_of_rows = {.memory = work.pairs.values.memory,
                            .rows = stream.rows,
                            .columns = 2 * stream.columns,
                            .stride = 2 * stream.columns};
    for (size_t at = 0; at < stream.columns; at += width) {
        norm_apply(head->token_norm, pass, work.embeddings, buffer_columns(pairs_of_rows, 2 * at, width));
        device->ops->rms_norm(device, buffer_columns(pairs_of_rows, 2 * at + width, width),
                              buffer_columns(work.previous, at, width),
                              buffer_columns(head->hidden_norm->weight, at, width), head->spec.norm_epsilon);
    }

    Buffer out = stream.columns == width ? stream : buffer_split(stream, head->spec.width);
    if (head->join_hidden.weights.rows == 0) {
        linear_apply(&head->join, pass, &work.pairs, out);
        return STATUS_OK;
    }
    linear_apply(&head->join, pass, &work.tokens, out);
    linear_apply(&head->join_hidden, pass, &work.hidden, work.addend);
    device->ops->add(device, out, work.addend, 1);
    return STATUS_OK;
}

/* The attention sees only the rows that are kept, so it has nothing to roll back, and it counts positions
 * from the start of its own cache. RoPE's angles stay those of the true positions. */
static Status attend(const DraftHead *head, Pass *pass, Buffer stream) {
    const Sequence *whole = pass->request.sequences;
    bool keeps_inputs = pass->scratch.keeps_inputs;
    Sequence kept[MAX_BATCH];
    for (uint32_t i = 0; i < pass->request.sequence_count; i++) {
        DraftState *state = state_of(head, &whole[i]);
        state->start = min_u64(state->start, whole[i].position);
        kept[i] = whole[i];
        kept[i].rows = pass->kept_rows[i];
        kept[i].position -= state->start;
    }
    pass->request.sequences = kept;
    pass->scratch.keeps_inputs = false;
    Status status = layer_run(head->attention, pass, stream, stream);
    pass->scratch.keeps_inputs = keeps_inputs;
    pass->request.sequences = whole;
    return status;
}

static Status forward(const Layer *layer, Pass *pass, Buffer in, Buffer stream) {
    (void)in;
    const DraftHead *head = (const DraftHead *)layer;
    ScratchSize mark = scratch_mark(&pass->scratch);
    TRY(join(head, pass, stream));
    scratch_release(&pass->scratch, mark);
    pass_add_time(pass, WORK_DENSE);
    return attend(head, pass, own_stream(head, stream));
}

/* ---- The second step, which only a draft pass has: the feed-forward layer and the logits. ---- */

static void measure_guess(const Layer *layer, Scratch *scratch, Buffer stream) {
    const DraftHead *head = ((const GuessingStep *)layer)->head;
    layer_measure(head->feed_forward, scratch, own_stream(head, stream));
    layer_measure(head->logits, scratch, own_stream(head, stream));
}

static Status guess(const Layer *layer, Pass *pass, Buffer in, Buffer out) {
    (void)out;
    const DraftHead *head = ((const GuessingStep *)layer)->head;
    Buffer stream = own_stream(head, in);
    TRY(layer_run(head->feed_forward, pass, stream, stream));
    /* The head's hidden states are kept for its next guess. */
    for (uint32_t i = 0; i < pass->request.sequence_count; i++) {
        const Sequence *sequence = &pass->request.sequences[i];
        Buffer kept = hidden_rows(head, sequence, 1, sequence->rows);
        if (head->spec.own_hidden)
            TRY(layer_run(head->spec.own_hidden, pass, sequence_rows(sequence, stream), kept));
        else
            pass->device->ops->copy(pass->device, kept, sequence_rows(sequence, stream));
    }
    return layer_run(head->logits, pass, stream, stream);
}

DraftHead *draft_head_begin(NetworkBuilder *builder, const DraftHeadSpec *spec) {
    DraftHead *head = builder_allocate(builder, sizeof *head);
    if (!head)
        return NULL;
    Network *network = builder->network;
    uint32_t width = spec->width;
    *head = (DraftHead){.layer = {.forward = forward, .measure = measure, .state = &draft_state_kind},
                        .guess = {.layer = {.forward = guess, .measure = measure_guess}, .head = head},
                        .spec = *spec};
    head->token_norm = norm_create_mapped(builder, "nextn.enorm|enorm|pre_fc_norm_embedding", width,
                                          spec->norm_epsilon, 1, spec->norm_offset);
    head->hidden_norm = norm_create_mapped(builder, "nextn.hnorm|hnorm|pre_fc_norm_hidden",
                                           spec->stream_width, spec->norm_epsilon, 1, spec->norm_offset);
    if (weights_exist(builder, "fc_hidden")) {
        linear_init(&head->join, builder, "fc_embedding", width, width);
        linear_init(&head->join_hidden, builder, "fc_hidden", width, width);
    } else {
        linear_init(&head->join, builder, JOIN_NAMES, width, 2 * width);
    }
    builder_add_state(builder, &head->layer);
    builder_add_step(builder, &head->layer);
    head->attention_step = network->step_count;
    head->first_state = network->stateful_count;
    return head;
}

void draft_head_end(NetworkBuilder *builder, DraftHead *head) {
    if (!builder_ok(builder))
        return;
    Network *network = builder->network;
    head->attention = network->steps[head->attention_step];
    head->feed_forward = network->steps[head->attention_step + 1];
    head->logits = head_variant(builder, head->spec.model_head, head->spec.from_stream);
    network->steps[head->attention_step] = &head->layer;
    network->steps[head->attention_step + 1] = &head->guess.layer;
    /* The layers lie in the builder's memory, and nothing has run them yet. */
    for (uint32_t i = head->first_state; i < network->stateful_count; i++)
        stop_saving(builder, (Layer *)network->stateful[i]);
    network->draft_step_count = network->step_count - head->attention_step;
}
