/* Requests to /v1/chat/completions and /v1/completions. */
#include <string.h>

#include "runtime/programs/serve/api/messages.h"
#include "runtime/programs/serve/api/protocols/openai.h"
#include "runtime/programs/serve/api/request_constraints.h"
#include "runtime/programs/serve/api/request_tools.h"

static void read_shared(Request *request) {
    const json_t *body = request->body;
    request_read_choices(request);
    if (number_field(request, body, "best_of", 1, MAX_CHOICES, 1) > request->choices_per_prompt)
        REQUEST_REFUSE(request, "'best_of' above 'n' is not supported; ask for that many choices with 'n'");
    request->stream_usage =
        flag_field(request, typed_field(request, body, "stream_options", JSON_OBJECT), "include_usage");
    request_read_progress(request);
    request_read_max_tokens(request, "max_tokens");
    request_read_max_tokens(request, "max_completion_tokens");
    request_read_stop(request, "stop");
    request_read_format(request, typed_field(request, body, "response_format", JSON_OBJECT));
}

/* Tools and calls hold what is theirs under the name of their type. */
static const json_t *inner_object(Request *request, const json_t *typed, bool *custom) {
    *custom = strcmp(text_field(request, typed, "type"), "custom") == 0;
    return required_field(request, typed, *custom ? "custom" : "function", JSON_OBJECT);
}

static void read_call(Request *request, json_t *id, const json_t *call, bool custom) {
    json_t *arguments = custom ? json_pack("{s:s}", "input", text_field(request, call, "input"))
                               : json_incref(field(request, call, "arguments"));
    message_add_call(request, id, text_field(request, call, "name"), arguments);
    json_decref(arguments);
}

static void read_message(Request *request, const json_t *message) {
    const char *role = text_field(request, message, "role");
    if (strcmp(role, "tool") == 0 || strcmp(role, "function") == 0)
        message_start_result(request, typed_field(request, message, "tool_call_id", JSON_STRING));
    else
        message_start(request, role);
    message_set_name(request, typed_field(request, message, "name", JSON_STRING));
    message_check_content(request, role, field(request, message, "content"));
    message_add_content(request, field(request, message, "content"));
    const json_t *reasoning = field(request, message, "reasoning_content");
    message_add_reasoning(request, reasoning ? reasoning : field(request, message, "reasoning"));
    const json_t *calls = typed_field(request, message, "tool_calls", JSON_ARRAY);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *call = json_array_get(calls, i);
        bool custom;
        const json_t *inner = inner_object(request, call, &custom);
        read_call(request, typed_field(request, call, "id", JSON_STRING), inner, custom);
    }
    const json_t *legacy = typed_field(request, message, "function_call", JSON_OBJECT);
    if (legacy)
        read_call(request, NULL, legacy, false);
}

static void read_function(Request *request, const json_t *function) {
    request_add_tool(request, function, NULL, typed_field(request, function, "parameters", JSON_OBJECT));
}

static void read_tool(Request *request, const json_t *tool) {
    const char *type = text_field(request, tool, "type");
    if (*type && strcmp(type, "function") != 0 && strcmp(type, "custom") != 0) {
        request_note_ignored("tools of the type", type);
        return;
    }
    bool custom;
    const json_t *inner = inner_object(request, tool, &custom);
    if (!custom) {
        read_function(request, inner);
        return;
    }
    const char *name = text_field(request, inner, "name");
    request_add_custom_tool(request, inner, name, field(request, field(request, inner, "format"), "grammar"));
    request_note_origin(request, name, "", name, true);
}

static const char *chosen_name(Request *request, const json_t *tool) {
    const json_t *inner = field(request, tool, field(request, tool, "custom") ? "custom" : "function");
    return text_field(request, inner ? inner : tool, "name");
}

static void read_tool_choice(Request *request, json_t *choice) {
    if (strcmp(text_field(request, choice, "type"), "allowed_tools") == 0) {
        const json_t *inner = typed_field(request, choice, "allowed_tools", JSON_OBJECT);
        const json_t *tools = required_field(request, inner ? inner : choice, "tools", JSON_ARRAY);
        request_start_allowed_tools(request, inner ? inner : choice);
        for (size_t i = 0; i < json_array_size(tools); i++)
            request_allow_tool(request, chosen_name(request, json_array_get(tools, i)));
    } else if (*chosen_name(request, choice)) {
        request_choose_tool(request, chosen_name(request, choice));
    } else {
        request_set(request, "tool_choice", json_incref(choice));
    }
}

static void read_tools(Request *request) {
    const json_t *tools = typed_field(request, request->body, "tools", JSON_ARRAY);
    const json_t *functions = typed_field(request, request->body, "functions", JSON_ARRAY);
    for (size_t i = 0; i < json_array_size(tools); i++)
        read_tool(request, json_array_get(tools, i));
    for (size_t i = 0; i < json_array_size(functions); i++)
        read_function(request, json_array_get(functions, i));
    request->legacy_functions = json_array_size(functions) > 0;
    if (request->legacy_functions && json_array_size(tools) > 0)
        REQUEST_REFUSE(request, "give only one of 'tools' and 'functions'");
    read_tool_choice(request, field(request, request->body, "function_call"));
    read_tool_choice(request, field(request, request->body, "tool_choice"));
}

void openai_read_chat(Request *request) {
    const json_t *body = request->body;
    const json_t *messages = required_field(request, body, "messages", JSON_ARRAY);
    for (size_t i = 0; i < json_array_size(messages); i++)
        read_message(request, json_array_get(messages, i));
    read_tools(request);
    read_shared(request);
    request->logprobs = flag_field(request, body, "logprobs");
    request->top_logprobs = (uint32_t)number_field(request, body, "top_logprobs", 0, MAX_TOP_LOGPROBS, 0);
}

void openai_read_completion(Request *request) {
    const json_t *body = request->body;
    request_read_prompts(request);
    read_shared(request);
    request->echo = flag_field(request, body, "echo");
    if (*text_field(request, body, "suffix"))
        REQUEST_REFUSE(request, "'suffix' is not supported");
    double top = json_is_false(field(request, body, "logprobs"))
                     ? -1
                     : number_field(request, body, "logprobs", 0, MAX_TOP_LOGPROBS, -1);
    request->logprobs = top >= 0;
    request->top_logprobs = top > 0 ? (uint32_t)top : 0;
}
