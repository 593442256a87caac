/* Replies of /v1/chat/completions and /v1/completions. */
#include <string.h>

#include "runtime/programs/serve/api/logprobs.h"
#include "runtime/programs/serve/api/protocols/openai.h"

json_t *openai_error(const Problem *problem) {
    const ProblemNames *names = problem_names(problem);
    return json_pack("{s:{s:o,s:s,s:n,s:s?}}", "error", "message",
                     lossy_string(problem->text, strlen(problem->text)), "type", names->openai_type, "param",
                     "code", names->openai_code);
}

static bool is_chat(const Reply *reply) {
    return reply->api == &chat_api;
}

static void write_logprobs(Reply *reply) {
    static const char *const chat[LOGPROB_COLUMNS] = {"content"};
    static const char *const completion[] = {"tokens", "token_logprobs", "top_logprobs", "text_offset"};
    const char *const *names = is_chat(reply) ? chat : completion;
    if (reply->logprobs[0].length == 0) {
        blob_add_text(&reply->out, "null");
        return;
    }
    for (size_t i = 0; i < LOGPROB_COLUMNS && names[i]; i++) {
        blob_printf(&reply->out, "%s\"%s\":", i == 0 ? "{" : ",", names[i]);
        logprobs_write_column(reply, i);
    }
    blob_add_text(&reply->out, "}");
}

static json_t *usage(const Outcome *outcome) {
    json_int_t prompt = outcome->prompt_tokens;
    json_int_t generated = outcome->generated_tokens;
    return json_pack("{s:I,s:I,s:I,s:{s:I},s:{s:I}}", "prompt_tokens", prompt, "completion_tokens", generated,
                     "total_tokens", prompt + generated, "prompt_tokens_details", "cached_tokens",
                     (json_int_t)outcome->cached_tokens, "completion_tokens_details", "reasoning_tokens",
                     (json_int_t)outcome->reasoning_tokens);
}

static const char *finish_reason(const Reply *reply) {
    if (finish_cuts_short(reply->outcome.finish))
        return "length";
    if (reply->calls == 0)
        return "stop";
    return reply->request->legacy_functions ? "function_call" : "tool_calls";
}

/* Writes the members that every response and chunk has, up to the opening of "choices". */
static void open_object(Reply *reply) {
    const char *object = "text_completion";
    if (is_chat(reply))
        object = reply->request->stream ? "chat.completion.chunk" : "chat.completion";
    blob_add_open_object(&reply->out, json_pack("{s:s+,s:s,s:I,s:s}", "id",
                                                is_chat(reply) ? "chatcmpl-" : "cmpl-", reply->id, "object",
                                                object, "created", reply->created, "model", reply->model));
    blob_add_text(&reply->out, ",\"choices\":[");
}

/* `content` is the choice's message, delta or text. This takes over its reference. */
static void write_choice(Reply *reply, json_t *content, const char *finish) {
    const char *member = "text";
    if (is_chat(reply))
        member = reply->request->stream ? "delta" : "message";
    blob_add_open_object(&reply->out, json_pack("{s:i,s:o,s:s?}", "index", (int)reply->choice, member,
                                                content, "finish_reason", finish));
    blob_add_text(&reply->out, ",\"logprobs\":");
    write_logprobs(reply);
    blob_add_text(&reply->out, "}");
}

/* Adds one choice to a response that is not streamed. */
static void write_whole(Reply *reply, json_t *content) {
    if (reply->choice == 0)
        open_object(reply);
    else
        blob_add_text(&reply->out, ",");
    write_choice(reply, content, finish_reason(reply));
    if (!reply_is_last_choice(reply))
        return;
    blob_add_text(&reply->out, "]");
    blob_add_member(&reply->out, "usage", usage(&reply->totals));
    blob_add_member(&reply->out, "timings", outcome_timings(&reply->first));
    blob_add_text(&reply->out, "}");
}

/* Writes a chunk of a stream but for its end, so that further members can follow. */
static void open_chunk(Reply *reply, json_t *content, const char *finish) {
    blob_add_text(&reply->out, "data: ");
    open_object(reply);
    write_choice(reply, content, finish);
    blob_add_text(&reply->out, "]");
    if (finish || reply->request->timings_per_token)
        blob_add_member(&reply->out, "timings", outcome_timings(&reply->outcome));
}

static void close_chunk(Reply *reply) {
    blob_add_text(&reply->out, "}\n\n");
}

static void send_chunk(Reply *reply, json_t *content, const char *finish) {
    open_chunk(reply, content, finish);
    close_chunk(reply);
}

static json_t *called(const Reply *reply, size_t index) {
    return json_pack("{s:s,s:o}", "name", reply_block_name(reply, index),
                     reply_block_is_custom(reply, index) ? "input" : "arguments",
                     reply_block_input(reply, index));
}

static json_t *tool_call(const Reply *reply, size_t index) {
    const char *type = reply_block_is_custom(reply, index) ? "custom" : "function";
    return json_pack("{s:o,s:s,s:o}", "id", reply_block_id(reply, index, "call_"), "type", type, type,
                     called(reply, index));
}

static void write_whole_chat(Reply *reply) {
    json_t *message =
        json_pack("{s:s,s:o}", "role", "assistant", "content", reply_joined_text(reply, PIECE_TEXT));
    json_t *calls = json_array();
    json_t *reasoning = reply_joined_text(reply, PIECE_REASONING);
    for (size_t i = 0; i < reply_block_count(reply); i++)
        if (reply_block(reply, i)->kind == PIECE_CALL)
            json_array_append_new(calls, tool_call(reply, i));
    if (json_string_length(reasoning) > 0)
        json_object_set(message, "reasoning_content", reasoning);
    if (reply->calls > 0 && reply->request->legacy_functions)
        json_object_set(message, "function_call", json_object_get(json_array_get(calls, 0), "function"));
    else if (reply->calls > 0)
        json_object_set(message, "tool_calls", calls);
    if (reply->calls > 0 && json_string_length(json_object_get(message, "content")) == 0)
        json_object_set_new(message, "content", json_null());
    if (!reasoning)
        reply->out.failed = true;
    json_decref(calls);
    json_decref(reasoning);
    write_whole(reply, message);
}

static void write_whole_completion(Reply *reply) {
    write_whole(reply, reply_joined_text(reply, PIECE_TEXT));
}

static json_t *empty_content(const Reply *reply) {
    return is_chat(reply) ? json_object() : json_string("");
}

static void begin(Reply *reply) {
    send_chunk(reply,
               is_chat(reply) ? json_pack("{s:s,s:s}", "role", "assistant", "content", "") : json_string(""),
               NULL);
}

static void add_to_block(Reply *reply, size_t index, const char *text, size_t length) {
    PieceKind kind = reply_block(reply, index)->kind;
    if (kind == PIECE_CALL && reply->request->legacy_functions) {
        send_chunk(reply, json_pack("{s:o}", "function_call", called(reply, index)), NULL);
        return;
    }
    json_t *content = kind == PIECE_CALL ? tool_call(reply, index) : lossy_string(text, length);
    if (kind == PIECE_CALL) {
        json_object_set_new(content, "index", json_integer((json_int_t)reply->calls - 1));
        content = json_pack("{s:[o]}", "tool_calls", content);
    } else if (is_chat(reply)) {
        content = json_pack("{s:o}", kind == PIECE_TEXT ? "content" : "reasoning_content", content);
    }
    send_chunk(reply, content, NULL);
}

static void progress(Reply *reply) {
    open_chunk(reply, empty_content(reply), NULL);
    blob_add_member(&reply->out, "prompt_progress", outcome_progress(&reply->outcome));
    close_chunk(reply);
}

static void send_usage(Reply *reply) {
    blob_add_text(&reply->out, "data: ");
    open_object(reply);
    blob_add_text(&reply->out, "]");
    blob_add_member(&reply->out, "usage", usage(&reply->totals));
    blob_add_member(&reply->out, "timings", outcome_timings(&reply->first));
    close_chunk(reply);
}

static void heartbeat(Reply *reply) {
    send_chunk(reply, empty_content(reply), NULL);
}

static void end(Reply *reply) {
    send_chunk(reply, empty_content(reply), finish_reason(reply));
    if (!reply_is_last_choice(reply))
        return;
    if (reply->request->stream_usage)
        send_usage(reply);
    blob_add_text(&reply->out, "data: [DONE]\n\n");
}

static void fail(Reply *reply, const Problem *problem) {
    blob_add_text(&reply->out, "data: ");
    blob_add_json(&reply->out, openai_error(problem));
    blob_add_text(&reply->out, "\n\n");
}

const Api chat_api = {.read = openai_read_chat,
                      .error = openai_error,
                      .add_logprobs = logprobs_add_chat,
                      .write_whole = write_whole_chat,
                      .begin = begin,
                      .add_to_block = add_to_block,
                      .progress = progress,
                      .heartbeat = heartbeat,
                      .end = end,
                      .fail = fail};

const Api completions_api = {.read = openai_read_completion,
                             .error = openai_error,
                             .add_logprobs = logprobs_add_completion,
                             .write_whole = write_whole_completion,
                             .begin = begin,
                             .add_to_block = add_to_block,
                             .progress = progress,
                             .heartbeat = heartbeat,
                             .end = end,
                             .fail = fail};
