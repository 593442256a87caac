/* Reads a tool call's arguments in the style ARGUMENTS_ELEMENTS, where objects and lists are nested tags. The
 * tags say nothing of types, so the tool's schema decides what each element means. */
#include <stdio.h>

#include "io/base/basics.h"
#include "runtime/text/reply/call_reader.h"

/* Elements that nest deeper than this are not read as a call. It bounds the recursion. */
enum { MAX_ELEMENT_DEPTH = 64 };
/* A lone item may be read again as an object's property. Without a limit, the work could double at each
 * level. */
enum { MAX_SECOND_READINGS = 256 };

typedef struct {
    CallReader *reader;
    const json_t *parameters;
    /* The way from the arguments to the element that is being read. */
    PathStep steps[MAX_ELEMENT_DEPTH];
    size_t depth;
    size_t second_readings;
} ElementReader;

static bool read_element(ElementReader *elements, Span name, json_t **value);

static SchemaPlace current_place(const ElementReader *elements) {
    return (SchemaPlace){.root = elements->parameters, .steps = elements->steps, .count = elements->depth};
}

/* Consumes a tag that opens an element. Closing tags and the head of the next call begin in the same way. */
static bool take_opening_tag(CallReader *reader, Span *name) {
    Span closing = mark_literal_start(reader_mark(reader, MARK_VALUE_CLOSE));
    Captures key = {0};
    if (reader_sees_text(reader, closing) || reader_sees(reader, MARK_HEAD) ||
        !reader_take_mark(reader, MARK_KEY, &key))
        return false;
    *name = key.name;
    return true;
}

/* Consumes the tag that closes an element. Any name will do, because a grammar cannot make a name that the
 * schema does not list come twice. The end of the call is no such tag. */
static bool take_closing_tag(CallReader *reader, Span name) {
    CallReader ahead = *reader;
    Captures key = {0};
    if (!reader_take_mark(&ahead, MARK_VALUE_CLOSE, &key)) {
        reader->needs_more_text = ahead.needs_more_text;
        return false;
    }
    bool ends_call = reader_sees(reader, MARK_TAIL) || reader_sees(reader, MARK_SECTION_CLOSE);
    if (ends_call && !span_equal(key.name, name))
        return false;
    reader->rest = ahead.rest;
    return true;
}

/* Reads the elements that come next into `container`, which is a list, an object, or NULL while nothing is
 * built. *only_items says whether all of them are named as a list's items are. */
static bool read_children(ElementReader *elements, json_t *container, bool *only_items) {
    *only_items = true;
    if (elements->depth == MAX_ELEMENT_DEPTH)
        return false;
    bool is_list = json_is_array(container);
    for (Span name; take_opening_tag(elements->reader, &name);) {
        char key[MAX_CALL_NAME + 1];
        snprintf(key, sizeof key, "%.*s", (int)name.length, name.data);
        *only_items &= span_equal(name, span_of(ITEM_ELEMENT));
        elements->steps[elements->depth++] =
            (PathStep){.name = is_list ? NULL : key, .index = json_array_size(container)};
        json_t *value = NULL;
        bool good = read_element(elements, name, &value);
        elements->steps[--elements->depth] = (PathStep){0};
        if (good && container)
            good =
                (is_list ? json_array_append(container, value) : json_object_set(container, key, value)) == 0;
        json_decref(value);
        if (!good)
            return false;
    }
    return true;
}

static Fit fit_here(const ElementReader *elements, const json_t *value) {
    return value ? schema_place_fit(current_place(elements), value) : FIT_NONE;
}

/* Reads the elements that come next into a new container, which it takes over. Returns NULL on failure. */
static json_t *build_from_children(ElementReader *elements, json_t *container) {
    bool only_items;
    if (container && read_children(elements, container, &only_items))
        return container;
    json_decref(container);
    return NULL;
}

/* Builds a list or an object of the elements that come next. Items make a list, unless the schema wants an
 * object, which may have a property of that name. */
static json_t *build_container(ElementReader *elements) {
    CallReader *reader = elements->reader;
    Span start = reader->rest;
    CallReader ahead = {.context = reader->context, .rest = start};
    bool only_items;
    read_children(&(ElementReader){.reader = &ahead}, NULL, &only_items);
    json_t *list = json_array();
    if (!only_items || fit_here(elements, list) == FIT_NONE) {
        json_decref(list);
        return build_from_children(elements, json_object());
    }
    list = build_from_children(elements, list);
    if (json_array_size(list) != 1 || elements->second_readings == MAX_SECOND_READINGS ||
        fit_here(elements, list) == FIT_WHOLE)
        return list;
    elements->second_readings++;
    reader->rest = start;
    json_t *object = build_from_children(elements, json_object());
    bool is_object = fit_here(elements, object) == FIT_WHOLE;
    json_decref(is_object ? list : object);
    return is_object ? object : list;
}

/* Returns what an element with nothing but blanks in it stands for. The template writes an empty string, an
 * empty list, an empty object and null all in that way, so the first that fits the schema best is taken. */
static json_t *empty_value(SchemaPlace place, Span blanks) {
    json_t *readings[] = {string_of_reply(blanks), json_array(), json_object(), json_null()};
    json_t *best = NULL;
    Fit best_fit = FIT_NONE;
    for (size_t i = 0; i < COUNT_OF(readings); i++) {
        Fit fit = readings[i] ? schema_place_fit(place, readings[i]) : FIT_NONE;
        if (i == 0 || fit > best_fit) {
            best = readings[i];
            best_fit = fit;
        }
    }
    json_incref(best);
    for (size_t i = 0; i < COUNT_OF(readings); i++)
        json_decref(readings[i]);
    return best;
}

/* Reads an element from just after its opening tag. */
static bool read_element(ElementReader *elements, Span name, json_t **value) {
    CallReader *reader = elements->reader;
    CallReader ahead = *reader;
    Span child;
    if (take_opening_tag(&ahead, &child)) {
        bool only_items;
        *value = reader->building ? build_container(elements) : NULL;
        bool good = reader->building ? *value != NULL : read_children(elements, NULL, &only_items);
        return good && take_closing_tag(reader, name);
    }
    reader->needs_more_text = ahead.needs_more_text;
    size_t length = span_find(reader->rest, mark_literal_start(reader_mark(reader, MARK_KEY)));
    if (length == reader->rest.length) {
        reader->needs_more_text = true;
        return false;
    }
    Span text = span_slice(reader->rest, 0, length);
    reader->rest = span_from(reader->rest, length);
    /* A text cannot hold a tag, so its end is clear even if the model left the closing tag out. */
    take_closing_tag(reader, name);
    if (!reader->building)
        return true;
    SchemaPlace place = current_place(elements);
    *value = span_trim(text).length > 0 ? value_by_schema(text, place) : empty_value(place, text);
    return *value != NULL;
}

bool read_element_arguments(CallReader *reader, const json_t *tool, json_t **arguments) {
    ElementReader elements = {.reader = reader, .parameters = json_object_get(tool, "parameters")};
    bool only_items;
    if (reader->building)
        *arguments = json_object();
    return read_children(&elements, *arguments, &only_items);
}
