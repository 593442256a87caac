/* The body of a request to the server, through its API's reader to a prompt and an empty reply. */
#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/programs/serve/api/body.h"
#include "runtime/programs/serve/api/prompt_list.h"
#include "runtime/programs/serve/api/tokenizing.h"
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

    PromptList prompts = {0};
    Problem problem = {0};
    bool plain = request->prompts && prompt_list_fill(&prompts, request, &problem);
    PlainPrompt prompt =
        plain ? prompt_list_get(&prompts, request->prompt_count - 1) : (PlainPrompt){.text = ""};
    Reply reply = {.api = api,
                   .request = request,
                   .vocab = vocab,
                   .model = "model",
                   .prompt = prompt.tokens,
                   .outcome.prompt_tokens = prompt.count};
    reply_begin(&reply);
    if (request->echo)
        reply_echo(&reply, prompt.text, prompt.length);
    for (size_t i = 0; request->logprobs && i < prompt.count; i++) {
        TokenValue entry = {.token = prompt.tokens[i]};
        reply_add(&reply,
                  &(ReplyPiece){.kind = PIECE_LOGPROBS, .data = (char *)&entry, .length = sizeof entry});
    }
    reply_add(&reply, &(ReplyPiece){.kind = PIECE_CALL, .data = "{}", .length = 2, .name = "weather"});
    reply_end(&reply);
    if (!reply_is_last_choice(&reply)) {
        reply_next_choice(&reply, prompt.tokens, prompt.count);
        reply_end(&reply);
    }
    REQUIRE(reply_is_sound(&reply));
    reply_release(&reply);
    prompt_list_free(&prompts);
}

static void answer_tokenizing(TokenizingRoute *route, const RequestRules *rules, const Blob *body) {
    Request request = {.rules = rules};
    Reply reply = {.request = &request};
    request.body = body_parse(body->data, body->length, rules->tree_bytes, &request.problem);
    if (request.body)
        route(&request, &reply);
    REQUIRE(reply_is_sound(&reply));
    json_decref(request.body);
    reply_release(&reply);
}

/* A digit that chooses the API, a NUL, and the body. */
void fuzz_api(Span input) {
    static const Api *const apis[] = {&chat_api, &completions_api, &messages_api, &responses_api,
                                      &llama_cpp_api};
    Span choice = take_part(&input);
    const Api *api = apis[choice.length ? (uint8_t)(*choice.data - '0') % COUNT_OF(apis) : 0];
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
    if (api == &llama_cpp_api) {
        answer_tokenizing(tokenizing_encode, &rules, &body);
        answer_tokenizing(tokenizing_decode, &rules, &body);
    }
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
