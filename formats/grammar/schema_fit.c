#include "formats/grammar/schema_fit.h"

#include "formats/grammar/conjunction.h"
#include "io/basics.h"

/* These bound the walk of a schema that refers to itself. */
enum { MAX_DEPTH = 512, MAX_STEPS = 1 << 18 };

typedef struct {
    const json_t *root;
    size_t depth, steps;
} Walk;

/* A value; or with a `name`, an object of which only this property is known. */
typedef struct {
    const char *name;
    const json_t *value;
} Subject;

static Fit judge(Walk *walk, const json_t *schema, Subject subject);

static Fit worse(Fit a, Fit b) {
    return a < b ? a : b;
}

static bool is_valid(Walk *walk, const json_t *schema, const json_t *value) {
    return judge(walk, schema, (Subject){.value = value}) == FIT_WHOLE;
}

static bool has_valid_items(Walk *walk, const Conjunction *one, const json_t *array) {
    Bounds bounds = conjunction_count_bounds(one, "minItems", "maxItems");
    size_t count = json_array_size(array);
    bool valid = (double)count >= bounds.low && (double)count <= bounds.high;
    for (size_t i = 0; valid && i < count; i++)
        valid = is_valid(walk, schema_item(one->schemas[0], i), json_array_get(array, i));
    return valid;
}

static bool has_valid_members(Walk *walk, const json_t *schema, const json_t *object) {
    const json_t *required = json_object_get(schema, "required");
    for (size_t i = 0; i < json_array_size(required); i++, walk->steps++)
        if (!json_object_get(object, json_string_value(json_array_get(required, i))))
            return false;
    const char *name;
    json_t *member;
    json_object_foreach((json_t *)object, name, member) {
        if (!is_valid(walk, schema_property(schema, name), member))
            return false;
    }
    return true;
}

static unsigned allowed_types(const json_t *schema) {
    const json_t *values = json_object_get(schema, "enum"), *constant = json_object_get(schema, "const");
    unsigned stated = schema_stated_types(schema), listed = constant ? schema_type_of(constant) : 0;
    for (size_t i = 0; i < json_array_size(values); i++)
        listed |= schema_type_of(json_array_get(values, i));
    return (stated ? stated : TYPE_ANY) & (listed ? listed : TYPE_ANY);
}

/* By the keywords that do not bring in other schemas for the same value. */
static Fit judge_alone(Walk *walk, const json_t *schema, const json_t *value) {
    Conjunction one = {.schemas = {schema}, .count = 1, .types = allowed_types(schema)};
    walk->steps += json_array_size(json_object_get(schema, "enum")) + json_string_length(value) / 256;
    if (!(one.types & schema_type_of(value)))
        return FIT_NONE;
    bool valid = conjunction_admits(&one, value, NULL) &&
                 (!json_is_array(value) || has_valid_items(walk, &one, value)) &&
                 (!json_is_object(value) || has_valid_members(walk, schema, value));
    return valid ? FIT_WHOLE : FIT_TYPE;
}

static Fit judge_choice(Walk *walk, const json_t *branches, Subject subject) {
    Fit best = json_array_size(branches) ? FIT_NONE : FIT_WHOLE;
    for (size_t i = 0; best != FIT_WHOLE && i < json_array_size(branches); i++)
        best = (Fit)max_u64(best, judge(walk, json_array_get(branches, i), subject));
    return best;
}

static Fit judge(Walk *walk, const json_t *schema, Subject subject) {
    if (++walk->steps > MAX_STEPS || walk->depth == MAX_DEPTH || !json_is_object(schema))
        return json_is_false(schema) ? FIT_NONE : FIT_WHOLE;
    walk->depth++;
    Fit fit = subject.name
                  ? judge(walk, schema_property(schema, subject.name), (Subject){.value = subject.value})
                  : judge_alone(walk, schema, subject.value);
    const json_t *parts = json_object_get(schema, "allOf");
    const json_t *target = schema_resolve(walk->root, span_of_json(json_object_get(schema, "$ref")));
    fit = worse(fit, judge(walk, target, subject));
    for (size_t i = 0; i < json_array_size(parts); i++)
        fit = worse(fit, judge(walk, json_array_get(parts, i), subject));
    fit = worse(fit, judge_choice(walk, json_object_get(schema, "anyOf"), subject));
    fit = worse(fit, judge_choice(walk, json_object_get(schema, "oneOf"), subject));
    walk->depth--;
    return fit;
}

Fit schema_property_fit(const json_t *root, const char *name, const json_t *value) {
    return judge(&(Walk){.root = root}, root, (Subject){name, value});
}
