/* The body of a request to the server, through its API's reader to a prompt and an empty reply. */
#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/programs/serve/api/reply.h"
#include "tests/fuzz/fuzz.h"

static void answer(const Api *api, const Request *request) {
    const offload_vocab *vocab = offload_model_vocab(standing_model());
    char *text = json_dumps(request->turn, JSON_COMPACT);
    offload_turn_options options = {.size = sizeof options, .request = text};
    offload_turn *turn = NULL;
    REQUIRE(text);
    offload_turn_create(vocab, &options, &turn);
    offload_turn_destroy(turn);
    free(text);

    Reply reply = {.api = api, .request = request, .vocab = vocab, .model = "model"};
    reply_begin(&reply);
    reply_add(&reply, &(ReplyPiece){PIECE_CALL, "{}", 2, "weather"});
    reply_end(&reply);
    REQUIRE(reply_is_sound(&reply));
    reply_release(&reply);
}

/* A byte that chooses the API, a NUL, and the body. */
void fuzz_api(Span input) {
    static const Api *const apis[] = {&chat_api, &completions_api, &messages_api, &responses_api};
    Span choice = take_part(&input);
    const Api *api = apis[choice.length ? (uint8_t)*choice.data % COUNT_OF(apis) : 0];
    RequestRules rules = {.tree_bytes = MIB,
                          .text_bytes = MIB,
                          .context = 256,
                          .vocab = offload_model_vocab(standing_model()),
                          .vocab_size = 256,
                          .sampling.size = sizeof rules.sampling};
    offload_model_get_sampling(standing_model(), &rules.sampling);
    Blob body = {0};
    Request request = {0};
    blob_add(&body, input.data, input.length);
    if (request_read(&request, api->read, &rules, &body)) {
        answer(api, &request);
    } else {
        json_t *error = api->error(&request.problem);
        REQUIRE(request.problem.kind != PROBLEM_NONE && error);
        json_decref(error);
    }
    request_clear(&request);
    blob_free(&body);
}
