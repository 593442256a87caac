#include "runtime/text/schema/fit.h"

#include "io/base/basics.h"
#include "runtime/text/schema/check.h"

/* These bound the walk of a schema that refers to itself. */
enum { MAX_DEPTH = 128, MAX_STEPS = 1 << 14 };

typedef struct {
    SchemaChecker checker;
    size_t depth, steps;
} FitWalk;

/* What is being rated: a value of which only the part that the steps lead to is known. That part is `value`.
 */
typedef struct {
    const PathStep *steps;
    size_t count;
    const json_t *value;
} Subject;

static Fit judge(FitWalk *walk, const json_t *schema, Subject subject);

static Fit worse(Fit a, Fit b) {
    return a < b ? a : b;
}

static unsigned allowed_types(const json_t *schema) {
    const json_t *values = json_object_get(schema, "enum");
    const json_t *constant = json_object_get(schema, "const");
    unsigned stated = schema_stated_types(schema);
    unsigned listed = constant ? schema_type_of(constant) : 0;
    for (size_t i = 0; i < json_array_size(values); i++)
        listed |= schema_type_of(json_array_get(values, i));
    return (stated ? stated : TYPE_ANY) & (listed ? listed : TYPE_ANY);
}

static Fit judge_value(FitWalk *walk, const json_t *schema, const json_t *value) {
    if (!(allowed_types(schema) & schema_type_of(value)))
        return FIT_NONE;
    return schema_accepts(&walk->checker, schema, value) || walk->checker.exhausted ? FIT_WHOLE : FIT_TYPE;
}

static Fit judge_part(FitWalk *walk, const json_t *schema, Subject subject) {
    PathStep step = subject.steps[0];
    Subject part = {.steps = subject.steps + 1, .count = subject.count - 1, .value = subject.value};
    if (!(allowed_types(schema) & (step.name ? TYPE_OBJECT : TYPE_ARRAY)))
        return FIT_NONE;
    if (!step.name)
        return judge(walk, schema_item(schema, step.index), part);
    const json_t *schemas[MAX_PROPERTY_SCHEMAS];
    Fit fit = FIT_WHOLE;
    for (size_t i = schema_for_property(schema, step.name, schemas); i-- > 0;)
        fit = worse(fit, judge(walk, schemas[i], part));
    return fit;
}

static Fit judge_choice(FitWalk *walk, const json_t *branches, Subject subject) {
    Fit best = json_array_size(branches) ? FIT_NONE : FIT_WHOLE;
    for (size_t i = 0; best != FIT_WHOLE && i < json_array_size(branches); i++)
        best = (Fit)max_u64(best, judge(walk, json_array_get(branches, i), subject));
    return best;
}

static Fit judge(FitWalk *walk, const json_t *schema, Subject subject) {
    walk->steps++;
    if (walk->steps > MAX_STEPS || walk->depth == MAX_DEPTH || !json_is_object(schema))
        return json_is_false(schema) ? FIT_NONE : FIT_WHOLE;
    walk->depth++;
    Fit fit =
        subject.count > 0 ? judge_part(walk, schema, subject) : judge_value(walk, schema, subject.value);
    const json_t *parts = json_object_get(schema, "allOf");
    fit = worse(fit, judge(walk, schema_target(walk->checker.document, schema), subject));
    for (size_t i = 0; i < json_array_size(parts); i++)
        fit = worse(fit, judge(walk, json_array_get(parts, i), subject));
    fit = worse(fit, judge_choice(walk, json_object_get(schema, "anyOf"), subject));
    fit = worse(fit, judge_choice(walk, json_object_get(schema, "oneOf"), subject));
    walk->depth--;
    return fit;
}

Fit schema_place_fit(SchemaPlace place, const json_t *value) {
    SchemaDocument document;
    (void)schema_document_open(place.root, &document);
    Subject subject = {.steps = place.steps, .count = place.count, .value = value};
    Fit fit = judge(&(FitWalk){.checker.document = &document}, place.root, subject);
    schema_document_release(&document);
    return fit;
}
