#include "runtime/text/schema/conjunction.h"

#include <math.h>

#include "runtime/text/grammar/grammar.h"

Status conjunction_add(Conjunction *all, const json_t *schema, const SchemaDocument *document) {
    if (json_is_false(schema))
        all->types = 0;
    if (!json_is_object(schema))
        return STATUS_OK;
    for (uint32_t i = 0; i < all->count; i++)
        if (all->schemas[i] == schema)
            return STATUS_OK;
    if (all->count == MAX_CONJUNCTS)
        return FAIL(STATUS_INVALID, "more than %d schemas apply to one value", MAX_CONJUNCTS);
    all->schemas[all->count++] = schema;
    all->types &= schema_stated_types(schema);

    const json_t *parts = json_object_get(schema, "allOf");
    TRY(conjunction_add(all, schema_target(document, schema), document));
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

Counts conjunction_counts(const Conjunction *all, const char *least, const char *most) {
    double low = 0;
    double high = REPEAT_UNBOUNDED;
    for (uint32_t i = 0; i < all->count; i++) {
        low = fmax(low, schema_count(all->schemas[i], least, 0));
        high = fmin(high, schema_count(all->schemas[i], most, INFINITY));
    }
    return (Counts){.least = (uint32_t)fmin(ceil(low), REPEAT_UNBOUNDED), .most = (uint32_t)fmax(high, 0)};
}
