/* Tokenizer files, chat templates, replies with tool calls, and requests with schemas. */
#include <stdlib.h>

#include "tests/fuzz/fuzz.h"

enum { FIXED_TIME = 1700000000, SAMPLED_TOKENS = 48 };

static bool is_utf8(const char *text, size_t length) {
    json_t *string = json_stringn(text, length);
    json_decref(string);
    return string != NULL;
}

static void encode_and_decode(const offload_vocab *vocab, Span text, unsigned flags) {
    int32_t *tokens;
    size_t count, length;
    offload_text_stream *stream;
    if (offload_tokenize(vocab, text.data, text.length, flags, &tokens, &count) != OFFLOAD_OK)
        return;
    REQUIRE(offload_text_stream_create(vocab, flags, &stream) == OFFLOAD_OK);
    for (size_t i = 0; i < count; i++) {
        const char *piece = offload_text_stream_push(stream, tokens[i], &length);
        REQUIRE(is_utf8(piece, length));
    }
    offload_text_stream_destroy(stream);
    offload_free(tokens);
}

/* A text; then a GGUF, or tokenizer_config.json with tokenizer.json or tiktoken.model. */
void fuzz_tokenizer(Span input) {
    Span text = take_part(&input);
    const char *path = scratch_folder();
    scratch_clear();
    if (input.length > 0 && *input.data == 'G') {
        path = scratch_file("vocabulary.gguf", input, 0);
    } else {
        scratch_file("tokenizer_config.json", take_part(&input), 0);
        scratch_file(input.length > 0 && *input.data == '{' ? "tokenizer.json" : "tiktoken.model", input, 0);
    }
    offload_vocab *vocab;
    if (offload_vocab_open(path, &vocab) != OFFLOAD_OK)
        return;
    encode_and_decode(vocab, text, 0);
    encode_and_decode(vocab, text, OFFLOAD_TOKENIZE_ADD_ENDS | OFFLOAD_TOKENIZE_PARSE_CONTROL);
    offload_vocab_close(vocab);
}

/* A template and its variables. */
void fuzz_jinja(Span input) {
    char *source = take_text(&input), *variables = take_text(&input);
    offload_chat chat = {sizeof chat, variables, source};
    int32_t *tokens;
    size_t count;
    if (offload_tokenize_chat(offload_model_vocab(standing_model()), &chat, &tokens, &count) == OFFLOAD_OK)
        offload_free(tokens);
    free(variables);
    free(source);
}

/* From a template, which chooses the dialect, and a request. NULL if they are refused. */
static offload_turn *take_turn(Span *input) {
    char *source = take_text(input), *request = take_text(input);
    offload_turn_options options = {sizeof options, request, *source ? source : NULL, FIXED_TIME};
    offload_turn *turn = NULL;
    offload_turn_create(offload_model_vocab(standing_model()), &options, &turn);
    free(source);
    free(request);
    return turn;
}

/* True once the reply is over. */
static bool check_events(offload_turn *turn) {
    offload_event event = {.size = sizeof event};
    bool over = false;
    while (offload_turn_next_event(turn, &event)) {
        REQUIRE(!over && is_utf8(event.text, event.length));
        if (event.kind == OFFLOAD_EVENT_TOOL_CALL)
            REQUIRE(event.name && event.text[strspn(event.text, " \t\r\n")] == '{');
        over = event.kind == OFFLOAD_EVENT_END || event.kind == OFFLOAD_EVENT_STOP;
    }
    return over;
}

/* A template, a request and the model's reply. */
void fuzz_reply(Span input) {
    offload_turn *turn = take_turn(&input);
    int32_t *tokens;
    size_t count;
    if (!turn)
        return;
    REQUIRE(offload_tokenize(offload_model_vocab(standing_model()), input.data, input.length,
                             OFFLOAD_TOKENIZE_PARSE_CONTROL, &tokens, &count) == OFFLOAD_OK);
    bool over = false;
    for (size_t i = 0; i < count && !over; i++)
        over = offload_turn_push(turn, tokens[i]) != OFFLOAD_OK || check_events(turn);
    if (!over && offload_turn_flush(turn) == OFFLOAD_OK)
        check_events(turn);
    offload_free(tokens);
    offload_turn_destroy(turn);
}

/* A template and a request, whose reply is sampled from equal logits under the request's constraint. */
void fuzz_schema(Span input) {
    offload_model_info info = {.size = sizeof info};
    offload_sampling sampling = {
        .size = sizeof sampling, .temperature = 1, .top_p = 1, .repeat_penalty = 1, .seed = input.length};
    offload_sampler *sampler;
    offload_turn *turn = take_turn(&input);
    if (!turn)
        return;
    offload_model_get_info(standing_model(), &info);
    float *logits = calloc(info.vocab_size, sizeof *logits);
    REQUIRE(logits && offload_sampler_create(standing_model(), &sampling, &sampler) == OFFLOAD_OK);
    bool over = offload_sampler_constrain(sampler, turn, SAMPLED_TOKENS) != OFFLOAD_OK;
    for (int i = 0; i < SAMPLED_TOKENS && !over; i++) {
        int32_t token = offload_sampler_sample(sampler, logits);
        REQUIRE(token >= 0 && (uint32_t)token < info.vocab_size);
        over = offload_turn_push(turn, token) != OFFLOAD_OK || check_events(turn);
    }
    offload_sampler_destroy(sampler);
    offload_turn_destroy(turn);
    free(logits);
}
