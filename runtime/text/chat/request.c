#include "runtime/text/chat/request.h"

#include "formats/json.h"
#include "io/base/basics.h"

enum { MAX_STOPS = 256, MAX_STOP_BYTES = 1024, MAX_TOOL_NAME = 256 };

static bool is_tool_name(Span name) {
    return name.length && name.length <= MAX_TOOL_NAME &&
           strcspn(name.data, " \t\r\n\"<>{}\\") == name.length;
}

/* Templates fail on a tool that lacks a description or parameters. */
static Status add_tool(json_t *tools, json_t *tool) {
    json_t *given = json_object_get(tool, "function") ? json_object_get(tool, "function") : tool;
    const json_t *parameters = stated_member(given, "parameters");
    if (!is_tool_name(member_text(given, "name")))
        return FAIL(STATUS_INVALID, "a tool needs a \"name\" with no spaces, quotes or brackets");
    if (parameters && !json_is_object(parameters))
        return FAIL(STATUS_INVALID, "a tool's \"parameters\" must be a JSON Schema object");
    json_t *function = json_copy(given);
    TRY(check_added(
        json_array_append_new(tools, json_pack("{s:s, s:o}", "type", "function", "function", function))));
    json_object_del(function, "type");
    if (!json_is_string(json_object_get(function, "description")))
        TRY(check_added(json_object_set_new(function, "description", json_string(""))));
    if (parameters)
        return STATUS_OK;
    return check_added(json_object_set_new(function, "parameters",
                                           json_pack("{s:s, s:{}}", "type", "object", "properties")));
}

static Status read_tools(ChatRequest *request) {
    const json_t *tools = stated_member(request->whole, "tools");
    if (tools && !json_is_array(tools))
        return FAIL(STATUS_INVALID, "\"tools\" must be a list");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *tool = json_array_get(tools, i);
        bool hosted = stated_member(tool, "type") && !member_is(tool, "type", "function");
        Status status = hosted ? STATUS_OK : add_tool(request->tools, tool);
        if (status != STATUS_OK) {
            error_prefix("tools[%zu]", i);
            return status;
        }
    }
    return STATUS_OK;
}

static Span named_function(const json_t *named) {
    const json_t *function = json_object_get(named, "function");
    return member_text(function ? function : named, "name");
}

static bool lists_function(const json_t *list, Span name) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (span_equal(named_function(json_array_get(list, i)), name))
            return true;
    return false;
}

static Status check_allowed(const ChatRequest *request, const json_t *allowed) {
    if (!json_is_array(allowed))
        return FAIL(STATUS_INVALID, "\"allowed_tools\" needs a list of \"tools\"");
    for (size_t i = 0; i < json_array_size(allowed); i++) {
        Span name = named_function(json_array_get(allowed, i));
        if (name.length && !lists_function(request->tools, name))
            return FAIL(STATUS_INVALID, "\"tool_choice\" allows %.100s, but \"tools\" has no such function",
                        name.data);
    }
    return STATUS_OK;
}

/* Reads "tool_choice", and lists the tools that it leaves callable. */
static Status read_tool_choice(ChatRequest *request) {
    const json_t *whole = request->whole;
    const json_t *choice = stated_member(whole, "tool_choice");
    const json_t *allowed = NULL;
    if (member_is(choice, "type", "allowed_tools")) {
        const json_t *inner = json_object_get(choice, "allowed_tools");
        allowed = json_object_get(inner ? inner : choice, "tools");
        choice = stated_member(inner ? inner : choice, "mode");
        TRY(check_allowed(request, allowed));
    }
    Span name = named_function(choice);
    Span mode = span_of_json(choice);
    request->one_call = name.length || json_is_false(json_object_get(whole, "parallel_tool_calls"));
    if (name.length || span_equal(mode, span_of("required")))
        request->choice = CHOICE_REQUIRED;
    else if (span_equal(mode, span_of("none")))
        request->choice = CHOICE_NONE;
    else if (choice && !span_equal(mode, span_of("auto")))
        return FAIL(STATUS_INVALID, "\"tool_choice\" must be \"auto\", \"none\", \"required\", "
                                    "\"allowed_tools\" or a named function");
    for (size_t i = 0; request->choice != CHOICE_NONE && i < json_array_size(request->tools); i++) {
        json_t *tool = json_array_get(request->tools, i);
        Span own = named_function(tool);
        if ((!name.length || span_equal(own, name)) && (!allowed || lists_function(allowed, own)))
            TRY(check_added(json_array_append(request->callable, tool)));
    }
    if (request->choice == CHOICE_REQUIRED && !json_array_size(request->callable))
        return FAIL(STATUS_INVALID, "\"tool_choice\" asks for %s, but \"tools\" has no such function",
                    name.length ? name.data : "a call");
    return STATUS_OK;
}

static Status read_format(ChatRequest *request) {
    const json_t *format = stated_member(request->whole, "response_format");
    const json_t *holder = stated_member(format, "json_schema");
    json_t *schema = stated_member(holder ? holder : format, "schema");
    bool any_object = member_is(format, "type", "json_object");
    if (!format || member_is(format, "type", "text"))
        return STATUS_OK;
    if (!any_object && !member_is(format, "type", "json_schema"))
        return FAIL(STATUS_INVALID,
                    "response_format.type must be \"text\", \"json_object\" or \"json_schema\"");
    if (!schema && !any_object)
        return FAIL(STATUS_INVALID, "response_format.json_schema has no \"schema\"");
    request->schema = schema ? json_incref(schema) : json_pack("{s:s}", "type", "object");
    return request->schema ? STATUS_OK : FAIL_NO_MEMORY();
}

static Status read_grammar(ChatRequest *request) {
    request->gbnf = stated_member(request->whole, "grammar");
    request->regex = stated_member(request->whole, "regex");
    if (!request->gbnf && !request->regex)
        return STATUS_OK;
    if (!json_is_string(request->gbnf ? request->gbnf : request->regex))
        return FAIL(STATUS_INVALID, "\"grammar\" and \"regex\" must be strings");
    if (request->schema || (request->gbnf && request->regex))
        return FAIL(STATUS_INVALID, "give only one of a schema, a grammar and a regular expression");
    if (json_array_size(request->callable) > 0)
        return FAIL(STATUS_INVALID,
                    "a grammar or a regular expression leaves no room for calls; remove \"tools\", or "
                    "set \"tool_choice\" to \"none\"");
    return STATUS_OK;
}

static Status read_stops(ChatRequest *request) {
    json_t *stops = stated_member(request->whole, "stop");
    if (json_is_array(stops))
        TRY(check_added(json_array_extend(request->stops, stops)));
    else if (stops)
        TRY(check_added(json_array_append(request->stops, stops)));
    bool valid = json_array_size(request->stops) <= MAX_STOPS;
    for (size_t i = 0; valid && i < json_array_size(request->stops); i++) {
        const json_t *stop = json_array_get(request->stops, i);
        valid = json_is_string(stop) && json_string_length(stop) <= MAX_STOP_BYTES;
    }
    return valid ? STATUS_OK
                 : FAIL(STATUS_INVALID, "\"stop\" must be at most %d strings of at most %d bytes", MAX_STOPS,
                        MAX_STOP_BYTES);
}

static Status read_effort(ChatRequest *request) {
    static const struct {
        const char *word;
        Effort effort;
    } words[] = {{"none", EFFORT_LOW},      {"minimal", EFFORT_LOW}, {"low", EFFORT_LOW},
                 {"medium", EFFORT_MEDIUM}, {"high", EFFORT_HIGH},   {"xhigh", EFFORT_MAX},
                 {"max", EFFORT_MAX}};
    if (!stated_member(request->whole, "reasoning_effort"))
        return STATUS_OK;
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (member_is(request->whole, "reasoning_effort", words[i].word)) {
            request->effort = words[i].effort;
            request->thinking = strcmp(words[i].word, "none") == 0 ? THINKING_OFF : THINKING_ON;
            return STATUS_OK;
        }
    return FAIL(STATUS_INVALID,
                "\"reasoning_effort\" must be none, minimal, low, medium, high, xhigh or max");
}

static Status read_thinking(ChatRequest *request) {
    const json_t *budget = stated_member(request->whole, "thinking_budget");
    if (budget && !json_is_integer(budget))
        return FAIL(STATUS_INVALID, "\"thinking_budget\" must be a whole number of tokens");
    request->thinking_budget = budget ? json_integer_value(budget) : -1;
    request->kwargs = stated_member(request->whole, "chat_template_kwargs");
    if (request->kwargs && !json_is_object(request->kwargs))
        return FAIL(STATUS_INVALID, "\"chat_template_kwargs\" must be an object");
    TRY(read_effort(request));
    /* A later switch overrides an earlier one, and each overrides the effort. */
    const json_t *switches[] = {json_object_get(request->whole, "enable_thinking"),
                                json_object_get(request->kwargs, "thinking"),
                                json_object_get(request->kwargs, "enable_thinking")};
    for (size_t i = 0; i < COUNT_OF(switches); i++)
        if (json_is_boolean(switches[i]))
            request->thinking = json_is_true(switches[i]) ? THINKING_ON : THINKING_OFF;
    return STATUS_OK;
}

Status request_parse(const char *text, ChatRequest *request) {
    *request = (ChatRequest){
        .tools = json_array(), .callable = json_array(), .stops = json_array(), .effort = EFFORT_COUNT};
    if (!request->tools || !request->callable || !request->stops)
        return FAIL_NO_MEMORY();
    /* The second parser takes Python's NaN and Infinity, and says what is wrong. */
    request->whole = json_parse_exactly(text, strlen(text));
    Status status =
        request->whole ? STATUS_OK : json_parse("the request", text, strlen(text), &request->whole);
    TRY(status == STATUS_DAMAGED ? STATUS_INVALID : status);
    if (!json_is_object(request->whole))
        return FAIL(STATUS_INVALID, "the request must be a JSON object");
    request->messages = json_object_get(request->whole, "messages");
    if (request->messages && !json_array_size(request->messages))
        return FAIL(STATUS_INVALID, "\"messages\" must be a list of at least one message");
    if (request->messages) {
        TRY(read_tools(request));
        TRY(read_tool_choice(request));
        TRY(read_thinking(request));
    } else {
        request->thinking_budget = -1;
    }
    TRY(read_format(request));
    TRY(read_grammar(request));
    return read_stops(request);
}

void request_release(ChatRequest *request) {
    json_decref(request->whole);
    json_decref(request->tools);
    json_decref(request->callable);
    json_decref(request->stops);
    json_decref(request->schema);
}
