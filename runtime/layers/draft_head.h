/* A head for multi-token prediction (MTP): one more layer, which guesses the token after next from the newest
 * token and the model's hidden state before it. It changes no answer, since every guess is verified.
 *
 * The head attends to the whole sequence, so every pass ends by adding its kept rows to the head's KV cache.
 * That needs only the head's attention. A draft pass runs the whole head, on the newest token and the guesses
 * so far. The head's own outputs stand in for the hidden states that the model has not computed yet. */
#ifndef RUNTIME_LAYERS_DRAFT_HEAD_H
#define RUNTIME_LAYERS_DRAFT_HEAD_H

#include "runtime/layers/head.h"
#include "runtime/layers/norm.h"

/* A head is trained to guess one token. Each further guess builds on the last, and is worse. */
enum { MOST_PREDICTED_TOKENS = 3 };

typedef struct {
    uint32_t width;        /* of one stream; the head treats several alike */
    uint32_t stream_width; /* of the head's own streams, which may be fewer than the model's */
    float norm_epsilon, norm_offset;
    const Layer *embedding;
    const Head *model_head;
    /* These turn the model's stream, and the head's, into a hidden state. NULL leaves a stream as it is. */
    const Layer *model_hidden, *own_hidden;
    const Layer *from_stream; /* turns the head's stream into the input of the model's output matrix */
} DraftHeadSpec;

typedef struct DraftHead DraftHead;

/* Call these two around adding the head's layer, which must be two steps: attention, and then a feed-forward
 * layer. The model's own steps must all have been added, and the builder's layer is the head's. */
DraftHead *draft_head_begin(NetworkBuilder *builder, const DraftHeadSpec *spec);
void draft_head_end(NetworkBuilder *builder, DraftHead *head);

static inline bool network_has_draft_head(const Network *network) {
    return network->draft_step_count > 0;
}

#endif
