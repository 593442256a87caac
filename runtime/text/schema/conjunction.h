/* The schemas that one value must satisfy all at once, gathered through "$ref" and "allOf". */
#ifndef RUNTIME_TEXT_SCHEMA_CONJUNCTION_H
#define RUNTIME_TEXT_SCHEMA_CONJUNCTION_H

#include "runtime/text/schema/document.h"

enum { MAX_CONJUNCTS = 32 };

typedef struct {
    const json_t *schemas[MAX_CONJUNCTS];
    uint32_t count;
    uint64_t chosen; /* two bits a schema: its "anyOf" and its "oneOf" have had a branch added */
    unsigned types;  /* the TYPE_ flags that every schema allows */
} Conjunction;

/* Adds a schema, and those that its "$ref" and "allOf" bring in. A NULL schema adds nothing. */
Status conjunction_add(Conjunction *all, const json_t *schema, const SchemaDocument *document);
/* Returns the branches of the next "anyOf" or "oneOf" that has not been taken, and marks it as taken. Returns
 * NULL if none is left. */
const json_t *conjunction_take_choice(Conjunction *all);

/* A range that includes both of its ends. */
typedef struct {
    uint32_t least, most;
} Counts;

/* Returns the range that all the schemas allow by a pair of keywords such as "minItems" and "maxItems". With
 * no upper limit, `most` is REPEAT_UNBOUNDED. */
Counts conjunction_counts(const Conjunction *all, const char *least, const char *most);

#endif
