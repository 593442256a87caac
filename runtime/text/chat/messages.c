#include "runtime/text/chat/messages.h"

#include <stdlib.h>

#include "io/base/basics.h"
#include "io/base/json.h"
#include "io/base/message_content.h"

/* Messages in a row from one side may be merged, which copies the earlier ones each time. This limit bounds
 * that quadratic work. */
enum { MAX_MESSAGES_IN_A_ROW = 1024 };

Status member_set_joined(json_t *object, const char *name, const Span *parts, size_t count) {
    Bytes all = {0};
    Status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < count; i++)
        status = bytes_append(&all, parts[i]);
    if (status == STATUS_OK)
        status = check_added(json_object_set_new(object, name, json_stringn_nocheck(all.data, all.length)));
    free(all.data);
    return status;
}

Status member_add_paragraph(json_t *object, const char *name, Span text) {
    Span before = member_text(object, name);
    if (before.length && !text.length)
        return STATUS_OK;
    Span parts[] = {before, span_of(before.length ? "\n\n" : ""), text};
    return member_set_joined(object, name, parts, COUNT_OF(parts));
}

Status messages_add(json_t *messages, const char *role, Span content) {
    return check_added(json_array_append_new(
        messages, json_pack("{s:s, s:s%}", "role", role, "content", content.data, content.length)));
}

Status messages_add_result_as_user(json_t *messages, Span result) {
    Span parts[] = {span_of("<tool_result>\n"), result, span_of("\n</tool_result>")};
    TRY(messages_add(messages, "user", span_of("")));
    return member_set_joined(list_last(messages), "content", parts, COUNT_OF(parts));
}

static Status append_json(Bytes *out, const json_t *value) {
    char *text;
    TRY(jinja_to_json(value, &text));
    Status status = bytes_append(out, span_of(text));
    free(text);
    return status;
}

/* The content of one message, with its parts joined. */
typedef struct {
    Bytes text;
    Bytes reasoning;
} FlatContent;

static Status append_text(void *user, Span text) {
    FlatContent *flat = user;
    return bytes_append(&flat->text, text);
}

static Status add_other_part(ContentJoiner *joiner, const json_t *part) {
    FlatContent *flat = joiner->user;
    if (member_is(part, "type", "thinking"))
        return bytes_append(&flat->reasoning, member_text(part, "thinking"));
    return content_add_placeholder(joiner, part);
}

static bool is_parts(const json_t *content) {
    const json_t *first = json_array_get(content, 0);
    return json_is_array(content) &&
           (!first || json_is_string(first) || json_is_string(json_object_get(first, "type")));
}

static Status flatten(MessageRole role, const json_t *content, FlatContent *flat) {
    /* A tool's result may be any JSON value, and is then printed. */
    if (content && !json_is_string(content) && !is_parts(content))
        return append_json(&flat->text, content);
    ContentJoiner joiner = {.role = role, .append = append_text, .add_other = add_other_part, .user = flat};
    return content_add(&joiner, content);
}

static Status copy_member(json_t *to, const json_t *from, const char *name) {
    json_t *member = json_object_get(from, name);
    return json_string_length(member) ? check_added(json_object_set(to, name, member)) : STATUS_OK;
}

static Status add_system(json_t *messages, const json_t *message, Span text) {
    if (member_is(list_last(messages), "role", "system"))
        return member_add_paragraph(list_last(messages), "content", text);
    if (!text.length)
        return STATUS_OK;
    TRY(messages_add(messages, "system", text));
    return copy_member(list_last(messages), message, "name");
}

/* Arguments that are no JSON object are kept as the value of one member. */
static json_t *arguments_object(json_t *given) {
    Span text = span_of_json(given);
    if (!given || (json_is_string(given) && !span_trim(text).length))
        return json_object();
    if (json_is_object(given))
        return json_incref(given);
    json_t *object = json_parse_exactly(text.data, text.length);
    if (json_is_object(object))
        return object;
    json_decref(object);
    return json_pack("{s:O}", "arguments", given);
}

static Status add_calls(json_t *calls, const json_t *given) {
    if (given && !json_is_array(given))
        return FAIL(STATUS_INVALID, "\"tool_calls\" must be a list");
    for (size_t i = 0; i < json_array_size(given); i++) {
        const json_t *call = json_array_get(given, i);
        const json_t *function = stated_member(call, "function");
        if (!function)
            function = call;
        if (!member_text(function, "name").length)
            return FAIL(STATUS_INVALID, "a tool call has no \"name\"");
        TRY(check_added(json_array_append_new(
            calls, json_pack("{s:O, s:o}", "name", json_object_get(function, "name"), "arguments",
                             arguments_object(stated_member(function, "arguments"))))));
        TRY(copy_member(list_last(calls), call, "id"));
    }
    return STATUS_OK;
}

static bool has_results(const json_t *reply) {
    const json_t *calls = json_object_get(reply, "calls");
    for (size_t i = 0; i < json_array_size(calls); i++)
        if (json_object_get(json_array_get(calls, i), "result"))
            return true;
    return false;
}

/* Makes the last message a reply, by adding one unless it is a reply already that no result has followed.
 * Some clients send a reply's reasoning, text and calls as separate messages. */
static Status open_reply(json_t *messages, const json_t *message) {
    json_t *last = list_last(messages);
    json_t *tokens = stated_member(message, "tokens");
    if (member_is(last, "role", "assistant") && !has_results(last)) {
        json_object_del(last, "tokens");
        return STATUS_OK;
    }
    if (tokens && !json_is_array(tokens))
        return FAIL(STATUS_INVALID, "\"tokens\" must be a list of ids");
    return check_added(json_array_append_new(
        messages, json_pack("{s:s, s:[], s:O*}", "role", "assistant", "calls", "tokens", tokens)));
}

static Status add_reply(json_t *messages, const json_t *message, Span text, Span reasoning) {
    static const char *const names[] = {"reasoning_content", "reasoning", "thinking"};
    for (size_t i = 0; !reasoning.length && i < COUNT_OF(names); i++)
        reasoning = member_text(message, names[i]);
    Span open = span_of("<think>");
    Span close = span_of("</think>");
    size_t end = span_find(text, close);
    bool thinks_in_text = !reasoning.length && span_starts(text, open) && end < text.length;
    if (thinks_in_text) {
        reasoning = span_slice(text, open.length, end);
        text = span_trim_start(span_from(text, end + close.length));
    }
    TRY(open_reply(messages, message));
    json_t *reply = list_last(messages);
    if (thinks_in_text)
        TRY(check_added(json_object_set_new(reply, "thinks_in_text", json_true())));
    TRY(member_add_paragraph(reply, "content", text));
    TRY(member_add_paragraph(reply, "reasoning", span_trim(reasoning)));
    return add_calls(json_object_get(reply, "calls"), stated_member(message, "tool_calls"));
}

/* Finds the call that a result answers. Among the latest reply's calls that have no result yet, that is the
 * one with this id, or else the first. */
static json_t *call_awaiting(const json_t *messages, Span id) {
    const json_t *calls = NULL;
    json_t *first = NULL;
    for (size_t i = json_array_size(messages); !calls && i > 0; i--)
        calls = json_object_get(json_array_get(messages, i - 1), "calls");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *call = json_array_get(calls, i);
        if (json_object_get(call, "result"))
            continue;
        if (span_equal(member_text(call, "id"), id))
            return call;
        if (!first)
            first = call;
    }
    return first;
}

static Status add_result(json_t *messages, const json_t *message, Span text) {
    json_t *call = call_awaiting(messages, member_text(message, "tool_call_id"));
    if (!call)
        return messages_add_result_as_user(messages, text);
    TRY(check_added(
        json_object_set_new(call, "result", json_pack("{s:s%}", "content", text.data, text.length))));
    return copy_member(json_object_get(call, "result"), message, "name");
}

static Status add_flat(json_t *messages, const json_t *message, MessageRole role, const FlatContent *flat) {
    Span text = bytes_span(&flat->text);
    if (role == MESSAGE_SYSTEM)
        return add_system(messages, message, text);
    if (role == MESSAGE_ASSISTANT)
        return add_reply(messages, message, text, bytes_span(&flat->reasoning));
    if (role == MESSAGE_TOOL)
        return add_result(messages, message, text);
    TRY(messages_add(messages, "user", text));
    return copy_member(list_last(messages), message, "name");
}

static Status add_message(json_t *messages, const json_t *message) {
    MessageRole role;
    TRY(message_role_parse(member_text(message, "role"), &role));
    FlatContent flat = {0};
    Status status = flatten(role, stated_member(message, "content"), &flat);
    if (status == STATUS_OK)
        status = add_flat(messages, message, role, &flat);
    free(flat.text.data);
    free(flat.reasoning.data);
    return status;
}

static Status check_messages_in_a_row(const json_t *given) {
    bool replying = false;
    size_t row = 0;
    for (size_t i = 0; i < json_array_size(given); i++) {
        bool reply = member_is(json_array_get(given, i), "role", "assistant");
        row = reply == replying ? row + 1 : 1;
        replying = reply;
        if (row > MAX_MESSAGES_IN_A_ROW)
            return FAIL(STATUS_INVALID,
                        "more than %d messages in a row come from one side of the conversation",
                        MAX_MESSAGES_IN_A_ROW);
    }
    return STATUS_OK;
}

static Status add_all(json_t *messages, const json_t *given) {
    TRY(check_messages_in_a_row(given));
    for (size_t i = 0; i < json_array_size(given); i++) {
        Status status = add_message(messages, json_array_get(given, i));
        if (status != STATUS_OK) {
            error_prefix("messages[%zu]", i);
            return status;
        }
    }
    /* Many templates require that the user speaks first, so an empty message is inserted if need be. */
    size_t first = member_is(json_array_get(messages, 0), "role", "system") ? 1 : 0;
    if (member_is(json_array_get(messages, first), "role", "user"))
        return STATUS_OK;
    return check_added(
        json_array_insert_new(messages, first, json_pack("{s:s, s:s}", "role", "user", "content", "")));
}

Status messages_normalise(const json_t *given, json_t **messages) {
    *messages = json_array();
    return *messages ? add_all(*messages, given) : FAIL_NO_MEMORY();
}
