/* Decodes sessions of different lengths one by one, and again in one batch, and counts the rows that differ.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/offload.h"

enum { SESSIONS = 11, STEPS = 3, MAX_TOKENS = 1024 };

static void require(offload_status status) {
    if (status == OFFLOAD_OK)
        return;
    fprintf(stderr, "%s\n", offload_last_error());
    exit(1);
}

int main(int argc, char **argv) {
    int32_t tokens[MAX_TOKENS];
    size_t count = 0;
    for (char *id = argc == 3 ? strtok(argv[2], ",") : NULL; id && count < MAX_TOKENS; id = strtok(NULL, ","))
        tokens[count++] = atoi(id);
    if (count < SESSIONS + STEPS) {
        fputs("usage: batch-driver MODEL 1,2,3,...\n", stderr);
        return 2;
    }
    offload_model_options options = {.size = sizeof options,
                                     .sessions = 2 * SESSIONS,
                                     .device = "cpu",
                                     .no_profile = true,
                                     .context = 2 * SESSIONS * MAX_TOKENS};
    offload_model *model;
    offload_model_info info = {.size = sizeof info};
    require(offload_model_open(argv[1], &options, &model));
    require(offload_model_get_info(model, &info));

    offload_session *alone[SESSIONS];
    offload_session *together[SESSIONS];
    for (size_t i = 0; i < SESSIONS; i++) {
        size_t length = (count - STEPS) / (i * i + 1) + (i > 0);
        require(offload_session_create(model, NULL, &alone[i]));
        require(offload_session_create(model, NULL, &together[i]));
        require(offload_session_prefill(alone[i], tokens, length));
        require(offload_session_prefill(together[i], tokens, length));
    }
    size_t different = 0;
    for (size_t step = 0; step < STEPS; step++) {
        require(offload_session_decode_batch(together, tokens + step, SESSIONS));
        for (size_t i = 0; i < SESSIONS; i++) {
            require(offload_session_decode(alone[i], tokens[step + i]));
            const void *single = offload_session_logits(alone[i]);
            if (memcmp(single, offload_session_logits(together[i]), info.vocab_size * sizeof(float)) != 0)
                different++;
        }
    }
    printf("{\"compared\": %d, \"different\": %zu}\n", SESSIONS * STEPS, different);
    for (size_t i = 0; i < SESSIONS; i++) {
        offload_session_destroy(alone[i]);
        offload_session_destroy(together[i]);
    }
    offload_model_close(model);
    return 0;
}
