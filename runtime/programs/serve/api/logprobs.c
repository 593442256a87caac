#include "runtime/programs/serve/api/logprobs.h"

#include <math.h>
#include <string.h>

/* JSON has no infinity, so an impossible token gets this value, as it does from OpenAI. */
#define LEAST_LOGPROB (-9999.0f)

enum { TOKENS_COLUMN, VALUES_COLUMN, TOP_COLUMN, OFFSETS_COLUMN };

static size_t entry_count(const ReplyPiece *piece) {
    return piece->length / sizeof(TokenValue);
}

static TokenValue entry_at(const ReplyPiece *piece, size_t index) {
    TokenValue entry;
    memcpy(&entry, piece->data + index * sizeof entry, sizeof entry);
    entry.value = fmaxf(entry.value, LEAST_LOGPROB);
    return entry;
}

static json_t *token_text(const Reply *reply, int32_t token) {
    size_t length;
    const char *bytes = offload_token_bytes(reply->vocab, token, &length);
    return lossy_string(bytes, length);
}

static void add_to_column(Reply *reply, size_t index, json_t *value) {
    Blob *column = &reply->logprobs[index];
    if (column->length > 0)
        blob_add_text(column, ",");
    if (column->length > SPILL_BYTES && !reply->request->stream)
        spill(column, &reply->earlier_logprobs[index]);
    blob_add_json(column, value);
}

void logprobs_write_column(Reply *reply, size_t index) {
    Blob *column = &reply->logprobs[index];
    blob_add_text(&reply->out, "[");
    if (reply->earlier_logprobs[index])
        spill_with(&reply->out, reply->earlier_logprobs[index], &reply->earlier_out);
    blob_add(&reply->out, column->data, column->length);
    blob_add_text(&reply->out, "]");
    column->length = 0;
}

/* ---- An object for each token ---- */

static json_t *token_object(const Reply *reply, TokenValue entry, bool with_id) {
    size_t length;
    const char *bytes = offload_token_bytes(reply->vocab, entry.token, &length);
    return json_pack("{s:o*,s:o,s:f,s:o}", "id", with_id ? json_integer(entry.token) : NULL, "token",
                     lossy_string(bytes, length), "logprob", entry.value, "bytes", byte_array(bytes, length));
}

static void add_object(Reply *reply, const ReplyPiece *piece, bool with_ids) {
    json_t *object = token_object(reply, entry_at(piece, 0), with_ids);
    json_t *top = json_array();
    for (size_t i = 1; i < entry_count(piece); i++)
        json_array_append_new(top, token_object(reply, entry_at(piece, i), with_ids));
    json_object_set_new(object, "top_logprobs", top);
    add_to_column(reply, 0, object);
}

void logprobs_add_chat(Reply *reply, const ReplyPiece *piece) {
    add_object(reply, piece, false);
}

void logprobs_add_llama_cpp(Reply *reply, const ReplyPiece *piece) {
    add_object(reply, piece, true);
}

/* ---- The four arrays of /v1/completions ---- */

static size_t character_count(const char *text, size_t length) {
    size_t count = 0;
    for (size_t i = 0; i < length; i++) {
        bool continues_character = (text[i] & 0xc0) == 0x80;
        if (!continues_character)
            count++;
    }
    return count;
}

/* Moves the offsets past one token of the echoed prompt. The text may lack what the tokenizer added: a BOS
 * token, or a space before the first word. */
static void pass_echoed_token(Reply *reply, const char *bytes, size_t length) {
    if (reply->echo_bytes == 0)
        return;
    const char *rest = reply->text.data + reply_block(reply, 0)->at + reply->echo_offset;
    size_t left = reply->echo_bytes - reply->echo_offset;
    if (length > 0 && *bytes == ' ' && *rest != ' ') {
        bytes++;
        length--;
    }
    bool is_last = reply->logprob_count + 1 == reply->outcome.prompt_tokens;
    if (is_last)
        length = left;
    else if (length > left || memcmp(rest, bytes, length) != 0)
        length = 0;
    reply->echo_offset += length;
    reply->logprob_offset += character_count(rest, length);
}

static json_t *likeliest_by_text(const Reply *reply, const ReplyPiece *piece) {
    json_t *top = json_object();
    for (size_t i = 1; i < entry_count(piece); i++) {
        json_t *text = token_text(reply, entry_at(piece, i).token);
        /* Tokens that are parts of characters all read alike, and the likeliest of them is kept. */
        if (!json_object_get(top, json_string_value(text)))
            json_object_set_new(top, json_string_value(text), json_real(entry_at(piece, i).value));
        json_decref(text);
    }
    return top;
}

void logprobs_add_completion(Reply *reply, const ReplyPiece *piece) {
    TokenValue chosen = entry_at(piece, 0);
    bool echoed = reply->request->echo && reply->logprob_count < reply->outcome.prompt_tokens;
    /* Nothing predicts a prompt's first token. */
    bool unknown = echoed && reply->logprob_count == 0;
    add_to_column(reply, TOKENS_COLUMN, token_text(reply, chosen.token));
    add_to_column(reply, VALUES_COLUMN, unknown ? json_null() : json_real(chosen.value));
    add_to_column(reply, TOP_COLUMN, unknown ? json_null() : likeliest_by_text(reply, piece));
    add_to_column(reply, OFFSETS_COLUMN, json_integer((json_int_t)reply->logprob_offset));

    size_t length;
    const char *bytes = offload_token_bytes(reply->vocab, chosen.token, &length);
    if (echoed)
        pass_echoed_token(reply, bytes, length);
    else
        reply->logprob_offset += character_count(bytes, length);
}
