/* head-driver MODEL HEAD|- DEVICE 1,2,3,... [restored]: writes the logits of the MTP head's guesses to the
 * standard output, as float32.
 *
 * The first third of the tokens is the prompt. After it, and after each later pass, the head is given the
 * next three tokens in turn as if it had guessed them. The later passes take one token and two by turns, and
 * those of two also verify a wrong draft. With "restored", the prompt is saved and read back first. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/sampling/head_draft.h"

enum { MAX_TOKENS = 1024, CHUNK = 16 };

static void require(bool condition) {
    if (condition)
        return;
    fprintf(stderr, "%s\n", offload_last_error());
    exit(1);
}

static bool keep_two_rows(void *user, uint32_t session, uint32_t row) {
    (void)user;
    (void)session;
    return row == 0;
}

static void write_guesses(offload_session *session, const int32_t *next) {
    for (uint32_t count = 1; count <= MOST_PREDICTED_TOKENS; count++) {
        SessionTokens part = {.session = session, .tokens = next, .count = count};
        require(sessions_predict(&part, 1) == STATUS_OK);
        fwrite(session->logits, sizeof(float), session->model->network->vocab_size, stdout);
    }
}

static void save_and_restore(offload_session *session) {
    size_t size = offload_session_state_size(session);
    void *state = malloc(size);
    require(state && offload_session_save(session, state, size) == OFFLOAD_OK);
    require(offload_session_truncate(session, 0) == OFFLOAD_OK);
    require(offload_session_restore(session, state, size) == OFFLOAD_OK);
    free(state);
}

int main(int argc, char **argv) {
    if (argc < 5) {
        fputs("usage: head-driver MODEL HEAD|- DEVICE 1,2,3,... [restored]\n", stderr);
        return 2;
    }
    int32_t tokens[MAX_TOKENS] = {0};
    size_t count = 0;
    for (char *id = strtok(argv[4], ","); id && count < MAX_TOKENS; id = strtok(NULL, ","))
        tokens[count++] = atoi(id);
    offload_model_options options = {.size = sizeof options,
                                     .draft_head = strcmp(argv[2], "-") == 0 ? NULL : argv[2],
                                     .device = argv[3],
                                     .no_profile = true,
                                     .kv_type = OFFLOAD_KV_F32,
                                     .cache_slots = 12,
                                     .chunk = CHUNK,
                                     .context = MAX_TOKENS};
    offload_model *model;
    offload_session *session;
    require(offload_model_open(argv[1], &options, &model) == OFFLOAD_OK);
    require(head_can_draft(model));
    require(offload_session_create(model, NULL, &session) == OFFLOAD_OK);
    require(offload_session_prefill(session, tokens, count / 3 - 1) == OFFLOAD_OK);
    if (argc > 5)
        save_and_restore(session);
    require(offload_session_prefill(session, tokens + session->length, 1) == OFFLOAD_OK);

    for (bool verifies = false; session->length + MOST_PREDICTED_TOKENS <= count; verifies = !verifies) {
        const int32_t *next = tokens + session->length;
        write_guesses(session, next);
        SessionTokens part = {.session = session, .tokens = (int32_t[]){next[0], next[1], 7, 8}, .count = 4};
        if (verifies)
            require(sessions_advance(PASS_VERIFY, &part, 1, keep_two_rows, NULL) == STATUS_OK);
        else
            require(offload_session_decode(session, next[0]) == OFFLOAD_OK);
    }
    offload_session_destroy(session);
    offload_model_close(model);
    return 0;
}
