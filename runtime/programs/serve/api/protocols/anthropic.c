/* Anthropic's /v1/messages. */
#include <string.h>

#include "io/base/big_integer.h"
#include "runtime/programs/serve/api/messages.h"
#include "runtime/programs/serve/api/reply.h"
#include "runtime/programs/serve/api/request_constraints.h"
#include "runtime/programs/serve/api/request_tools.h"

/* ---- Requests ---- */

static void read_tool_result(Request *request, const json_t *block) {
    message_start_result(request, required_field(request, block, "tool_use_id", JSON_STRING));
    if (flag_field(request, block, "is_error")) {
        json_t *mark = json_string("Error:");
        message_add_content(request, mark);
        json_decref(mark);
    }
    message_add_content(request, field(request, block, "content"));
}

static void read_block(Request *request, const char *role, const json_t *block) {
    const char *type = text_field(request, block, "type");
    if (strcmp(type, "tool_result") == 0) {
        read_tool_result(request, block);
        return;
    }
    message_continue(request, role);
    if (strcmp(type, "thinking") == 0)
        message_add_reasoning(request, field(request, block, "thinking"));
    else if (strcmp(type, "tool_use") == 0)
        message_add_call(request, required_field(request, block, "id", JSON_STRING),
                         text_field(request, block, "name"),
                         typed_field(request, block, "input", JSON_OBJECT));
    else if (strcmp(type, "redacted_thinking") != 0)
        message_add_content(request, block);
}

/* Messages in a row that have one role are a single turn in this API. */
static void read_message(Request *request, const json_t *message) {
    const char *role = text_field(request, message, "role");
    const json_t *content = field(request, message, "content");
    message_check_content(request, role, content);
    if (json_array_size(content) == 0) {
        message_continue(request, role);
        message_add_content(request, content);
    }
    for (size_t i = 0; i < json_array_size(content); i++)
        read_block(request, role, json_array_get(content, i));
}

static void read_tools(Request *request) {
    const json_t *tools = typed_field(request, request->body, "tools", JSON_ARRAY);
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        const char *type = text_field(request, tool, "type");
        if (*type && strcmp(type, "custom") != 0)
            request_note_ignored("tools of the type", type);
        else
            request_add_tool(request, tool, NULL, typed_field(request, tool, "input_schema", JSON_OBJECT));
    }
    const json_t *choice = typed_field(request, request->body, "tool_choice", JSON_OBJECT);
    const char *type = text_field(request, choice, "type");
    if (strcmp(type, "tool") == 0)
        request_choose_tool(request, text_field(request, choice, "name"));
    else if (choice)
        request_set(request, "tool_choice", json_string(strcmp(type, "any") == 0 ? "required" : type));
    if (flag_field(request, choice, "disable_parallel_tool_use"))
        request_set(request, "parallel_tool_calls", json_false());
}

static void read_request(Request *request) {
    const json_t *body = request->body;
    const json_t *system = field(request, body, "system");
    if (json_string_length(system) > 0 || json_array_size(system) > 0) {
        message_start(request, "system");
        message_add_content(request, system);
        message_end(request);
    }
    const json_t *messages = required_field(request, body, "messages", JSON_ARRAY);
    if (json_array_size(messages) == 0)
        REQUEST_REFUSE(request, "the request has no messages");
    for (size_t i = 0; i < json_array_size(messages); i++)
        read_message(request, json_array_get(messages, i));
    read_tools(request);
    request_read_max_tokens(request, "max_tokens");
    request_read_stop(request, "stop_sequences");
    const json_t *output = typed_field(request, body, "output_config", JSON_OBJECT);
    request_set(request, "reasoning_effort",
                json_incref(typed_field(request, output, "effort", JSON_STRING)));
    request_read_format(request, typed_field(request, body, "output_format", JSON_OBJECT));
    request_read_format(request, typed_field(request, output, "format", JSON_OBJECT));
    /* Here a model thinks only when it is asked to, by the request or by a flag. */
    if (!json_object_get(request->rules->turn, "enable_thinking") &&
        !json_object_get(request->rules->turn, "reasoning_effort"))
        request_set(request, "enable_thinking", json_false());
}

/* ---- Replies ---- */

/* Claude Code takes the two numbers from this sentence to know how much to compact. */
static json_t *error(const Problem *problem) {
    json_t *message = problem->kind == PROBLEM_TOO_LONG
                          ? json_sprintf("prompt is too long: %zu tokens > %zu maximum", problem->tokens,
                                         problem->most_tokens)
                          : lossy_string(problem->text, strlen(problem->text));
    return json_pack("{s:s,s:{s:s,s:o}}", "type", "error", "error", "type",
                     problem_names(problem)->anthropic_type, "message", message);
}

static json_t *usage(const Outcome *outcome) {
    return json_pack("{s:I,s:I,s:i,s:I}", "input_tokens",
                     (json_int_t)(outcome->prompt_tokens - outcome->cached_tokens), "cache_read_input_tokens",
                     (json_int_t)outcome->cached_tokens, "cache_creation_input_tokens", 0, "output_tokens",
                     (json_int_t)outcome->generated_tokens);
}

static const char *stop_reason(const Reply *reply) {
    switch (reply->outcome.finish) {
    case FINISH_LENGTH: return "max_tokens";
    case FINISH_CONTEXT_FULL: return "model_context_window_exceeded";
    case FINISH_STOP_STRING: return "stop_sequence";
    default: return reply->calls > 0 ? "tool_use" : "end_turn";
    }
}

static json_t *ending(const Reply *reply) {
    return json_pack("{s:s,s:s?}", "stop_reason", stop_reason(reply), "stop_sequence",
                     reply->stop_string.data);
}

static json_t *message(const Reply *reply, json_t *content) {
    return json_pack("{s:s+,s:s,s:s,s:s,s:o,s:n,s:n,s:o}", "id", "msg_", reply->id, "type", "message", "role",
                     "assistant", "model", reply->model, "content", content, "stop_reason", "stop_sequence",
                     "usage", usage(&reply->outcome));
}

/* Clients send thinking back only if it has a signature. Nothing checks this one. */
static json_t *content_block(const Reply *reply, size_t index, bool whole) {
    PieceKind kind = reply_block(reply, index)->kind;
    if (kind == PIECE_CALL)
        return json_pack("{s:s,s:o,s:s,s:o}", "type", "tool_use", "id",
                         reply_block_id(reply, index, "toolu_"), "name", reply_block_name(reply, index),
                         "input", whole ? reply_block_arguments(reply, index) : json_object());
    json_t *text = whole ? reply_block_text(reply, index) : json_string("");
    return kind == PIECE_TEXT ? json_pack("{s:s,s:o}", "type", "text", "text", text)
                              : json_pack("{s:s,s:o,s:s}", "type", "thinking", "thinking", text, "signature",
                                          whole ? reply->id : "");
}

static void write_whole(Reply *reply) {
    json_t *content = json_array();
    for (size_t i = 0; i < reply_block_count(reply); i++)
        if (json_array_append_new(content, content_block(reply, i, true)) != 0)
            reply->out.failed = true;
    json_t *whole = message(reply, content);
    json_object_update_new(whole, ending(reply));
    blob_add_json(&reply->out, whole);
    if (reply->out.failed)
        return;
    reply->out.length = big_integers_unquote(reply->out.data, NULL, reply->out.length);
    reply->out.data[reply->out.length] = '\0';
}

static void begin(Reply *reply) {
    reply_send_event(
        reply, json_pack("{s:s,s:o}", "type", "message_start", "message", message(reply, json_array())));
}

static void open_block(Reply *reply, size_t index) {
    reply_send_event(reply,
                     json_pack("{s:s,s:I,s:o}", "type", "content_block_start", "index", (json_int_t)index,
                               "content_block", content_block(reply, index, false)));
}

static void send_delta(Reply *reply, size_t index, const char *type, const char *member, json_t *text) {
    reply_send_event(reply, json_pack("{s:s,s:I,s:{s:s,s:o}}", "type", "content_block_delta", "index",
                                      (json_int_t)index, "delta", "type", type, member, text));
}

static void add_to_block(Reply *reply, size_t index, const char *text, size_t length) {
    static const char *const names[][2] = {[PIECE_TEXT] = {"text_delta", "text"},
                                           [PIECE_REASONING] = {"thinking_delta", "thinking"},
                                           [PIECE_CALL] = {"input_json_delta", "partial_json"}};
    PieceKind kind = reply_block(reply, index)->kind;
    send_delta(reply, index, names[kind][0], names[kind][1], lossy_string(text, length));
}

static void close_block(Reply *reply, size_t index) {
    if (reply_block(reply, index)->kind == PIECE_REASONING)
        send_delta(reply, index, "signature_delta", "signature", json_string(reply->id));
    reply_send_event(reply, json_pack("{s:s,s:I}", "type", "content_block_stop", "index", (json_int_t)index));
}

/* The official SDKs swallow pings, so a watchdog above them sees only deltas. */
static void heartbeat(Reply *reply) {
    reply_send_event(reply, json_pack("{s:s}", "type", "ping"));
    PieceKind kind = reply->block_open ? reply_block(reply, reply_block_count(reply) - 1)->kind : PIECE_TEXT;
    reply_add(reply, &(ReplyPiece){.kind = kind, .data = ""});
}

static void end(Reply *reply) {
    reply_send_event(reply, json_pack("{s:s,s:o,s:o}", "type", "message_delta", "delta", ending(reply),
                                      "usage", usage(&reply->outcome)));
    reply_send_event(reply, json_pack("{s:s}", "type", "message_stop"));
}

static void fail(Reply *reply, const Problem *problem) {
    reply_send_event(reply, error(problem));
}

const Api messages_api = {.read = read_request,
                          .error = error,
                          .write_whole = write_whole,
                          .begin = begin,
                          .open_block = open_block,
                          .add_to_block = add_to_block,
                          .close_block = close_block,
                          .heartbeat = heartbeat,
                          .end = end,
                          .fail = fail};
