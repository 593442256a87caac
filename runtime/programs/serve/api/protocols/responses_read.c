/* Requests to /v1/responses. Models know only flat lists of functions, so a namespace becomes a prefix of
 * its tools' names, and a tool that takes free text becomes a function of one string. */
#include <string.h>

#include "runtime/programs/serve/api/messages.h"
#include "runtime/programs/serve/api/protocols/openai.h"
#include "runtime/programs/serve/api/request_constraints.h"
#include "runtime/programs/serve/api/request_tools.h"

typedef struct {
    char text[256];
} FlatName;

static FlatName flat_name(Request *request, const char *space, const json_t *named) {
    FlatName flat;
    size_t length = strlen(space);
    const char *joint = length == 0 || space[length - 1] == '_' ? "" : "__";
    if (snprintf(flat.text, sizeof flat.text, "%s%s%s", space, joint, text_field(request, named, "name")) >=
        (int)sizeof flat.text)
        REQUEST_REFUSE(request, "a tool's name may have at most %zu bytes", sizeof flat.text - 1);
    return flat;
}

static FlatName called_name(Request *request, const json_t *call) {
    return flat_name(request, text_field(request, call, "namespace"), call);
}

static void read_tool(Request *request, const char *space, const json_t *tool) {
    const char *type = text_field(request, tool, "type");
    bool custom = strcmp(type, "custom") == 0;
    if (!custom && strcmp(type, "function") != 0) {
        request_note_ignored("tools of the type", type);
        return;
    }
    FlatName flat = flat_name(request, space, tool);
    if (custom)
        request_add_custom_tool(request, tool, flat.text, field(request, tool, "format"));
    else
        request_add_tool(request, tool, flat.text, typed_field(request, tool, "parameters", JSON_OBJECT));
    if (custom || *space)
        request_note_origin(request, flat.text, space, text_field(request, tool, "name"), custom);
}

static void read_tools(Request *request, const json_t *tools) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        if (strcmp(text_field(request, tool, "type"), "namespace") != 0) {
            read_tool(request, "", tool);
            continue;
        }
        const json_t *members = required_field(request, tool, "tools", JSON_ARRAY);
        for (size_t j = 0; j < json_array_size(members); j++)
            read_tool(request, text_field(request, tool, "name"), json_array_get(members, j));
    }
}

static void read_allowed_tools(Request *request, const json_t *choice) {
    const json_t *tools = required_field(request, choice, "tools", JSON_ARRAY);
    request_start_allowed_tools(request, choice);
    for (size_t i = 0; i < json_array_size(tools); i++)
        request_allow_tool(request, called_name(request, json_array_get(tools, i)).text);
}

static void read_tool_choice(Request *request) {
    json_t *choice = field(request, request->body, "tool_choice");
    if (!json_is_object(choice))
        request_set(request, "tool_choice", json_incref(choice));
    else if (strcmp(text_field(request, choice, "type"), "allowed_tools") == 0)
        read_allowed_tools(request, choice);
    else if (field(request, choice, "name"))
        request_choose_tool(request, called_name(request, choice).text);
    else
        REQUEST_REFUSE(
            request,
            "'tool_choice' must be auto, none, required, allowed_tools, or one function by its name");
}

static void read_reasoning(Request *request, const json_t *item) {
    const json_t *parts = typed_field(request, item, "content", JSON_ARRAY);
    if (json_array_size(parts) == 0)
        parts = typed_field(request, item, "summary", JSON_ARRAY);
    message_continue(request, "assistant");
    for (size_t i = 0; i < json_array_size(parts); i++)
        message_add_reasoning(request, field(request, json_array_get(parts, i), "text"));
}

static void read_call(Request *request, const json_t *item, bool custom) {
    json_t *arguments = custom ? json_pack("{s:s}", "input", text_field(request, item, "input"))
                               : json_incref(field(request, item, "arguments"));
    message_continue(request, "assistant");
    message_add_call(request, required_field(request, item, "call_id", JSON_STRING),
                     called_name(request, item).text, arguments);
    json_decref(arguments);
}

/* The reasoning, text and calls of one reply are separate items. */
static void read_item(Request *request, const json_t *item) {
    const char *type = text_field(request, item, "type");
    const char *role = text_field(request, item, "role");
    if (strcmp(type, "message") == 0 || (!*type && (*role || !field(request, item, "id")))) {
        if (strcmp(role, "assistant") == 0)
            message_continue(request, role);
        else
            message_start(request, role);
        message_check_content(request, role, field(request, item, "content"));
        message_add_content(request, field(request, item, "content"));
    } else if (strcmp(type, "reasoning") == 0) {
        read_reasoning(request, item);
    } else if (strcmp(type, "function_call") == 0 || strcmp(type, "custom_tool_call") == 0) {
        read_call(request, item, strcmp(type, "custom_tool_call") == 0);
    } else if (strcmp(type, "function_call_output") == 0 || strcmp(type, "custom_tool_call_output") == 0) {
        message_start_result(request, required_field(request, item, "call_id", JSON_STRING));
        message_add_content(request, field(request, item, "output"));
    } else if (!*type || strcmp(type, "item_reference") == 0) {
        REQUEST_REFUSE(request,
                       "this server stores no items to refer to; set 'store' to false and send them whole");
    } else if (json_is_array(field(request, item, "tools"))) {
        read_tools(request, field(request, item, "tools"));
    } else {
        request_note_ignored("input items of the type", type);
    }
}

void openai_read_response(Request *request) {
    const json_t *body = request->body;
    const json_t *input = field(request, body, "input");
    if (field(request, body, "previous_response_id") || field(request, body, "conversation") ||
        field(request, body, "prompt"))
        REQUEST_REFUSE(request, "this server is stateless: send the whole conversation as 'input', without "
                                "'previous_response_id', 'conversation' or 'prompt'");
    read_tools(request, typed_field(request, body, "tools", JSON_ARRAY));
    read_tool_choice(request);
    if (*text_field(request, body, "instructions")) {
        message_start(request, "system");
        message_add_content(request, field(request, body, "instructions"));
    }
    if (json_is_string(input)) {
        message_start(request, "user");
        message_add_content(request, input);
    } else if (required_field(request, body, "input", JSON_ARRAY)) {
        for (size_t i = 0; i < json_array_size(input); i++)
            read_item(request, json_array_get(input, i));
    }
    request_read_max_tokens(request, "max_output_tokens");
    request_read_format(request, typed_field(request, typed_field(request, body, "text", JSON_OBJECT),
                                             "format", JSON_OBJECT));
    const json_t *reasoning = typed_field(request, body, "reasoning", JSON_OBJECT);
    request_set(request, "reasoning_effort",
                json_incref(typed_field(request, reasoning, "effort", JSON_STRING)));
    const char *summary = text_field(request, reasoning, "summary");
    request->reasoning_as_summary = *summary && strcmp(summary, "none") != 0;
}
