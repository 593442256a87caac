#include "formats/grammar/schema_types.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

#include "io/basics.h"

enum { MAX_SEGMENT = 512 };

unsigned schema_type_of(const json_t *value) {
    switch (json_typeof(value)) {
    case JSON_OBJECT: return TYPE_OBJECT;
    case JSON_ARRAY: return TYPE_ARRAY;
    case JSON_STRING: return TYPE_STRING;
    case JSON_INTEGER: return TYPE_INTEGER;
    case JSON_REAL:
        return json_real_value(value) == floor(json_real_value(value)) ? TYPE_INTEGER : TYPE_FRACTION;
    case JSON_NULL: return TYPE_NULL;
    default: return TYPE_BOOLEAN;
    }
}

static unsigned named_type(const json_t *name) {
    static const struct {
        const char *name;
        unsigned types;
    } table[] = {{"null", TYPE_NULL},
                 {"boolean", TYPE_BOOLEAN},
                 {"integer", TYPE_INTEGER},
                 {"string", TYPE_STRING},
                 {"array", TYPE_ARRAY},
                 {"object", TYPE_OBJECT},
                 {"number", TYPE_INTEGER | TYPE_FRACTION}};
    for (size_t i = 0; json_is_string(name) && i < COUNT_OF(table); i++)
        if (strcasecmp(json_string_value(name), table[i].name) == 0)
            return table[i].types;
    return 0;
}

unsigned schema_stated_types(const json_t *schema) {
    const json_t *type = json_object_get(schema, "type");
    unsigned types = type ? named_type(type) : TYPE_ANY;
    for (size_t i = 0; i < json_array_size(type); i++)
        types |= named_type(json_array_get(type, i));
    return types && json_is_true(json_object_get(schema, "nullable")) ? types | TYPE_NULL : types;
}

/* Undoes the escapes of a URI and of a JSON Pointer. */
static bool decode_segment(Span segment, char *key) {
    if (segment.length >= MAX_SEGMENT)
        return false;
    for (size_t at = 0; at < segment.length; at++) {
        const char *text = segment.data + at;
        if (text[0] == '~' && at + 1 < segment.length) {
            *key++ = segment.data[++at] == '1' ? '/' : '~';
        } else if (text[0] == '%' && at + 2 < segment.length && isxdigit((unsigned char)text[1])) {
            *key++ = (char)strtol((char[]){text[1], text[2], '\0'}, NULL, 16);
            at += 2;
        } else {
            *key++ = text[0];
        }
    }
    *key = '\0';
    return true;
}

const json_t *schema_resolve(const json_t *root, Span reference) {
    Span slash = span_of("/");
    if (!span_starts(reference, span_of("#")))
        return NULL;
    for (Span rest = span_from(reference, 1); root && rest.length;) {
        char key[MAX_SEGMENT];
        size_t end = 1 + span_find(span_from(rest, 1), slash);
        if (!span_starts(rest, slash) || !decode_segment(span_slice(rest, 1, end), key))
            return NULL;
        root =
            json_is_array(root) ? json_array_get(root, strtoul(key, NULL, 10)) : json_object_get(root, key);
        rest = span_from(rest, end);
    }
    return root;
}

/* Older drafts list the first items under "items". */
const json_t *schema_leading_items(const json_t *schema) {
    const json_t *items = json_object_get(schema, "items");
    return json_is_array(items) ? items : json_object_get(schema, "prefixItems");
}

const json_t *schema_item(const json_t *schema, size_t index) {
    const json_t *own = json_array_get(schema_leading_items(schema), index);
    const json_t *rest = json_object_get(schema, "items");
    return own ? own : json_is_array(rest) ? json_object_get(schema, "additionalItems") : rest;
}

const json_t *schema_property(const json_t *schema, const char *name) {
    const json_t *own = name ? json_object_get(json_object_get(schema, "properties"), name) : NULL;
    return own ? own : json_object_get(schema, "additionalProperties");
}
