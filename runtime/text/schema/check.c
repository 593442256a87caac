#include "runtime/text/schema/check.h"

#include <math.h>
#include <stdio.h>

#include "io/base/basics.h"
#include "runtime/text/grammar/regex.h"
#include "runtime/text/schema/decimal.h"
#include "runtime/text/schema/string_formats.h"

/* These bound the stack and the time that one checker can take. */
enum { MAX_DEPTH = 1024, MAX_STEPS = 1 << 24 };
/* Rough costs in steps, where comparing two values is one. A pattern is compiled anew for each use. */
enum { STEPS_OF_A_SCHEMA = 8, STEPS_OF_A_DECIMAL = 16, STEPS_OF_A_PATTERN = 200, CHARACTERS_PER_STEP = 64 };

/* One schema applied to one value. */
typedef struct {
    SchemaChecker *checker;
    const json_t *schema, *value;
    /* The names or indices that some keyword has dealt with, as an object's keys. NULL unless an
     * "unevaluated" keyword will ask. */
    json_t *evaluated;
} SchemaCheck;

static bool apply(SchemaChecker *checker, const json_t *schema, const json_t *value, json_t *evaluated);

static const json_t *keyword(const SchemaCheck *check, const char *name) {
    return json_object_get(check->schema, name);
}

/* Returns `holds`. If that is false, the keyword `name` is recorded as the one that failed. */
static bool expect(const SchemaCheck *check, bool holds, const char *name) {
    if (!holds) {
        check->checker->keyword = name;
        check->checker->place[0] = '\0';
    }
    return holds;
}

/* Counts work, and returns false once the checker has reached a limit. */
static bool spend(SchemaChecker *checker, size_t steps) {
    checker->steps += steps;
    checker->exhausted |= checker->steps > MAX_STEPS || checker->depth >= MAX_DEPTH;
    return !checker->exhausted;
}

static bool is_number(const json_t *value) {
    return schema_type_of(value) & (TYPE_INTEGER | TYPE_FRACTION);
}

static bool are_equal_numbers(const json_t *a, const json_t *b) {
    Decimal first;
    Decimal second;
    return decimal_of_json(a, &first) && decimal_of_json(b, &second) && decimal_compare(&first, &second) == 0;
}

/* Compares two values as JSON Schema does. Unlike json_equal, it takes 1 and 1.0 to be equal. */
static bool are_equal(SchemaChecker *checker, const json_t *a, const json_t *b) {
    if (!b || !spend(checker, 1))
        return false;
    if (json_typeof(a) != json_typeof(b))
        return is_number(a) && is_number(b) && spend(checker, STEPS_OF_A_DECIMAL) && are_equal_numbers(a, b);
    if (!json_is_array(a) && !json_is_object(a))
        return json_equal(a, b);
    bool equal = json_array_size(a) == json_array_size(b) && json_object_size(a) == json_object_size(b);
    for (size_t i = 0; equal && i < json_array_size(a); i++)
        equal = are_equal(checker, json_array_get(a, i), json_array_get(b, i));
    const char *name;
    json_t *member;
    json_object_foreach((json_t *)a, name, member) {
        equal = equal && are_equal(checker, member, json_object_get(b, name));
    }
    return equal;
}

static bool check_listed_values(const SchemaCheck *check) {
    const json_t *values = keyword(check, "enum");
    bool listed = !json_is_array(values) || values == check->checker->known_enum;
    for (size_t i = 0; !listed && i < json_array_size(values); i++)
        listed = are_equal(check->checker, check->value, json_array_get(values, i));
    const json_t *constant = keyword(check, "const");
    return expect(check, listed, "enum") &&
           expect(check, !constant || are_equal(check->checker, check->value, constant), "const");
}

static bool check_count(const SchemaCheck *check, size_t count, const char *least, const char *most) {
    return expect(check, (double)count >= schema_count(check->schema, least, 0), least) &&
           expect(check, (double)count <= schema_count(check->schema, most, INFINITY), most);
}

static bool check_number(const SchemaCheck *check) {
    static const char *const names[2][2] = {{"minimum", "exclusiveMinimum"}, {"maximum", "exclusiveMaximum"}};
    Decimal value;
    Decimal other;
    bool readable = decimal_of_json(check->value, &value);
    for (int upper = 0; upper < 2; upper++) {
        for (int exclusive = 0; exclusive < 2; exclusive++) {
            if (!decimal_of_json(schema_bound(check->schema, upper, exclusive), &other))
                continue;
            int beyond = 1;
            if (readable)
                beyond = upper ? decimal_compare(&value, &other) : decimal_compare(&other, &value);
            if (!expect(check, exclusive ? beyond < 0 : beyond <= 0, names[upper][exclusive]))
                return false;
        }
    }
    if (schema_count(check->schema, "multipleOf", 0) <= 0 ||
        !decimal_of_json(keyword(check, "multipleOf"), &other))
        return true;
    spend(check->checker, strlen(other.whole) * strlen(other.whole) + strlen(other.fraction));
    return expect(check, readable && decimal_is_multiple(&value, &other), "multipleOf");
}

static bool has_pattern(const SchemaCheck *check, Span pattern) {
    Span text = span_of_json(check->value);
    return pattern.length == 0 ||
           (spend(check->checker, STEPS_OF_A_PATTERN + text.length) && regex_finds(pattern, text));
}

static bool check_string(const SchemaCheck *check) {
    size_t characters = 0;
    for (Span text = span_of_json(check->value); text.length; text = span_from(text, 1))
        if ((text.data[0] & 0xC0) != 0x80)
            characters++;
    spend(check->checker, characters / CHARACTERS_PER_STEP);
    return check_count(check, characters, "minLength", "maxLength") &&
           expect(check, has_pattern(check, span_of_json(keyword(check, "pattern"))), "pattern") &&
           expect(check, has_pattern(check, schema_format_pattern(check->schema)), "format");
}

/* Applies a schema to an item or a member. `by` is the keyword to blame if that schema is `false`. */
static bool check_part(const SchemaCheck *check, const char *by, const json_t *schema, const char *name,
                       const json_t *part) {
    SchemaChecker *checker = check->checker;
    if (expect(check, !json_is_false(schema), by) && apply(checker, schema, part, NULL)) {
        if (schema && check->evaluated)
            json_object_set_new_nocheck(check->evaluated, name, json_null());
        return true;
    }
    char inner[sizeof checker->place];
    memcpy(inner, checker->place, sizeof inner);
    if (snprintf(checker->place, sizeof checker->place, "/%s%s", name, inner) >= (int)sizeof inner)
        checker->place[utf8_valid_length(span_of(checker->place))] = '\0';
    return false;
}

typedef struct {
    char text[24];
} IndexName;

static IndexName name_of_index(size_t index) {
    IndexName name;
    snprintf(name.text, sizeof name.text, "%zu", index);
    return name;
}

static bool has_unique_items(const SchemaCheck *check) {
    for (size_t i = 0; i < json_array_size(check->value) && !check->checker->exhausted; i++)
        for (size_t earlier = 0; earlier < i; earlier++)
            if (are_equal(check->checker, json_array_get(check->value, earlier),
                          json_array_get(check->value, i)))
                return false;
    return true;
}

static bool check_contains(const SchemaCheck *check) {
    const json_t *wanted = keyword(check, "contains");
    size_t found = 0;
    for (size_t i = 0; i < json_array_size(check->value); i++)
        if (check_part(check, "contains", wanted, name_of_index(i).text, json_array_get(check->value, i)))
            found++;
    return expect(check, found > 0 || keyword(check, "minContains"), "contains") &&
           check_count(check, found, "minContains", "maxContains");
}

static bool check_array(const SchemaCheck *check) {
    size_t count = json_array_size(check->value);
    for (size_t i = 0; i < count; i++)
        if (!check_part(check, "items", schema_item(check->schema, i), name_of_index(i).text,
                        json_array_get(check->value, i)))
            return false;
    return check_count(check, count, "minItems", "maxItems") &&
           expect(check, !json_is_true(keyword(check, "uniqueItems")) || has_unique_items(check),
                  "uniqueItems") &&
           (!keyword(check, "contains") || check_contains(check));
}

static bool has_all(const SchemaCheck *check, const json_t *names) {
    spend(check->checker, json_array_size(names));
    for (size_t i = 0; i < json_array_size(names); i++)
        if (!json_object_get(check->value, span_of_json(json_array_get(names, i)).data))
            return false;
    return true;
}

static bool check_member(const SchemaCheck *check, const char *name, const json_t *member) {
    static const char *const dependents[] = {"dependentRequired", "dependentSchemas", "dependencies"};
    const json_t *schemas[MAX_PROPERTY_SCHEMAS];
    if (!spend(check->checker,
               1 + STEPS_OF_A_PATTERN * json_object_size(keyword(check, "patternProperties"))))
        return false;
    size_t count = schema_for_property(check->schema, name, schemas);
    for (size_t i = 0; i < count; i++) {
        bool named = json_object_get(keyword(check, "properties"), name);
        if (!check_part(check, named ? "properties" : "additionalProperties", schemas[i], name, member))
            return false;
    }
    for (size_t i = 0; i < COUNT_OF(dependents); i++) {
        const json_t *needs = json_object_get(keyword(check, dependents[i]), name);
        bool met = json_is_array(needs) ? has_all(check, needs)
                                        : apply(check->checker, needs, check->value, check->evaluated);
        if (!expect(check, met, dependents[i]))
            return false;
    }
    if (!keyword(check, "propertyNames"))
        return true;
    json_t *text = json_string(name);
    bool allowed = text && apply(check->checker, keyword(check, "propertyNames"), text, NULL);
    json_decref(text);
    return expect(check, allowed, "propertyNames");
}

static bool check_object(const SchemaCheck *check) {
    const char *name;
    json_t *member;
    json_object_foreach((json_t *)check->value, name, member) {
        if (!check_member(check, name, member))
            return false;
    }
    return expect(check, has_all(check, keyword(check, "required")), "required") &&
           check_count(check, json_object_size(check->value), "minProperties", "maxProperties");
}

static bool also_fits(const SchemaCheck *check, const json_t *schema) {
    return apply(check->checker, schema, check->value, check->evaluated);
}

static size_t count_fitting(const SchemaCheck *check, const json_t *branches, size_t enough) {
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(branches) && count < enough; i++)
        if (also_fits(check, json_array_get(branches, i)))
            count++;
    return count;
}

/* Checks the keywords that apply other schemas to the same value. */
static bool check_combinations(const SchemaCheck *check) {
    const json_t *all = keyword(check, "allOf");
    for (size_t i = 0; i < json_array_size(all); i++)
        if (!also_fits(check, json_array_get(all, i)))
            return false;
    const json_t *any = keyword(check, "anyOf");
    const json_t *one = keyword(check, "oneOf");
    const json_t *excluded = keyword(check, "not");
    const json_t *condition = keyword(check, "if");
    const char *branch = condition && also_fits(check, condition) ? "then" : "else";
    return also_fits(check, schema_target(check->checker->document, check->schema)) &&
           expect(check,
                  !json_is_array(any) || count_fitting(check, any, check->evaluated ? SIZE_MAX : 1) > 0,
                  "anyOf") &&
           expect(check, !json_is_array(one) || count_fitting(check, one, 2) == 1, "oneOf") &&
           expect(check, !excluded || !apply(check->checker, excluded, check->value, NULL), "not") &&
           expect(check, !condition || also_fits(check, keyword(check, branch)), branch);
}

static bool check_unless_evaluated(const SchemaCheck *check, const char *by, const char *name,
                                   const json_t *part) {
    return json_object_get(check->evaluated, name) || check_part(check, by, keyword(check, by), name, part);
}

static bool check_unevaluated(const SchemaCheck *check) {
    for (size_t i = 0; i < json_array_size(check->value); i++)
        if (!check_unless_evaluated(check, "unevaluatedItems", name_of_index(i).text,
                                    json_array_get(check->value, i)))
            return false;
    const char *name;
    json_t *member;
    json_object_foreach((json_t *)check->value, name, member) {
        if (!check_unless_evaluated(check, "unevaluatedProperties", name, member))
            return false;
    }
    return true;
}

static bool check_all(const SchemaCheck *check) {
    unsigned type = schema_type_of(check->value);
    unsigned stated = schema_stated_types(check->schema);
    if (!expect(check, stated == 0 || (stated & type), "type") || !check_listed_values(check))
        return false;
    if (is_number(check->value) && !check_number(check))
        return false;
    if (type == TYPE_STRING && !check_string(check))
        return false;
    if (type == TYPE_ARRAY && !check_array(check))
        return false;
    if (type == TYPE_OBJECT && !check_object(check))
        return false;
    return check_combinations(check) && (!check->evaluated || check_unevaluated(check));
}

/* Returns whether the value fits the schema. If it does, the members or items that the schema dealt with are
 * added to `evaluated`, which may be NULL. */
static bool apply(SchemaChecker *checker, const json_t *schema, const json_t *value, json_t *evaluated) {
    SchemaCheck check = {.checker = checker, .schema = schema, .value = value};
    if (!json_is_object(schema))
        return expect(&check, !json_is_false(schema), "false");
    if (!spend(checker, STEPS_OF_A_SCHEMA))
        return false;
    if (evaluated || keyword(&check, "unevaluatedItems") || keyword(&check, "unevaluatedProperties"))
        check.evaluated = json_object();
    checker->depth++;
    bool fits = check_all(&check);
    checker->depth--;
    if (fits && evaluated)
        json_object_update(evaluated, check.evaluated);
    json_decref(check.evaluated);
    return fits;
}

bool schema_accepts(SchemaChecker *checker, const json_t *schema, const json_t *value) {
    return apply(checker, schema, value, NULL) && !checker->exhausted;
}

Status schema_check(const json_t *schema, const json_t *value, const char *what) {
    SchemaDocument document;
    (void)schema_document_open(schema, &document);
    SchemaChecker checker = {.document = &document};
    bool fits = schema_accepts(&checker, schema, value);
    schema_document_release(&document);
    if (checker.exhausted)
        return FAIL(STATUS_INVALID,
                    "%s cannot be checked against its schema within the limits of %d steps and %d levels",
                    what, MAX_STEPS, MAX_DEPTH);
    if (!fits)
        return FAIL(STATUS_INVALID, "%s breaks its schema's \"%s\"%s%s", what, checker.keyword,
                    checker.place[0] ? " at " : "", checker.place);
    return STATUS_OK;
}
