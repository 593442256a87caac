#include "runtime/text/dialect/draft.h"

#include <stdio.h>
#include <stdlib.h>

#include "io/base/big_integer.h"

void draft_release(Draft *draft) {
    free(draft->text.data);
    free(draft->foreign.data);
}

static void add(Draft *draft, Span text, bool foreign) {
    if (draft->status == STATUS_OK && draft->text.length + text.length > JINJA_MAX_TEXT)
        draft->status = FAIL(STATUS_INVALID, "the prompt is longer than %d MiB", JINJA_MAX_TEXT >> 20);
    if (draft->status == STATUS_OK)
        draft->status = bytes_reserve(&draft->foreign, text.length);
    if (draft->status == STATUS_OK)
        draft->status = bytes_append(&draft->text, text);
    if (draft->status != STATUS_OK)
        return;
    memset(draft->foreign.data + draft->foreign.length, foreign, text.length);
    draft->foreign.length += text.length;
}

void draft_add_own(Draft *draft, Span text) {
    add(draft, text, false);
}

void draft_add_foreign(Draft *draft, Span text) {
    add(draft, text, true);
}

void draft_add_rendered(Draft *draft, const JinjaOutput *output, size_t start, size_t end) {
    size_t at = draft->text.length;
    add(draft, (Span){output->text + start, end - start}, true);
    if (draft->status == STATUS_OK)
        memcpy(draft->foreign.data + at, output->foreign + start, end - start);
}

void draft_truncate(Draft *draft, size_t length) {
    draft->text.length = draft->foreign.length = length;
}

size_t draft_find_ending(const Draft *draft, Span marker) {
    Span text = span_trim_end(bytes_span(&draft->text));
    if (!marker.length || !span_ends(text, marker) || draft->foreign.data[text.length - 1])
        return SIZE_MAX;
    return text.length - marker.length;
}

/* Returns whether the value is a real string. Integers beyond 64 bits are stored as strings too. */
static bool is_text(const json_t *value) {
    return json_is_string(value) && !big_integer_digits(value);
}

static const char *type_name(const json_t *value) {
    switch (json_typeof(value)) {
    case JSON_OBJECT: return "object";
    case JSON_ARRAY: return "array";
    case JSON_NULL: return "null";
    case JSON_TRUE:
    case JSON_FALSE: return "boolean";
    default: return is_text(value) ? "string" : "number";
    }
}

/* What a mark's placeholders stand for. */
typedef struct {
    Span name;
    size_t number, number_in_reply;
    const json_t *value;
} Fields;

static void add_mark(Draft *draft, const Dialect *dialect, Mark mark, Fields fields) {
    for (Span rest = dialect_mark(dialect, mark); rest.length; rest = span_from(rest, 1)) {
        char own[32] = "";
        switch (rest.data[0]) {
        case '$': draft_add_foreign(draft, fields.name); break;
        case '?': snprintf(own, sizeof own, "%s", is_text(fields.value) ? "true" : "false"); break;
        case '%': snprintf(own, sizeof own, "%s", type_name(fields.value)); break;
        case '#': snprintf(own, sizeof own, "%zu", fields.number); break;
        case '^': snprintf(own, sizeof own, "%zu", fields.number_in_reply); break;
        case '@': snprintf(own, sizeof own, CALL_ID_FORMAT, fields.number); break;
        default: own[0] = rest.data[0];
        }
        draft_add_own(draft, span_of(own));
    }
}

static void add_tagged_text(Draft *draft, const Dialect *dialect, Span text) {
    bool wrapped = dialect->cdata && strpbrk(text.data, "<&\n");
    draft_add_own(draft, span_of(wrapped ? "<![CDATA[" : ""));
    draft_add_foreign(draft, text);
    draft_add_own(draft, span_of(wrapped ? "]]>" : ""));
}

void draft_add_json(Draft *draft, const json_t *value) {
    char *text = NULL;
    if (draft->status == STATUS_OK)
        draft->status = jinja_to_json(value, &text);
    draft_add_foreign(draft, span_of(text ? text : ""));
    free(text);
}

/* Appends JSON without the spaces that draft_add_json puts after commas and colons. */
static void add_compact_json(Draft *draft, const json_t *value) {
    size_t kept = draft->text.length;
    draft_add_json(draft, value);
    bool quoted = false;
    bool escaped = false;
    for (size_t at = kept; at < draft->text.length; at++) {
        char byte = draft->text.data[at];
        if (byte == '"' && !escaped)
            quoted = !quoted;
        escaped = byte == '\\' && !escaped;
        if (quoted || byte != ' ')
            draft->text.data[kept++] = byte;
    }
    draft_truncate(draft, kept);
}

void draft_add_bare_value(Draft *draft, const Dialect *dialect, const json_t *value) {
    const char *key;
    const char *separator = "";
    json_t *member;
    size_t index;
    if (is_text(value)) {
        draft_add_own(draft, dialect_mark(dialect, MARK_QUOTE));
        draft_add_foreign(draft, span_of_json(value));
        draft_add_own(draft, dialect_mark(dialect, MARK_QUOTE));
    } else if (json_is_array(value)) {
        draft_add_own(draft, span_of("["));
        json_array_foreach(value, index, member) {
            draft_add_own(draft, span_of(index ? "," : ""));
            draft_add_bare_value(draft, dialect, member);
        }
        draft_add_own(draft, span_of("]"));
    } else if (json_is_object(value)) {
        draft_add_own(draft, span_of("{"));
        json_object_foreach((json_t *)value, key, member) {
            draft_add_own(draft, span_of(separator));
            draft_add_foreign(draft, span_of(key));
            draft_add_own(draft, span_of(":"));
            draft_add_bare_value(draft, dialect, member);
            separator = ",";
        }
        draft_add_own(draft, span_of("}"));
    } else if (json_is_null(value) && dialect->python_scalars) {
        draft_add_own(draft, span_of("None"));
    } else {
        draft_add_json(draft, value);
    }
}

static void add_tagged(Draft *draft, const Dialect *dialect, json_t *arguments) {
    const char *key;
    json_t *value;
    json_object_foreach(arguments, key, value) {
        add_mark(draft, dialect, MARK_KEY, (Fields){.name = span_of(key), .value = value});
        if (is_text(value))
            add_tagged_text(draft, dialect, span_of_json(value));
        else if (dialect->python_scalars && json_is_null(value))
            draft_add_own(draft, span_of("None"));
        else if (dialect->python_scalars && json_is_boolean(value))
            draft_add_own(draft, span_of(json_is_true(value) ? "True" : "False"));
        else
            draft_add_json(draft, value);
        draft_add_own(draft, dialect_mark(dialect, MARK_VALUE_CLOSE));
    }
}

static void add_element(Draft *draft, const Dialect *dialect, const char *name, const json_t *value);

/* Appends what is inside an element. The template leaves out members that are null, so this does too. */
static void add_element_content(Draft *draft, const Dialect *dialect, const json_t *value) {
    const char *key;
    json_t *member;
    if (json_is_object(value)) {
        json_object_foreach((json_t *)value, key, member) {
            if (!json_is_null(member))
                add_element(draft, dialect, key, member);
        }
    } else if (json_is_array(value)) {
        for (size_t i = 0; i < json_array_size(value); i++)
            add_element(draft, dialect, ITEM_ELEMENT, json_array_get(value, i));
    } else if (is_text(value)) {
        draft_add_foreign(draft, span_of_json(value));
    } else if (!json_is_null(value)) {
        draft_add_json(draft, value);
    }
}

static void add_element(Draft *draft, const Dialect *dialect, const char *name, const json_t *value) {
    Fields fields = {.name = span_of(name), .value = value};
    add_mark(draft, dialect, MARK_KEY, fields);
    add_element_content(draft, dialect, value);
    add_mark(draft, dialect, MARK_VALUE_CLOSE, fields);
}

void draft_add_calls(Draft *draft, const Dialect *dialect, const json_t *calls, size_t first_number) {
    bool shared = dialect->marks[MARK_BETWEEN];
    size_t count = json_array_size(calls);
    for (size_t i = 0; i < count; i++) {
        const json_t *call = json_array_get(calls, i);
        json_t *arguments = json_object_get(call, "arguments");
        Fields fields = {.name = span_of_json(json_object_get(call, "name")),
                         .number = first_number + i,
                         .number_in_reply = i + 1,
                         .value = arguments};
        if (i > 0)
            add_mark(draft, dialect, shared ? MARK_BETWEEN : MARK_JOIN, fields);
        if (i == 0 || !shared) {
            add_mark(draft, dialect, MARK_ADDRESS, fields);
            add_mark(draft, dialect, MARK_OPENER, fields);
            add_mark(draft, dialect, MARK_SECTION_OPEN, fields);
        }
        add_mark(draft, dialect, MARK_HEAD, fields);
        if (dialect->arguments == ARGUMENTS_TAGGED)
            add_tagged(draft, dialect, arguments);
        else if (dialect->arguments == ARGUMENTS_BARE_KEYS)
            draft_add_bare_value(draft, dialect, arguments);
        else if (dialect->arguments == ARGUMENTS_ELEMENTS)
            add_element_content(draft, dialect, arguments);
        else if (dialect->compact_json)
            add_compact_json(draft, arguments);
        else
            draft_add_json(draft, arguments);
        add_mark(draft, dialect, MARK_TAIL, fields);
        if (i + 1 == count || !shared)
            add_mark(draft, dialect, MARK_SECTION_CLOSE, fields);
    }
}
