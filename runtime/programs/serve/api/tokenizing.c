#include "runtime/programs/serve/api/tokenizing.h"

static void add_text(const offload_vocab *vocab, const int32_t *tokens, size_t count, unsigned flags,
                     Blob *text) {
    offload_text_stream *stream;
    if (offload_text_stream_create(vocab, OFFLOAD_TEXT_SHOW_CONTROL | flags, &stream) != OFFLOAD_OK) {
        text->failed = true;
        return;
    }
    size_t length;
    for (size_t i = 0; i < count; i++) {
        const char *piece = offload_text_stream_push(stream, tokens[i], &length);
        blob_add(text, piece, length);
    }
    const char *rest = offload_text_stream_flush(stream, &length);
    blob_add(text, rest, length);
    offload_text_stream_destroy(stream);
}

/* Frees the text. Returns NULL if it is not whole. */
static json_t *take_string(Blob *text) {
    json_t *string = text->failed ? NULL : lossy_string(text->data, text->length);
    blob_free(text);
    return string;
}

void tokenizing_add_prompt(const offload_vocab *vocab, const int32_t *tokens, size_t count, Blob *text) {
    add_text(vocab, tokens, count, OFFLOAD_TEXT_START, text);
}

json_t *tokenizing_prompt_string(const offload_vocab *vocab, const int32_t *tokens, size_t count) {
    int32_t *added;
    size_t added_count;
    if (offload_tokenize(vocab, "", 0, OFFLOAD_TOKENIZE_ADD_ENDS, &added, &added_count) != OFFLOAD_OK)
        return NULL;
    if (added_count > 0 && count > 0 && tokens[0] == added[0]) {
        tokens++;
        count--;
    }
    offload_free(added);
    Blob text = {0};
    tokenizing_add_prompt(vocab, tokens, count, &text);
    return take_string(&text);
}

/* A piece that is not valid UTF-8 is given as its bytes. */
static json_t *token_with_piece(const offload_vocab *vocab, int32_t token) {
    size_t length;
    const char *bytes = offload_token_bytes(vocab, token, &length);
    json_t *piece = json_stringn(bytes, length);
    return json_pack("{s:i,s:o}", "id", token, "piece", piece ? piece : byte_array(bytes, length));
}

void tokenizing_encode(Request *request, Reply *reply) {
    const json_t *body = request->body;
    const offload_vocab *vocab = request->rules->vocab;
    const json_t *content = required_field(request, body, "content", JSON_STRING);
    bool with_pieces = flag_field(request, body, "with_pieces");
    unsigned flags = 0;
    if (flag_field(request, body, "add_special"))
        flags |= OFFLOAD_TOKENIZE_ADD_ENDS;
    if (!field(request, body, "parse_special") || flag_field(request, body, "parse_special"))
        flags |= OFFLOAD_TOKENIZE_PARSE_CONTROL;
    if (json_string_length(content) > request->rules->text_bytes)
        problem_set(&request->problem, PROBLEM_TOO_LARGE,
                    "'content' has more than %zu bytes; raise --max-body", request->rules->text_bytes);
    if (request->problem.kind != PROBLEM_NONE)
        return;

    int32_t *tokens;
    size_t count;
    offload_status status = offload_tokenize(vocab, json_string_value(content), json_string_length(content),
                                             flags, &tokens, &count);
    if (!problem_check(&request->problem, status))
        return;
    blob_add_text(&reply->out, "{\"tokens\":[");
    for (size_t i = 0; i < count && !reply->out.failed; i++) {
        if (i > 0)
            blob_add_text(&reply->out, ",");
        blob_add_json(&reply->out,
                      with_pieces ? token_with_piece(vocab, tokens[i]) : json_integer(tokens[i]));
        reply_spill_if_long(reply);
    }
    blob_add_text(&reply->out, "]}");
    offload_free(tokens);
}

void tokenizing_decode(Request *request, Reply *reply) {
    const json_t *ids = required_field(request, request->body, "tokens", JSON_ARRAY);
    Blob tokens = {0};
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_t *id = json_array_get(ids, i);
        if (!request_is_token(request, id))
            REQUEST_REFUSE(request, "'tokens' must hold token ids, from 0 to %u",
                           request->rules->vocab_size - 1);
        int32_t token = (int32_t)json_integer_value(id);
        blob_add(&tokens, &token, sizeof token);
    }
    if (request->problem.kind == PROBLEM_NONE) {
        Blob text = {.failed = tokens.failed};
        add_text(request->rules->vocab, blob_tokens(&tokens), blob_token_count(&tokens), 0, &text);
        blob_add_json(&reply->out, json_pack("{s:o}", "content", take_string(&text)));
    }
    blob_free(&tokens);
}
