/* verify-driver MODEL DEVICE 1,2,3,...: takes two sessions through the tokens in verify passes whose drafts
 * go wrong at every place, and two more by plain decoding. It prints how far their logits ever part. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/session.h"

enum { SESSIONS = 2, MAX_TOKENS = 1024, LONGEST_DRAFT = 9 };

typedef struct {
    offload_session *drafting, *plain;
    const int32_t *tokens; /* the right ones, from the start of this pass */
    uint32_t right;        /* how many of the pass's are */
} Verified;

typedef struct {
    Verified sessions[SESSIONS];
    float *rows[SESSIONS][LONGEST_DRAFT]; /* the logits that the verify pass delivered */
    uint32_t vocab_size;
    size_t compared, different, rolled_back;
    float distance;
} DraftComparison;

static void require(bool condition) {
    if (condition)
        return;
    fprintf(stderr, "%s\n", offload_last_error());
    exit(1);
}

static bool judge(void *user, uint32_t index, uint32_t row) {
    DraftComparison *comparison = user;
    const Verified *session = &comparison->sessions[index];
    memcpy(comparison->rows[index][row], session->drafting->logits, comparison->vocab_size * sizeof(float));
    return row + 1 < session->right;
}

static void compare(DraftComparison *comparison, const float *actual, const float *expected) {
    comparison->compared++;
    if (memcmp((const void *)actual, (const void *)expected, comparison->vocab_size * sizeof(float)) != 0)
        comparison->different++;
    for (uint32_t i = 0; i < comparison->vocab_size; i++)
        comparison->distance = fmaxf(comparison->distance, fabsf(actual[i] - expected[i]));
}

static void verify_once(DraftComparison *comparison, const int32_t *tokens, uint64_t *random) {
    int32_t drafts[SESSIONS][LONGEST_DRAFT];
    SessionTokens parts[SESSIONS];
    for (uint32_t i = 0; i < SESSIONS; i++) {
        Verified *session = &comparison->sessions[i];
        uint32_t rows = 1 + random_below(random, LONGEST_DRAFT);
        session->tokens = tokens + session->drafting->length;
        session->right = 1 + random_below(random, rows);
        for (uint32_t row = 0; row < rows; row++)
            drafts[i][row] = row < session->right ? session->tokens[row] : tokens[row];
        parts[i] = (SessionTokens){.session = session->drafting, .tokens = drafts[i], .count = rows};
        comparison->rolled_back += rows - session->right;
    }
    require(sessions_advance(PASS_VERIFY, parts, SESSIONS, judge, comparison) == STATUS_OK);
    for (uint32_t i = 0; i < SESSIONS; i++) {
        const Verified *session = &comparison->sessions[i];
        for (uint32_t row = 0; row < session->right; row++) {
            require(offload_session_decode(session->plain, session->tokens[row]) == OFFLOAD_OK);
            compare(comparison, comparison->rows[i][row], offload_session_logits(session->plain));
        }
        require(session->drafting->length == session->plain->length);
        compare(comparison, offload_session_logits(session->drafting),
                offload_session_logits(session->plain));
    }
}

static offload_session *start_session(offload_model *model, const int32_t *tokens, size_t count) {
    offload_session *session;
    require(offload_session_create(model, NULL, &session) == OFFLOAD_OK);
    require(offload_session_prefill(session, tokens, count) == OFFLOAD_OK);
    return session;
}

int main(int argc, char **argv) {
    int32_t tokens[MAX_TOKENS] = {0};
    size_t count = 0;
    for (char *id = argc == 4 ? strtok(argv[3], ",") : NULL; id && count < MAX_TOKENS; id = strtok(NULL, ","))
        tokens[count++] = atoi(id);
    if (count < 4 * LONGEST_DRAFT) {
        fputs("usage: verify-driver MODEL DEVICE 1,2,3,...\n", stderr);
        return 2;
    }
    offload_model_options options = {.size = sizeof options,
                                     .sessions = 2 * SESSIONS,
                                     .device = argv[2],
                                     .no_profile = true,
                                     .chunk = 128,
                                     .context = 2 * SESSIONS * MAX_TOKENS};
    offload_model *model;
    require(offload_model_open(argv[1], &options, &model) == OFFLOAD_OK);
    DraftComparison comparison = {.vocab_size = model->network->vocab_size};
    float *logits = malloc((size_t)SESSIONS * LONGEST_DRAFT * comparison.vocab_size * sizeof *logits);
    require(logits != NULL);
    for (size_t i = 0; i < SESSIONS; i++) {
        size_t length = i == 0 ? 1 : count / 3;
        comparison.sessions[i].drafting = start_session(model, tokens, length);
        comparison.sessions[i].plain = start_session(model, tokens, length);
        for (size_t row = 0; row < LONGEST_DRAFT; row++)
            comparison.rows[i][row] = logits + (i * LONGEST_DRAFT + row) * comparison.vocab_size;
    }
    uint64_t random = 1;
    while (max_u64(comparison.sessions[0].plain->length, comparison.sessions[1].plain->length) +
               LONGEST_DRAFT <=
           count)
        verify_once(&comparison, tokens, &random);
    printf("{\"compared\": %zu, \"different\": %zu, \"rolled_back\": %zu, \"distance\": %g}\n",
           comparison.compared, comparison.different, comparison.rolled_back, comparison.distance);
    for (size_t i = 0; i < SESSIONS; i++) {
        offload_session_destroy(comparison.sessions[i].drafting);
        offload_session_destroy(comparison.sessions[i].plain);
    }
    free(logits);
    offload_model_close(model);
    return 0;
}
