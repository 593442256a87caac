#include "runtime/text/schema/types.h"

#include <math.h>
#include <stdlib.h>

#include "io/base/basics.h"
#include "io/base/big_integer.h"
#include "runtime/text/grammar/regex.h"

unsigned schema_type_of(const json_t *value) {
    switch (json_typeof(value)) {
    case JSON_OBJECT: return TYPE_OBJECT;
    case JSON_ARRAY: return TYPE_ARRAY;
    case JSON_STRING: return big_integer_digits(value) ? TYPE_INTEGER : TYPE_STRING;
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

/* Older drafts list the first items under "items". */
const json_t *schema_leading_items(const json_t *schema) {
    const json_t *items = json_object_get(schema, "items");
    return json_is_array(items) ? items : json_object_get(schema, "prefixItems");
}

const json_t *schema_item(const json_t *schema, size_t index) {
    const json_t *own = json_array_get(schema_leading_items(schema), index);
    const json_t *rest = json_object_get(schema, "items");
    if (own)
        return own;
    return json_is_array(rest) ? json_object_get(schema, "additionalItems") : rest;
}

size_t schema_for_property(const json_t *schema, const char *name,
                           const json_t *found[MAX_PROPERTY_SCHEMAS]) {
    size_t count = 0;
    const json_t *own = json_object_get(json_object_get(schema, "properties"), name);
    if (own)
        found[count++] = own;
    const char *pattern;
    json_t *member;
    json_object_foreach(json_object_get(schema, "patternProperties"), pattern, member) {
        if (count < MAX_PROPERTY_SCHEMAS && regex_finds(span_of(pattern), span_of(name)))
            found[count++] = member;
    }
    if (count == 0 && json_object_get(schema, "additionalProperties"))
        found[count++] = json_object_get(schema, "additionalProperties");
    return count;
}

double schema_count(const json_t *schema, const char *keyword, double fallback) {
    const json_t *count = json_object_get(schema, keyword);
    if (big_integer_digits(count))
        return strtod(big_integer_digits(count), NULL);
    return json_is_number(count) ? json_number_value(count) : fallback;
}

const json_t *schema_bound(const json_t *schema, bool upper, bool exclusive) {
    const json_t *closed = json_object_get(schema, upper ? "maximum" : "minimum");
    const json_t *open = json_object_get(schema, upper ? "exclusiveMaximum" : "exclusiveMinimum");
    /* Older drafts have a flag that makes the other bound exclusive. */
    if (json_is_true(open))
        return exclusive ? closed : NULL;
    return exclusive ? open : closed;
}
