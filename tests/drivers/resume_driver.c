/* resume-driver MODEL BAD_TOKEN checks that a model goes on exactly where it stood:
 * after a cancel, a failure, a restore and a checkpoint. BAD_TOKEN must fail a pass half way. It prints the
 * first check that fails. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/offload.h"

/* A chunk is no whole number of anything that a layer groups tokens by. */
enum { CHUNK = 11, MIDDLE = 2 * CHUNK, TOKENS = 3 * CHUNK, MAX_VOCAB = 1024, FIRST_TOKEN = 10 };

#define CHECK(condition) check(condition, #condition, __LINE__)

static void check(bool holds, const char *text, int line) {
    if (holds)
        return;
    fprintf(stderr, "line %d: %s (last error: %s)\n", line, text, offload_last_error());
    _Exit(1);
}

typedef struct {
    offload_session *session, *other;
    int32_t tokens[TOKENS + 1];
    float expected[MAX_VOCAB]; /* after TOKENS */
    size_t vocab_size;
    bool forgets;
    int polls_left; /* until a cancel; negative for never */
} ResumeRig;

static bool count_down(void *user) {
    return ((ResumeRig *)user)->polls_left-- == 0;
}

static void start_over(offload_session *session, const int32_t *tokens, size_t count) {
    CHECK(offload_session_truncate(session, 0) == OFFLOAD_OK);
    CHECK(offload_session_prefill(session, tokens, count) == OFFLOAD_OK);
}

static bool finishes_as_expected(const ResumeRig *rig, offload_session *session) {
    size_t length = offload_session_length(session);
    CHECK(offload_session_prefill(session, rig->tokens + length, TOKENS - length) == OFFLOAD_OK);
    return memcmp(offload_session_logits(session), rig->expected, rig->vocab_size * sizeof(float)) == 0;
}

/* The cancelled chunk has other tokens than the one that takes its place. */
static void cancel_at_every_stage(ResumeRig *rig, size_t length) {
    offload_status status = OFFLOAD_CANCELLED;
    int polls = 0;
    for (; status == OFFLOAD_CANCELLED; polls += 1 + polls / 4) {
        CHECK(offload_session_truncate(rig->session, 0) == OFFLOAD_OK);
        CHECK(length == 0 || offload_session_prefill(rig->session, rig->tokens, length) == OFFLOAD_OK);
        rig->polls_left = polls;
        status = offload_session_prefill(rig->session, rig->tokens + 3, CHUNK - polls % 3);
        rig->polls_left = -1;
        CHECK(status == OFFLOAD_OK ||
              (offload_session_length(rig->session) == length && finishes_as_expected(rig, rig->session)));
    }
    CHECK(status == OFFLOAD_OK && polls > 8);
}

static void fail_half_way(const ResumeRig *rig, int32_t bad_token) {
    int32_t tokens[TOKENS];
    memcpy(tokens, rig->tokens, sizeof tokens);
    tokens[MIDDLE + 5] = bad_token;
    CHECK(offload_session_truncate(rig->session, 0) == OFFLOAD_OK);
    CHECK(offload_session_prefill(rig->session, tokens, TOKENS) == OFFLOAD_DAMAGED);
    CHECK(offload_session_decode(rig->session, bad_token) == OFFLOAD_DAMAGED);
    CHECK(offload_session_length(rig->session) == MIDDLE);
    CHECK(offload_session_can_keep(rig->session, MIDDLE - 1) == (rig->forgets ? 0 : MIDDLE - 1));
    CHECK(!rig->forgets || offload_session_truncate(rig->session, CHUNK) == OFFLOAD_UNSUPPORTED);
}

/* The session stands at MIDDLE. */
static void save_and_restore(const ResumeRig *rig) {
    size_t size = offload_session_state_size(rig->session);
    void *state = malloc(size);
    CHECK(state && offload_session_save(rig->session, state, size) == OFFLOAD_OK);
    CHECK(finishes_as_expected(rig, rig->session));
    CHECK(offload_session_restore(rig->other, state, size) == OFFLOAD_OK);
    CHECK(finishes_as_expected(rig, rig->other));
    /* Over another sequence of the same length. */
    start_over(rig->other, rig->tokens + 1, MIDDLE);
    CHECK(offload_session_restore(rig->other, state, size) == OFFLOAD_OK);
    CHECK(finishes_as_expected(rig, rig->other));
    free(state);
}

static bool write_file(void *file, const void *bytes, size_t size) {
    return fwrite(bytes, 1, size, file) == size;
}

static bool read_file(void *file, void *bytes, size_t size) {
    return fread(bytes, 1, size, file) == size;
}

static void return_to_a_checkpoint(const ResumeRig *rig) {
    FILE *file = tmpfile();
    start_over(rig->session, rig->tokens, CHUNK);
    CHECK(file && offload_session_write_checkpoint(rig->session, write_file, file) == OFFLOAD_OK);
    CHECK(offload_session_prefill(rig->session, rig->tokens + 2, MIDDLE) == OFFLOAD_OK);
    CHECK(fseek(file, 0, SEEK_SET) == 0);
    CHECK(offload_session_read_checkpoint(rig->session, read_file, file) == OFFLOAD_OK);
    CHECK(finishes_as_expected(rig, rig->session));
    fclose(file);
}

/* Where the model allows it, the session holds more than is written, and takes a token after each step. */
static void write_in_steps(const ResumeRig *rig) {
    FILE *file = tmpfile();
    offload_state_writer *writer;
    start_over(rig->session, rig->tokens, MIDDLE);
    size_t length = rig->forgets ? MIDDLE : CHUNK;
    CHECK(!rig->forgets || offload_state_writer_create(rig->session, CHUNK, &writer) == OFFLOAD_UNSUPPORTED);
    CHECK(file && offload_state_writer_create(rig->session, length, &writer) == OFFLOAD_OK);
    for (bool done = false; !done;) {
        CHECK(offload_state_writer_step(writer, write_file, file, &done) == OFFLOAD_OK);
        CHECK(rig->forgets || offload_session_decode(rig->session, FIRST_TOKEN) == OFFLOAD_OK);
    }
    CHECK(ftell(file) == (long)offload_state_writer_size(writer) && fseek(file, 0, SEEK_SET) == 0);
    offload_state_writer_destroy(writer);
    CHECK(offload_session_read(rig->other, read_file, file) == OFFLOAD_OK);
    CHECK(offload_session_length(rig->other) == length && finishes_as_expected(rig, rig->other));
    fclose(file);

    CHECK(offload_state_writer_create_checkpoint(rig->session, &writer) == OFFLOAD_OK);
    CHECK(offload_state_writer_size(writer) == offload_session_checkpoint_size(rig->session));
    CHECK(offload_session_truncate(rig->session, 0) == OFFLOAD_OK);
    CHECK(offload_state_writer_step(writer, write_file, NULL, &(bool){false}) == OFFLOAD_INVALID);
    offload_state_writer_destroy(writer);
}

static void decode_in_a_batch(const ResumeRig *rig) {
    offload_session *sessions[] = {rig->other, rig->session};
    start_over(rig->other, rig->tokens + 4, 1);
    start_over(rig->session, rig->tokens, MIDDLE);
    for (size_t i = MIDDLE; i < TOKENS; i++)
        CHECK(offload_session_decode_batch(sessions, (int32_t[]){rig->tokens[i - MIDDLE], rig->tokens[i]},
                                           2) == OFFLOAD_OK);
    for (size_t i = 0; i < rig->vocab_size; i++)
        CHECK(fabsf(offload_session_logits(rig->session)[i] - rig->expected[i]) < 1e-3f);
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    static ResumeRig rig = {.polls_left = -1};
    for (int32_t i = 0; i <= TOKENS; i++)
        rig.tokens[i] = FIRST_TOKEN + i * i * 7 % 251;
    offload_model_options options = {.size = sizeof options,
                                     .cache_slots = 5,
                                     .context = 64,
                                     .chunk = CHUNK,
                                     .threads = 1,
                                     .kv_type = OFFLOAD_KV_F32,
                                     .no_profile = true,
                                     .sessions = 2};
    offload_session_options watch = {.size = sizeof watch, .cancel = count_down, .user = &rig};
    offload_model_info info = {.size = sizeof info};
    offload_model *model;
    CHECK(offload_model_open(argv[1], &options, &model) == OFFLOAD_OK);
    CHECK(offload_model_get_info(model, &info) == OFFLOAD_OK && info.vocab_size <= MAX_VOCAB);
    CHECK(offload_session_create(model, &watch, &rig.session) == OFFLOAD_OK);
    CHECK(offload_session_create(model, NULL, &rig.other) == OFFLOAD_OK);
    start_over(rig.session, rig.tokens, TOKENS);
    rig.forgets = info.forgets;
    rig.vocab_size = info.vocab_size;
    memcpy(rig.expected, offload_session_logits(rig.session), rig.vocab_size * sizeof(float));

    cancel_at_every_stage(&rig, 0);
    cancel_at_every_stage(&rig, CHUNK);
    fail_half_way(&rig, (int32_t)strtol(argv[2], NULL, 10));
    save_and_restore(&rig);
    return_to_a_checkpoint(&rig);
    write_in_steps(&rig);
    decode_in_a_batch(&rig);
    offload_session_destroy(rig.session);
    offload_session_destroy(rig.other);
    offload_model_close(model);
    return 0;
}
