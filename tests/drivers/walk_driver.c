/* walk-driver MODEL takes a session on a random walk of prompts, cancelled prompts, truncations, restores and
 * batched steps. Wherever it stands, it must predict what a fresh session does for the same tokens. It prints
 * how often each move was made. The model should be dense, so that rounding cannot change a route. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/offload.h"

enum { CONTEXT = 1024, CHUNK = 450, MOVES = 90, VOCAB = 300 };

typedef struct {
    offload_session *session, *fresh, *companion;
    int32_t tokens[CONTEXT];
    uint64_t random;
    int polls_left; /* until a cancel; negative for never */
    int cancels, truncations, refusals, restores;
} Walk;

static void require(bool holds, const char *what) {
    if (holds)
        return;
    fprintf(stderr, "%s (last error: %s)\n", what, offload_last_error());
    _Exit(1);
}

static bool count_down(void *user) {
    return ((Walk *)user)->polls_left-- == 0;
}

static size_t length_of(const Walk *walk) {
    return offload_session_length(walk->session);
}

/* Short ones are as likely as long ones. */
static size_t random_length(Walk *walk, size_t most) {
    return min_u64(1 + random_below(&walk->random, random_below(&walk->random, 2) ? 40 : CHUNK), most);
}

static void extend(Walk *walk, bool cancel) {
    size_t length = length_of(walk), count = random_length(walk, CONTEXT - 1 - length);
    for (size_t i = length; i < length + count; i++)
        walk->tokens[i] = (int32_t)random_below(&walk->random, VOCAB);
    walk->polls_left = cancel ? 3 + (int)random_below(&walk->random, 3) : -1;
    offload_status status = offload_session_prefill(walk->session, walk->tokens + length, count);
    walk->polls_left = -1;
    require(status == (cancel ? OFFLOAD_CANCELLED : OFFLOAD_OK), "a prompt ended wrongly");
    require(length_of(walk) == (cancel ? length : length + count), "the length is wrong");
    walk->cancels += cancel;
}

static void go_back(Walk *walk) {
    size_t wanted = length_of(walk) - random_length(walk, length_of(walk));
    size_t kept = offload_session_can_keep(walk->session, wanted);
    if (kept < wanted)
        require(offload_session_truncate(walk->session, wanted) == OFFLOAD_UNSUPPORTED,
                "it went back too far");
    require(offload_session_truncate(walk->session, kept) == OFFLOAD_OK, "it could not go back");
    walk->truncations += kept > 0;
    walk->refusals += kept < wanted;
}

static void wander_and_restore(Walk *walk) {
    size_t size = offload_session_state_size(walk->session);
    void *state = malloc(size);
    require(state && offload_session_save(walk->session, state, size) == OFFLOAD_OK, "saving failed");
    extend(walk, false);
    require(offload_session_restore(walk->session, state, size) == OFFLOAD_OK, "restoring failed");
    free(state);
    walk->restores++;
}

static void step_and_compare(Walk *walk) {
    int32_t token = walk->tokens[length_of(walk)] = (int32_t)random_below(&walk->random, VOCAB);
    offload_session *batch[] = {walk->companion, walk->session};
    require(offload_session_decode_batch(batch, (int32_t[]){VOCAB - token, token}, 2) == OFFLOAD_OK &&
                offload_session_truncate(walk->fresh, 0) == OFFLOAD_OK &&
                offload_session_prefill(walk->fresh, walk->tokens, length_of(walk)) == OFFLOAD_OK,
            "a step failed");
    for (size_t i = 0; i < VOCAB; i++)
        require(fabsf(offload_session_logits(walk->session)[i] - offload_session_logits(walk->fresh)[i]) <
                    1e-3f,
                "the logits differ from a fresh session's");
}

static void move(Walk *walk) {
    uint32_t choice = length_of(walk) + 2 > CONTEXT ? 0 : random_below(&walk->random, 7);
    if (choice < 2)
        go_back(walk);
    else if (choice == 2)
        wander_and_restore(walk);
    else
        extend(walk, choice < 5);
    if (length_of(walk) < CONTEXT && random_below(&walk->random, 2))
        step_and_compare(walk);
}

int main(int argc, char **argv) {
    if (argc != 2)
        return 2;
    static Walk walk = {.random = 1, .polls_left = -1};
    offload_model_options options = {.size = sizeof options,
                                     .context = 3 * CONTEXT,
                                     .chunk = CHUNK,
                                     .threads = 1,
                                     .device = "cpu",
                                     .kv_type = OFFLOAD_KV_F32,
                                     .no_profile = true,
                                     .sessions = 3};
    offload_session_options watch = {.size = sizeof watch, .cancel = count_down, .user = &walk};
    offload_model *model;
    require(offload_model_open(argv[1], &options, &model) == OFFLOAD_OK &&
                offload_session_create(model, &watch, &walk.session) == OFFLOAD_OK &&
                offload_session_create(model, NULL, &walk.fresh) == OFFLOAD_OK &&
                offload_session_create(model, NULL, &walk.companion) == OFFLOAD_OK,
            "opening failed");
    for (int i = 0; i < MOVES; i++)
        move(&walk);
    printf("%d %d %d %d\n", walk.cancels, walk.truncations, walk.refusals, walk.restores);
    offload_session_destroy(walk.session);
    offload_session_destroy(walk.fresh);
    offload_session_destroy(walk.companion);
    offload_model_close(model);
    return 0;
}
