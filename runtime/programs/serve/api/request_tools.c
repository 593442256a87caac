#include "runtime/programs/serve/api/request_tools.h"

#include <string.h>

enum { MAX_TOOL_ORIGINS = 1024 };

void request_add_tool(Request *request, const json_t *tool, const char *name, json_t *parameters) {
    const json_t *own_name = required_field(request, tool, "name", JSON_STRING);
    if (!own_name)
        return;
    if (!json_object_get(request->turn, "tools"))
        request_set(request, "tools", json_array());
    json_t *entry = json_pack("{s:s,s:{s:s,s:O*,s:O*,s:O*}}", "type", "function", "function", "name",
                              name ? name : json_string_value(own_name), "description",
                              typed_field(request, tool, "description", JSON_STRING), "parameters",
                              parameters, "strict", flag_field(request, tool, "strict") ? json_true() : NULL);
    if (json_array_append_new(json_object_get(request->turn, "tools"), entry) != 0)
        problem_no_memory(&request->problem);
}

/* A regular expression is enforced. A Lark grammar is only shown to the model: Codex sends one in every
 * request. */
void request_add_custom_tool(Request *request, const json_t *tool, const char *name, const json_t *grammar) {
    const char *definition = text_field(request, grammar, "definition");
    bool is_regex = strcmp(text_field(request, grammar, "syntax"), "regex") == 0;
    if (*definition && !is_regex)
        request_note_ignored("the grammar of the custom tool", name);
    json_t *parameters = json_pack(
        "{s:s,s:{s:{s:s,s:s+,s:o*}},s:[s]}", "type", "object", "properties", "input", "type", "string",
        "description", *definition ? "Text that follows this grammar:\n" : "Free text.", definition,
        "pattern", is_regex ? json_sprintf("^(?:%s)$", definition) : NULL, "required", "input");
    request_add_tool(request, tool, name, parameters);
    json_decref(parameters);
}

void request_note_origin(Request *request, const char *flat, const char *space, const char *name,
                         bool custom) {
    if (!request->tool_origins)
        request->tool_origins = json_object();
    if (json_object_size(request->tool_origins) >= MAX_TOOL_ORIGINS)
        REQUEST_REFUSE(request, "there may be at most %d namespaced or custom tools", MAX_TOOL_ORIGINS);
    else if (json_object_set_new(request->tool_origins, flat,
                                 json_pack("{s:s,s:s,s:s*}", "type",
                                           custom ? "custom_tool_call" : "function_call", "name", name,
                                           "namespace", *space ? space : NULL)) != 0)
        problem_no_memory(&request->problem);
}

void request_choose_tool(Request *request, const char *name) {
    request_set(request, "tool_choice",
                json_pack("{s:s,s:{s:s}}", "type", "function", "function", "name", name));
}

void request_start_allowed_tools(Request *request, const json_t *choice) {
    request_set(request, "tool_choice",
                json_pack("{s:s,s:O*,s:[]}", "type", "allowed_tools", "mode", field(request, choice, "mode"),
                          "tools"));
}

void request_allow_tool(Request *request, const char *name) {
    json_t *allowed = json_object_get(json_object_get(request->turn, "tool_choice"), "tools");
    if (json_array_append_new(allowed, json_pack("{s:s}", "name", name)) != 0)
        problem_no_memory(&request->problem);
}
