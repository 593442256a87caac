/* pieces-driver MODEL cancels a prompt that goes through the model by layers, at one step after another, and
 * checks that the session goes on each time exactly as if nothing had happened. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/offload.h"

enum { CHUNK = 256, START = 70, TOKENS = START + 300, MAX_VOCAB = 1024 };

#define CHECK(condition) check(condition, #condition, __LINE__)

static void check(bool holds, const char *text, int line) {
    if (holds)
        return;
    fprintf(stderr, "line %d: %s (last error: %s)\n", line, text, offload_last_error());
    _Exit(1);
}

static bool count_down(void *polls_left) {
    return (*(int *)polls_left)-- == 0;
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    offload_model_options options = {.size = sizeof options,
                                     .device = "cpu",
                                     .no_profile = true,
                                     .chunk = CHUNK,
                                     .context = 512,
                                     .prefill_order = OFFLOAD_PREFILL_LAYERS};
    offload_model *model;
    offload_model_info info = {.size = sizeof info};
    CHECK(offload_model_open(argv[1], &options, &model) == OFFLOAD_OK);
    CHECK(offload_model_get_info(model, &info) == OFFLOAD_OK && info.vocab_size <= MAX_VOCAB);
    int polls_left = -1;
    offload_session_options watched = {.size = sizeof watched, .cancel = count_down, .user = &polls_left};
    offload_session *session;
    CHECK(offload_session_create(model, &watched, &session) == OFFLOAD_OK);
    int32_t tokens[TOKENS + 1];
    for (int i = 0; i <= TOKENS; i++)
        tokens[i] = 10 + i * i % 200;

    float expected[MAX_VOCAB];
    size_t logit_bytes = info.vocab_size * sizeof(float);
    CHECK(offload_session_prefill(session, tokens, START + 5) == OFFLOAD_OK);
    memcpy(expected, offload_session_logits(session), logit_bytes);
    int cancels = 0;
    for (int polls = 0;; polls += 1 + polls / 2) {
        CHECK(offload_session_truncate(session, 0) == OFFLOAD_OK);
        CHECK(offload_session_prefill(session, tokens, START) == OFFLOAD_OK);
        CHECK(offload_session_next_pass(session, TOKENS - START) == TOKENS - START);
        polls_left = polls;
        offload_status status = offload_session_prefill(session, tokens + START + 1, TOKENS - START);
        polls_left = -1;
        if (status == OFFLOAD_OK)
            break;
        cancels++;
        CHECK(status == OFFLOAD_CANCELLED && offload_session_length(session) == START);
        CHECK(offload_session_prefill(session, tokens + START, 5) == OFFLOAD_OK);
        CHECK(memcmp((const void *)offload_session_logits(session), (const void *)expected, logit_bytes) ==
              0);
    }
    CHECK(cancels > 5);
    offload_session_destroy(session);
    offload_model_close(model);
    return 0;
}
