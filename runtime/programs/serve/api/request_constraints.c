#include "runtime/programs/serve/api/request_constraints.h"

#include <string.h>

#include "runtime/programs/serve/api/body.h"

void request_read_format(Request *request, const json_t *format) {
    if (!format)
        return;
    const json_t *holder = field(request, format, "json_schema");
    json_t *schema = field(request, holder ? holder : format, "schema");
    request_set(request, "response_format",
                json_pack("{s:s,s:O*}", "type", text_field(request, format, "type"), "schema", schema));
}

/* Clients send the empty string for none. */
static json_t *stated(Request *request, const json_t *object, const char *name) {
    json_t *value = field(request, object, name);
    return json_is_string(value) && json_string_length(value) == 0 ? NULL : value;
}

static void set_constraint(Request *request, const char *member, json_t *value) {
    const json_t *format = json_object_get(request->turn, "response_format");
    const char *type = json_string_value(json_object_get(format, "type"));
    /* A format that asks for no more than an object may be narrowed by a schema. */
    bool replaceable = !format || (type && strcmp(type, "text") == 0) ||
                       (type && strcmp(type, "json_object") == 0 && !json_object_get(format, "schema") &&
                        strcmp(member, "response_format") == 0);
    if (!replaceable || json_object_get(request->turn, "grammar") || json_object_get(request->turn, "regex"))
        REQUEST_REFUSE(request,
                       "give only one of a schema, a grammar, a regular expression and a list of choices");
    if (!value)
        problem_no_memory(&request->problem);
    request_set(request, member, value);
}

static void read_schema(Request *request, const json_t *object, const char *name) {
    json_t *given = stated(request, object, name);
    if (!given)
        return;
    json_t *schema = json_is_string(given) ? body_load(json_string_value(given), json_string_length(given))
                                           : json_incref(given);
    if (schema)
        set_constraint(request, "response_format",
                       json_pack("{s:s,s:o}", "type", "json_schema", "schema", schema));
    else
        REQUEST_REFUSE(request, "'%s' must be a JSON Schema, or the text of one", name);
}

static void read_text(Request *request, const json_t *object, const char *name, const char *member) {
    if (stated(request, object, name) && typed_field(request, object, name, JSON_STRING))
        set_constraint(request, member, json_incref(field(request, object, name)));
}

static void add_literal(Blob *grammar, const json_t *text) {
    blob_add_text(grammar, "\"");
    for (size_t i = 0; i < json_string_length(text); i++) {
        const char *byte = json_string_value(text) + i;
        if (*byte == '"' || *byte == '\\' || (unsigned char)*byte < ' ')
            blob_printf(grammar, "\\x%02x", (unsigned char)*byte);
        else
            blob_add(grammar, byte, 1);
    }
    blob_add_text(grammar, "\"");
}

static void read_choices(Request *request, const json_t *object, const char *name) {
    const json_t *choices = typed_field(request, object, name, JSON_ARRAY);
    if (!choices)
        return;
    Blob grammar = {0};
    bool valid = json_array_size(choices) > 0;
    for (size_t i = 0; i < json_array_size(choices); i++) {
        valid = valid && json_is_string(json_array_get(choices, i));
        blob_add_text(&grammar, i == 0 ? "root ::= " : " | ");
        add_literal(&grammar, json_array_get(choices, i));
    }
    if (valid)
        set_constraint(request, "grammar",
                       grammar.failed ? NULL : json_stringn(grammar.data, grammar.length));
    else
        REQUEST_REFUSE(request, "'%s' must be a list of at least one string", name);
    blob_free(&grammar);
}

void request_read_constraints(Request *request) {
    const json_t *body = request->body;
    read_schema(request, body, "json_schema");
    read_schema(request, body, "guided_json");
    read_text(request, body, "grammar", "grammar");
    read_text(request, body, "guided_grammar", "grammar");
    read_text(request, body, "guided_regex", "regex");
    read_choices(request, body, "guided_choice");
    const json_t *structured = typed_field(request, body, "structured_outputs", JSON_OBJECT);
    read_schema(request, structured, "json");
    read_text(request, structured, "grammar", "grammar");
    read_text(request, structured, "regex", "regex");
    read_choices(request, structured, "choice");
    if (flag_field(request, structured, "json_object"))
        set_constraint(request, "response_format", json_pack("{s:s}", "type", "json_object"));
    if (field(request, structured, "structural_tag"))
        REQUEST_REFUSE(request, "'structural_tag' is not supported");
}
