#include "runtime/programs/serve/api/messages.h"

#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "runtime/programs/serve/api/file_parts.h"

enum { TYPICAL_TOKEN_BYTES = 4 };

bool request_refuse_text(Request *request, size_t bytes) {
    size_t estimate = bytes / TYPICAL_TOKEN_BYTES, context = request->rules->context;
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
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool", NULL};
    const char *const *known = roles;
    while (*known && strcmp(*known, role) != 0)
        known++;
    message_end(request);
    if (!*known)
        REQUEST_REFUSE(request,
                       "a message's 'role' must be system, developer, user, assistant or tool, not '%.40s'",
                       role);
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

/* Claude Code opens its system prompt with a line that differs in every request. */
static size_t billing_line_length(const char *text, size_t length) {
    static const char header[] = "x-anthropic-billing-header:";
    if (length < strlen(header) || memcmp(text, header, strlen(header)) != 0)
        return 0;
    const char *end = memchr(text, '\n', length);
    return end ? (size_t)(end - text) + strspn(end, "\r\n") : length;
}

static void add_text(Request *request, const char *text, size_t length) {
    size_t skipped = has_role(request, "system") ? billing_line_length(text, length) : 0;
    if (length == skipped)
        return;
    /* An assistant's parts are pieces of one reply, which had no breaks between them. */
    if (request->content.length > 0 && !has_role(request, "assistant"))
        add_counted(request, &request->content, "\n", 1);
    add_counted(request, &request->content, text + skipped, length - skipped);
}

static const json_t *text_of_part(const json_t *part) {
    const json_t *source = json_object_get(part, "source");
    const char *source_type = json_string_value(json_object_get(source, "type"));
    const json_t *places[] = {
        part, json_object_get(part, "text"), json_object_get(part, "refusal"),
        source_type && strcmp(source_type, "text") == 0 ? json_object_get(source, "data") : NULL};
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (json_is_string(places[i]))
            return places[i];
    return NULL;
}

/* Returns false if the part is no text file. */
static bool add_file(Request *request, const json_t *part) {
    TextPart file;
    if (!file_part_read(request, part, &file))
        return false;
    if (*file.name) {
        Blob heading = {0};
        blob_printf(&heading, "[file: %s]", file.name);
        add_text(request, heading.data, heading.length);
        blob_free(&heading);
    }
    add_text(request, file.text, file.length);
    free(file.text);
    return true;
}

static void add_part(Request *request, const json_t *part) {
    const json_t *text = text_of_part(part), *inner = json_object_get(part, "content");
    const char *type = json_string_value(json_object_get(part, "type"));
    if (text) {
        add_text(request, json_string_value(text), json_string_length(text));
    } else if (json_is_array(inner) || json_is_string(inner)) {
        message_add_content(request, inner);
    } else if (!type || strstr(type, "text")) {
        REQUEST_REFUSE(request, "content must be a string, or parts that have a 'type' and their 'text'");
    } else if (!add_file(request, part)) {
        char placeholder[96];
        const char *kind = strstr(type, "image") ? "image" : strstr(type, "audio") ? "audio" : "attachment";
        snprintf(placeholder, sizeof placeholder, "[%s omitted: this model reads only text]", kind);
        add_text(request, placeholder, strlen(placeholder));
        request_note_ignored("content of the type", type);
    }
}

void message_add_content(Request *request, const json_t *content) {
    if (content && !json_is_array(content))
        add_part(request, content);
    for (size_t i = 0; i < json_array_size(content); i++)
        add_part(request, json_array_get(content, i));
}

/* What the model cannot read still becomes a placeholder, which tells it that something was sent. */
static bool is_usable(const json_t *part) {
    static const char *const kinds[] = {"image", "audio", "video", "file", "document", "result"};
    const char *type = json_string_value(json_object_get(part, "type"));
    bool usable = text_of_part(part) || json_object_get(part, "content");
    for (size_t i = 0; type && i < COUNT_OF(kinds); i++)
        usable |= strstr(type, kinds[i]) != NULL;
    return usable;
}

void message_check_content(Request *request, const char *role, const json_t *content) {
    bool usable = content && !json_is_array(content) && is_usable(content);
    for (size_t i = 0; i < json_array_size(content); i++)
        usable |= is_usable(json_array_get(content, i));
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
