#include "formats/grammar/conjunction.h"

#include <math.h>

#include "io/basics.h"

/* Keywords that restrict a value in ways that sampling does not. "oneOf" is taken as "anyOf". */
static const char *const UNENFORCED[] = {"pattern",
                                         "format",
                                         "multipleOf",
                                         "uniqueItems",
                                         "contains",
                                         "minContains",
                                         "maxContains",
                                         "minProperties",
                                         "maxProperties",
                                         "patternProperties",
                                         "propertyNames",
                                         "dependentRequired",
                                         "dependentSchemas",
                                         "dependencies",
                                         "unevaluatedItems",
                                         "unevaluatedProperties",
                                         "oneOf",
                                         "not",
                                         "if",
                                         "$dynamicRef",
                                         "$recursiveRef"};

static Status note_keywords(const json_t *schema, const char *const *keywords, size_t count,
                            json_t *unenforced) {
    for (size_t i = 0; i < count; i++)
        if (json_object_get(schema, keywords[i]) &&
            json_object_set_new(unenforced, keywords[i], json_true()) != 0)
            return FAIL_NO_MEMORY();
    return STATUS_OK;
}

static Status check_shapes(const json_t *schema) {
    static const char *const lists[] = {"allOf", "anyOf", "oneOf", "enum", "prefixItems"};
    static const char *const numbers[] = {"minimum",   "maximum",  "minLength",
                                          "maxLength", "minItems", "maxItems"};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        if (json_object_get(schema, lists[i]) && !json_is_array(json_object_get(schema, lists[i])))
            return FAIL(STATUS_INVALID, "a schema's \"%s\" must be a list", lists[i]);
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        if (json_object_get(schema, numbers[i]) && !json_is_number(json_object_get(schema, numbers[i])))
            return FAIL(STATUS_INVALID, "a schema's \"%s\" must be a number", numbers[i]);
    if (json_object_get(schema, "properties") && !json_is_object(json_object_get(schema, "properties")))
        return FAIL(STATUS_INVALID, "a schema's \"properties\" must be an object");
    if (!schema_stated_types(schema))
        return FAIL(STATUS_INVALID,
                    "a schema's \"type\" must be null, boolean, integer, number, string, array or object");
    return STATUS_OK;
}

Status conjunction_add(Conjunction *all, const json_t *schema, const SchemaDocument *document) {
    if (json_is_false(schema))
        all->types = 0;
    if (!schema || json_is_boolean(schema))
        return STATUS_OK;
    if (!json_is_object(schema))
        return FAIL(STATUS_INVALID, "a schema must be an object, true or false");
    for (uint32_t i = 0; i < all->count; i++)
        if (all->schemas[i] == schema)
            return STATUS_OK;
    if (all->count == MAX_CONJUNCTS)
        return FAIL(STATUS_INVALID, "more than %d schemas apply to one value", MAX_CONJUNCTS);
    TRY(check_shapes(schema));
    TRY(note_keywords(schema, UNENFORCED, COUNT_OF(UNENFORCED), document->unenforced));
    all->schemas[all->count++] = schema;
    all->types &= schema_stated_types(schema);

    const json_t *reference = json_object_get(schema, "$ref"), *parts = json_object_get(schema, "allOf");
    const json_t *target = schema_resolve(document->root, span_of_json(reference));
    if (reference && !target)
        return FAIL(STATUS_INVALID, "the \"$ref\" \"%.200s\" points to nothing in the schema",
                    span_of_json(reference).data);
    TRY(conjunction_add(all, target, document));
    for (size_t i = 0; i < json_array_size(parts); i++)
        TRY(conjunction_add(all, json_array_get(parts, i), document));
    return STATUS_OK;
}

const json_t *conjunction_take_choice(Conjunction *all) {
    for (uint32_t i = 0; i < 2 * all->count; i++) {
        const json_t *branches = json_object_get(all->schemas[i / 2], i % 2 ? "oneOf" : "anyOf");
        if (branches && !(all->chosen >> i & 1)) {
            all->chosen |= (uint64_t)1 << i;
            return branches;
        }
    }
    return NULL;
}

/* The greatest lower bound; with a `sign` of -1, the least upper bound negated. */
static double tightest(const Conjunction *all, const char *inclusive, const char *exclusive, double sign) {
    double bound = -INFINITY;
    for (uint32_t i = 0; i < all->count; i++) {
        const json_t *closed = json_object_get(all->schemas[i], inclusive);
        const json_t *open = exclusive ? json_object_get(all->schemas[i], exclusive) : NULL;
        open = json_is_true(open) ? closed : open; /* as older drafts have it */
        if (closed)
            bound = fmax(bound, sign * json_number_value(closed));
        if (json_is_number(open))
            bound = fmax(bound, nextafter(sign * json_number_value(open), INFINITY));
    }
    return bound;
}

Bounds conjunction_number_bounds(const Conjunction *all) {
    return (Bounds){tightest(all, "minimum", "exclusiveMinimum", 1),
                    -tightest(all, "maximum", "exclusiveMaximum", -1)};
}

Bounds conjunction_count_bounds(const Conjunction *all, const char *least, const char *most) {
    return (Bounds){fmax(tightest(all, least, NULL, 1), 0), -tightest(all, most, NULL, -1)};
}

static bool within(double value, Bounds bounds) {
    return value >= bounds.low && value <= bounds.high;
}

static bool is_listed(const json_t *values, const json_t *value) {
    for (size_t i = 0; i < json_array_size(values); i++)
        if (json_equal(json_array_get(values, i), value))
            return true;
    return false;
}

bool conjunction_admits(const Conjunction *all, const json_t *value, const json_t *from) {
    size_t characters = 0;
    for (Span text = span_of_json(value); text.length; text = span_from(text, 1))
        characters += (text.data[0] & 0xC0) != 0x80;
    if (!(all->types & schema_type_of(value)) ||
        (json_is_number(value) && !within(json_number_value(value), conjunction_number_bounds(all))) ||
        (json_is_string(value) &&
         !within((double)characters, conjunction_count_bounds(all, "minLength", "maxLength"))))
        return false;
    for (uint32_t i = 0; i < all->count; i++) {
        const json_t *values = json_object_get(all->schemas[i], "enum"),
                     *constant = json_object_get(all->schemas[i], "const");
        if ((values && values != from && !is_listed(values, value)) ||
            (constant && !json_equal(constant, value)))
            return false;
    }
    return true;
}

Status conjunction_note_unchecked(const Conjunction *all, const json_t *value,
                                  const SchemaDocument *document) {
    static const char *const of_arrays[] = {"items", "prefixItems", "minItems", "maxItems"};
    static const char *const of_objects[] = {"properties", "required", "additionalProperties"};
    for (uint32_t i = 0; i < all->count; i++) {
        if (json_is_array(value))
            TRY(note_keywords(all->schemas[i], of_arrays, COUNT_OF(of_arrays), document->unenforced));
        if (json_is_object(value))
            TRY(note_keywords(all->schemas[i], of_objects, COUNT_OF(of_objects), document->unenforced));
    }
    return STATUS_OK;
}
