/* The schemas that one value must satisfy all at once, gathered through "$ref" and "allOf". */
#ifndef FORMATS_GRAMMAR_CONJUNCTION_H
#define FORMATS_GRAMMAR_CONJUNCTION_H

#include "formats/grammar/schema_types.h"

enum { MAX_CONJUNCTS = 32 };

typedef struct {
    const json_t *schemas[MAX_CONJUNCTS];
    uint32_t count;
    uint64_t chosen; /* two bits a schema: its "anyOf" and its "oneOf" have had a branch added */
    unsigned types;  /* that are still possible */
} Conjunction;

typedef struct {
    const json_t *root;
    json_t *unenforced; /* an object, which gains a member for each keyword that is not enforced */
} SchemaDocument;

/* NULL adds nothing. */
Status conjunction_add(Conjunction *all, const json_t *schema, const SchemaDocument *document);
/* The branches of a choice that is still open, which then counts as made. NULL if there is none. */
const json_t *conjunction_take_choice(Conjunction *all);

/* Inclusive. */
typedef struct {
    double low, high;
} Bounds;

Bounds conjunction_number_bounds(const Conjunction *all);
/* From a pair such as "minItems" and "maxItems". */
Bounds conjunction_count_bounds(const Conjunction *all, const char *least, const char *most);
/* Whether a "const", or a value `from` an "enum", meets the types, the bounds and the other lists. */
bool conjunction_admits(const Conjunction *all, const json_t *value, const json_t *from);
/* Counts the keywords that say what is inside such a value as not enforced. */
Status conjunction_note_unchecked(const Conjunction *all, const json_t *value,
                                  const SchemaDocument *document);

#endif
