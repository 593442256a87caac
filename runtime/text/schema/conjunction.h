/* The schemas that one value must satisfy all at once, gathered through "$ref" and "allOf". */
#ifndef RUNTIME_TEXT_SCHEMA_CONJUNCTION_H
#define RUNTIME_TEXT_SCHEMA_CONJUNCTION_H

#include "runtime/text/schema/document.h"

enum { MAX_CONJUNCTS = 32 };

typedef struct {
    const json_t *schemas[MAX_CONJUNCTS];
    uint32_t count;
    uint64_t chosen; /* two bits a schema: its "anyOf" and its "oneOf" have had a branch added */
    unsigned types;  /* that are still possible */
} Conjunction;

/* NULL adds nothing. */
Status conjunction_add(Conjunction *all, const json_t *schema, const SchemaDocument *document);
/* The branches of a choice that is still open, which then counts as made. NULL if there is none. */
const json_t *conjunction_take_choice(Conjunction *all);

/* Inclusive. */
typedef struct {
    uint32_t least, most;
} Counts;

/* From a pair such as "minItems" and "maxItems". No limit is REPEAT_UNBOUNDED. */
Counts conjunction_counts(const Conjunction *all, const char *least, const char *most);

#endif
