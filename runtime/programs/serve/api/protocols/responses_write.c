/* Replies of /v1/responses: each block is an output item. */
#include <string.h>

#include "runtime/programs/serve/api/protocols/openai.h"

/* How one kind of item is spelled. */
typedef struct {
    const char *type, *id_prefix;
    const char *list, *part; /* where its one part goes, and that part's type; NULL for a call */
    const char *part_event, *part_index;
    const char *text_event, *text_member;
} ItemForm;

static const ItemForm message_form = {.type = "message",
                                      .id_prefix = "msg_",
                                      .list = "content",
                                      .part = "output_text",
                                      .part_event = "content_part",
                                      .part_index = "content_index",
                                      .text_event = "output_text",
                                      .text_member = "text"};
static const ItemForm reasoning_form = {.type = "reasoning",
                                        .id_prefix = "rs_",
                                        .list = "content",
                                        .part = "reasoning_text",
                                        .part_event = "content_part",
                                        .part_index = "content_index",
                                        .text_event = "reasoning_text",
                                        .text_member = "text"};
static const ItemForm summary_form = {.type = "reasoning",
                                      .id_prefix = "rs_",
                                      .list = "summary",
                                      .part = "summary_text",
                                      .part_event = "reasoning_summary_part",
                                      .part_index = "summary_index",
                                      .text_event = "reasoning_summary_text",
                                      .text_member = "text"};
static const ItemForm function_form = {.type = "function_call",
                                       .id_prefix = "fc_",
                                       .text_event = "function_call_arguments",
                                       .text_member = "arguments"};
static const ItemForm custom_form = {.type = "custom_tool_call",
                                     .id_prefix = "ctc_",
                                     .text_event = "custom_tool_call_input",
                                     .text_member = "input"};

static const ItemForm *form_of(const Reply *reply, size_t index) {
    PieceKind kind = reply_block(reply, index)->kind;
    if (kind == PIECE_TEXT)
        return &message_form;
    if (kind == PIECE_REASONING)
        return reply->request->reasoning_as_summary ? &summary_form : &reasoning_form;
    return reply_block_is_custom(reply, index) ? &custom_form : &function_form;
}

static json_t *item_text(const Reply *reply, size_t index, bool whole) {
    return whole ? reply_block_input(reply, index) : json_string("");
}

static json_t *part(const Reply *reply, size_t index, bool whole) {
    const ItemForm *form = form_of(reply, index);
    return json_pack("{s:s,s:o,s:o*}", "type", form->part, "text", item_text(reply, index, whole),
                     "annotations", form == &message_form ? json_array() : NULL);
}

static json_t *item(const Reply *reply, size_t index, bool whole) {
    const ItemForm *form = form_of(reply, index);
    json_t *item =
        json_pack("{s:s,s:o,s:s}", "type", form->type, "id", reply_block_id(reply, index, form->id_prefix),
                  "status", whole ? "completed" : "in_progress");
    if (!form->list) {
        json_object_update_new(item,
                               json_pack("{s:o,s:s,s:o}", "call_id", reply_block_id(reply, index, "call_"),
                                         "name", reply_block_name(reply, index), form->text_member,
                                         item_text(reply, index, whole)));
        json_object_update(item, reply_block_origin(reply, index));
        return item;
    }
    json_object_update_new(item, form == &message_form ? json_pack("{s:s}", "role", "assistant")
                                                       : json_pack("{s:[]}", "summary"));
    json_object_set_new(item, form->list, whole ? json_pack("[o]", part(reply, index, true)) : json_array());
    return item;
}

static json_t *response(const Reply *reply, const char *status) {
    return json_pack("{s:s+,s:s,s:I,s:s,s:s,s:[],s:n,s:n,s:n,s:b,s:b,s:s,s:[]}", "id", "resp_", reply->id,
                     "object", "response", "created_at", reply->created, "status", status, "model",
                     reply->model, "output", "error", "incomplete_details", "usage", "store", false,
                     "parallel_tool_calls", true, "tool_choice", "auto", "tools");
}

static json_t *usage(const Outcome *outcome) {
    json_int_t prompt = outcome->prompt_tokens;
    json_int_t generated = outcome->generated_tokens;
    return json_pack("{s:I,s:{s:I,s:i},s:I,s:{s:I},s:I}", "input_tokens", prompt, "input_tokens_details",
                     "cached_tokens", (json_int_t)outcome->cached_tokens, "cache_write_tokens", 0,
                     "output_tokens", generated, "output_tokens_details", "reasoning_tokens",
                     (json_int_t)outcome->reasoning_tokens, "total_tokens", prompt + generated);
}

static const char *final_status(const Reply *reply) {
    if (reply->outcome.finish == FINISH_CONTEXT_FULL)
        return "failed";
    return reply->outcome.finish == FINISH_LENGTH ? "incomplete" : "completed";
}

static json_t *final_response(Reply *reply) {
    json_t *whole = response(reply, final_status(reply));
    for (size_t i = 0; i < reply_block_count(reply); i++)
        if (json_array_append_new(json_object_get(whole, "output"), item(reply, i, true)) != 0)
            reply->out.failed = true;
    json_object_set_new(whole, "usage", usage(&reply->outcome));
    if (reply->outcome.finish == FINISH_LENGTH)
        json_object_set_new(whole, "incomplete_details", json_pack("{s:s}", "reason", "max_output_tokens"));
    if (reply->outcome.finish == FINISH_CONTEXT_FULL)
        json_object_set_new(whole, "error",
                            json_pack("{s:s,s:s}", "code", "context_length_exceeded", "message",
                                      "The reply ran into the end of the context. Shorten the input, or "
                                      "start the server with a larger -c."));
    return whole;
}

static void write_whole(Reply *reply) {
    blob_add_json(&reply->out, final_response(reply));
}

/* Sends the event "response.SUBJECT.STEP" with these members, and takes over their reference. */
static void send(Reply *reply, const char *subject, const char *step, json_t *members) {
    json_t *event = json_pack("{s:s+++,s:I}", "type", "response.", subject, *step ? "." : "", step,
                              "sequence_number", reply->events);
    if (json_object_update_new(event, members) != 0)
        reply->out.failed = true;
    reply_send_event(reply, event);
}

static void send_response(Reply *reply, const char *subject, json_t *whole) {
    send(reply, subject, "", json_pack("{s:o}", "response", whole));
}

static void send_item(Reply *reply, size_t index, bool whole) {
    send(reply, "output_item", whole ? "done" : "added",
         json_pack("{s:I,s:o}", "output_index", (json_int_t)index, "item", item(reply, index, whole)));
}

static void send_within_item(Reply *reply, size_t index, const char *subject, const char *step,
                             const char *member, json_t *value) {
    const ItemForm *form = form_of(reply, index);
    json_t *members = json_pack("{s:o,s:I,s:o}", "item_id", reply_block_id(reply, index, form->id_prefix),
                                "output_index", (json_int_t)index, member, value);
    if (form->part_index)
        json_object_set_new(members, form->part_index, json_integer(0));
    if (subject == message_form.text_event)
        json_object_set_new(members, "logprobs", json_array());
    send(reply, subject, step, members);
}

static void heartbeat(Reply *reply) {
    send_response(reply, "in_progress", response(reply, "in_progress"));
}

static void begin(Reply *reply) {
    send_response(reply, "created", response(reply, "in_progress"));
    heartbeat(reply);
}

static void open_block(Reply *reply, size_t index) {
    const ItemForm *form = form_of(reply, index);
    send_item(reply, index, false);
    if (form->part)
        send_within_item(reply, index, form->part_event, "added", "part", part(reply, index, false));
}

static void add_to_block(Reply *reply, size_t index, const char *text, size_t length) {
    const ItemForm *form = form_of(reply, index);
    send_within_item(reply, index, form->text_event, "delta", "delta",
                     form->part ? lossy_string(text, length) : item_text(reply, index, true));
}

static void close_block(Reply *reply, size_t index) {
    const ItemForm *form = form_of(reply, index);
    send_within_item(reply, index, form->text_event, "done", form->text_member,
                     item_text(reply, index, true));
    if (form->part)
        send_within_item(reply, index, form->part_event, "done", "part", part(reply, index, true));
    send_item(reply, index, true);
}

static void end(Reply *reply) {
    send_response(reply, final_status(reply), final_response(reply));
}

static void fail(Reply *reply, const Problem *problem) {
    const char *code = problem_names(problem)->openai_code;
    json_t *failed = response(reply, "failed");
    json_object_set_new(failed, "error",
                        json_pack("{s:s,s:o}", "code", code ? code : "invalid_prompt", "message",
                                  lossy_string(problem->text, strlen(problem->text))));
    send_response(reply, "failed", failed);
}

/* Codex learns that the context is full only from a response.failed event. */
const Api responses_api = {.read = openai_read_response,
                           .error = openai_error,
                           .streams_overflow = true,
                           .write_whole = write_whole,
                           .begin = begin,
                           .open_block = open_block,
                           .add_to_block = add_to_block,
                           .close_block = close_block,
                           .heartbeat = heartbeat,
                           .end = end,
                           .fail = fail};
