#include "runtime/programs/serve/api/messages.h"

#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "runtime/programs/serve/api/file_parts.h"

enum { TYPICAL_TOKEN_BYTES = 4 };

bool request_refuse_text(Request *request, size_t bytes) {
    size_t estimate = bytes / TYPICAL_TOKEN_BYTES;
    size_t context = request->rules->context;
    if (estimate > context)
        return problem_too_long(&request->problem, estimate, context - 1);
    return problem_set(&request->problem, PROBLEM_TOO_LARGE,
                       "the request has more than %zu bytes of text; raise --max-body",
                       request->rules->text_bytes);
}

static bool has_role(const Request *request, const char *role) {
    const char *own = json_string_value(json_object_get(request->message, "role"));
    return own && strcmp(own, role) == 0;
}

static void set_member(Request *request, const char *name, json_t *value) {
    if (json_object_set_new(request->message, name, value) != 0)
        problem_no_memory(&request->problem);
}

void message_end(Request *request) {
    if (!request->message)
        return;
    set_member(request, "content", lossy_string(request->content.data, request->content.length));
    if (request->reasoning.length > 0)
        set_member(request, "reasoning_content",
                   lossy_string(request->reasoning.data, request->reasoning.length));
    if (!json_object_get(request->turn, "messages"))
        request_set(request, "messages", json_array());
    if (json_array_append_new(json_object_get(request->turn, "messages"), request->message) != 0 ||
        request->content.failed || request->reasoning.failed)
        problem_no_memory(&request->problem);
    request->message = NULL;
    request->content.length = request->reasoning.length = 0;
    if (request->text_bytes > request->rules->text_bytes)
        request_refuse_text(request, request->text_bytes);
}

void message_start(Request *request, const char *role) {
    message_end(request);
    if (message_role_parse(span_of(role), &request->role) != STATUS_OK)
        REQUEST_REFUSE(request, "%s", error_message());
    else if (!(request->message = json_pack("{s:s}", "role", role)))
        problem_no_memory(&request->problem);
}

void message_continue(Request *request, const char *role) {
    if (!has_role(request, role))
        message_start(request, role);
}

void message_start_result(Request *request, json_t *call_id) {
    message_start(request, "tool");
    if (call_id)
        set_member(request, "tool_call_id", json_incref(call_id));
}

/* A reply is written as the model would write it, which is without a name. */
void message_set_name(Request *request, json_t *name) {
    if (json_string_length(name) > 0 && request->message && !has_role(request, "assistant"))
        set_member(request, "name", json_incref(name));
}

static void add_counted(Request *request, Blob *to, const char *text, size_t length) {
    request->text_bytes += length;
    if (request->text_bytes <= request->rules->text_bytes)
        blob_add(to, text, length);
}

/* Here the joiner's callbacks never fail: what goes wrong is recorded in the request. */
static Status append_content(void *user, Span text) {
    Request *request = user;
    add_counted(request, &request->content, text.data, text.length);
    return STATUS_OK;
}

static void add_file(ContentJoiner *joiner, const TextPart *file) {
    if (*file->name) {
        Blob heading = {0};
        blob_printf(&heading, "[file: %s]", file->name);
        content_add_text(joiner, (Span){heading.data, heading.length});
        blob_free(&heading);
    }
    content_add_text(joiner, (Span){file->text, file->length});
}

static Status add_other_part(ContentJoiner *joiner, const json_t *part) {
    Request *request = joiner->user;
    const char *type = json_string_value(json_object_get(part, "type"));
    TextPart file;
    if (!type || strstr(type, "text")) {
        REQUEST_REFUSE(request, "content must be a string, or parts that have a 'type' and their 'text'");
    } else if (file_part_read(request, part, &file)) {
        add_file(joiner, &file);
        free(file.text);
    } else {
        content_add_placeholder(joiner, part);
        request_note_ignored("content of the type", type);
    }
    return STATUS_OK;
}

void message_add_content(Request *request, const json_t *content) {
    ContentJoiner joiner = {.role = request->role,
                            .has_text = request->content.length > 0,
                            .append = append_content,
                            .add_other = add_other_part,
                            .user = request};
    content_add(&joiner, content);
}

/* What the model cannot read still becomes a placeholder, which tells it that something was sent. */
static bool is_usable(const json_t *part) {
    static const char *const kinds[] = {"image", "audio", "video", "file", "document", "result"};
    const char *type = json_string_value(json_object_get(part, "type"));
    bool usable = content_part_text(part) || json_object_get(part, "content");
    for (size_t i = 0; type && i < COUNT_OF(kinds); i++)
        if (strstr(type, kinds[i]))
            usable = true;
    return usable;
}

void message_check_content(Request *request, const char *role, const json_t *content) {
    bool usable = content && !json_is_array(content) && is_usable(content);
    for (size_t i = 0; i < json_array_size(content); i++)
        if (is_usable(json_array_get(content, i)))
            usable = true;
    /* A reply may be only calls, and a tool may have nothing to say. */
    if (!usable &&
        (strcmp(role, "user") == 0 || strcmp(role, "system") == 0 || strcmp(role, "developer") == 0))
        REQUEST_REFUSE(request,
                       "a %s message has no usable content: 'content' must be a string, or parts that have a "
                       "'type' and their 'text'",
                       role);
}

void message_add_reasoning(Request *request, const json_t *text) {
    if (json_is_string(text))
        add_counted(request, &request->reasoning, json_string_value(text), json_string_length(text));
}

void message_add_call(Request *request, json_t *id, const char *name, json_t *arguments) {
    if (!*name)
        REQUEST_REFUSE(request, "a tool call has no 'name'");
    if (!json_object_get(request->message, "tool_calls"))
        set_member(request, "tool_calls", json_array());
    json_t *call = json_pack("{s:O*,s:s,s:{s:s,s:o}}", "id", id, "type", "function", "function", "name", name,
                             "arguments", arguments ? json_incref(arguments) : json_object());
    if (json_array_append_new(json_object_get(request->message, "tool_calls"), call) != 0)
        problem_no_memory(&request->problem);
}
