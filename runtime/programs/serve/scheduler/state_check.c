/* The last token's logits are computed twice: from the stored keys and values, and after the tokens before it
 * have been computed again. The results agree if the model that stored them is this one. */
#include "runtime/programs/serve/scheduler/state_check.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/programs/common/console.h"

enum { RECOMPUTED_TOKENS = 32 };
/* The largest difference, as a share of the logits' spread. Rounding may exceed it in a quantised model,
 * which then only costs time. */
#define TOLERANCE 0.02

static const float *compute_again(const Conversation *conversation, const int32_t *tokens, size_t count,
                                  size_t last) {
    size_t from = count > last ? count - last : 0;
    if (offload_session_truncate(conversation->session, from) != OFFLOAD_OK ||
        offload_session_prefill(conversation->session, tokens + from, count - from) != OFFLOAD_OK)
        return NULL;
    return offload_session_logits(conversation->session);
}

static double relative_distance(const float *stored, const float *fresh, size_t count) {
    double mean = 0;
    for (size_t i = 0; i < count; i++)
        mean += fresh[i] / (double)count;
    double error = 0;
    double spread = 0;
    for (size_t i = 0; i < count; i++) {
        error += pow(stored[i] - fresh[i], 2);
        spread += pow(fresh[i] - mean, 2);
    }
    return sqrt(error / spread);
}

bool state_is_this_models(const Conversation *conversation, const int32_t *tokens, size_t count) {
    size_t vocab_size = conversation->engine->info.vocab_size;
    const float *logits = compute_again(conversation, tokens, count, 1);
    float *stored = logits ? malloc(vocab_size * sizeof *stored) : NULL;
    if (!stored)
        return false;
    memcpy(stored, logits, vocab_size * sizeof *stored);
    logits = compute_again(conversation, tokens, count, RECOMPUTED_TOKENS);
    double distance = logits ? relative_distance(stored, logits, vocab_size) : 0;
    free(stored);
    if (!logits)
        return false;
    if (distance <= TOLERANCE)
        return true;
    console_say("request %lu: a saved state of version 1 is %.1f%% off, and may be another model's; "
                "computing it again",
                conversation->job->number, 100 * distance);
    return false;
}
