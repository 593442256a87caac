#include "runtime/programs/serve/prefix_cache/history.h"

#include <ctype.h>
#include <string.h>
#include <xxhash.h>

#include "io/base/basics.h"
#include "runtime/programs/serve/api/body.h"

#define BRINGS_REASONING "tokens_bring_reasoning"

static int hash_piece(const char *text, size_t length, void *hash) {
    *(uint64_t *)hash = XXH3_64bits_withSeed(text, length, *(uint64_t *)hash);
    return 0;
}

/* Clients trim replies before they send them back. */
static uint64_t hash_text(uint64_t hash, const json_t *string) {
    const char *text = json_is_string(string) ? json_string_value(string) : "";
    const char *end = text + json_string_length(string);
    while (text < end && isspace((unsigned char)*text))
        text++;
    while (text < end && isspace((unsigned char)end[-1]))
        end--;
    return XXH3_64bits_withSeed(text, (size_t)(end - text), hash);
}

static uint64_t hash_value(uint64_t hash, const json_t *value) {
    json_dump_callback(value ? value : json_null(), hash_piece, &hash, JSON_ENCODE_ANY | JSON_SORT_KEYS);
    return hash;
}

/* Clients parse a call's arguments and print them again in their own way, so the hash is of the parsed value.
 */
static uint64_t hash_call(uint64_t hash, const char *name, const json_t *arguments) {
    json_t *parsed = json_is_string(arguments)
                         ? body_load(json_string_value(arguments), json_string_length(arguments))
                         : NULL;
    hash = hash_value(XXH3_64bits_withSeed(name, strlen(name), hash), parsed ? parsed : arguments);
    json_decref(parsed);
    return hash;
}

static uint64_t hash_message(uint64_t hash, const json_t *message) {
    hash = hash_text(hash_text(hash, json_object_get(message, "role")), json_object_get(message, "content"));
    if (json_object_get(message, "name"))
        hash = hash_text(hash, json_object_get(message, "name"));
    const json_t *calls = json_object_get(message, "tool_calls");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *function = json_object_get(json_array_get(calls, i), "function");
        hash = hash_call(hash, json_string_value(json_object_get(function, "name")),
                         json_object_get(function, "arguments"));
    }
    return hash;
}

static const json_t *messages_of(const Request *request) {
    return json_object_get(request->turn, "messages");
}

static bool is_reply(const json_t *message) {
    return message && strcmp(json_string_value(json_object_get(message, "role")), "assistant") == 0;
}

/* Gives a message its remembered tokens if they fit in `room`, and returns their count. Reasoning that the
 * client dropped comes back where the template has a place for it. Reasoning that it changed stays as the
 * client has it. */
static size_t recall_reply(Store *store, uint64_t key, json_t *message, size_t room) {
    const json_t *reasoning = json_object_get(message, "reasoning_content");
    Blob note = {0};
    uint64_t reasoning_hash;
    bool known = store_read_note(store, key, &reasoning_hash, &note) &&
                 (!reasoning || hash_text(0, reasoning) == reasoning_hash);
    size_t count = known && blob_token_count(&note) <= room ? blob_token_count(&note) : 0;
    json_t *tokens = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(tokens, json_integer(blob_tokens(&note)[i]));
    if (count > 0 && json_array_size(tokens) == count) {
        json_object_set(message, "tokens", tokens);
        json_object_set_new(message, BRINGS_REASONING,
                            json_boolean(!reasoning && reasoning_hash != hash_text(0, NULL)));
    }
    json_decref(tokens);
    blob_free(&note);
    return count;
}

uint64_t history_recall(Store *store, uint64_t seed, Request *request) {
    /* A reply's tokens follow the opening that the template wrote for it, which these settings change. */
    static const char *const settings[] = {"enable_thinking", "reasoning_effort", "chat_template_kwargs"};
    uint64_t hash = seed;
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        hash = hash_value(hash, json_object_get(request->turn, settings[i]));
    const json_t *tools = json_object_get(request->turn, "tools");
    if (json_array_size(tools) > 0)
        hash = hash_value(hash, tools);
    const json_t *messages = messages_of(request);
    size_t room = request->rules->context;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        hash = hash_message(hash, message);
        if (is_reply(message) && i + 1 < json_array_size(messages))
            room -= recall_reply(store, hash, message, room);
    }
    return hash;
}

bool history_forget_reasoning(Request *request) {
    bool any = false;
    for (size_t i = 0; i < json_array_size(messages_of(request)); i++) {
        json_t *message = json_array_get(messages_of(request), i);
        if (json_is_true(json_object_get(message, BRINGS_REASONING))) {
            json_object_del(message, "tokens");
            any = true;
        }
    }
    return any;
}

bool history_gets_new_message(const Request *request) {
    const json_t *messages = messages_of(request);
    return messages && !is_reply(json_array_get(messages, json_array_size(messages) - 1));
}

void history_remember(Store *store, uint64_t conversation, const Reply *reply, const int32_t *tokens,
                      size_t count) {
    json_t *message =
        json_pack("{s:s,s:o}", "role", "assistant", "content", reply_joined_text(reply, PIECE_TEXT));
    json_t *reasoning = reply_joined_text(reply, PIECE_REASONING);
    bool silent = json_string_length(json_object_get(message, "content")) == 0;
    uint64_t key = hash_message(conversation, message);
    for (size_t i = 0; i < reply_block_count(reply); i++) {
        if (reply_block(reply, i)->kind != PIECE_CALL)
            continue;
        json_t *arguments = reply_block_text(reply, i);
        key = hash_call(key, reply_block_name(reply, i), arguments);
        json_decref(arguments);
    }
    /* Tokens that run into a stop string, or break off while thinking, are not the message. */
    Finish finish = reply->outcome.finish;
    if (message && reasoning && (finish == FINISH_END || (finish_cuts_short(finish) && !silent)))
        store_write_note(store, &(StateRecord){.kind = STORED_NOTE,
                                               .key = key,
                                               .tokens = tokens,
                                               .count = count,
                                               .detail = hash_text(0, reasoning)});
    json_decref(message);
    json_decref(reasoning);
}
