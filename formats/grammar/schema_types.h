/* What kinds of value a JSON Schema allows, and where its parts are. */
#ifndef FORMATS_GRAMMAR_SCHEMA_TYPES_H
#define FORMATS_GRAMMAR_SCHEMA_TYPES_H

#include "formats/tokenizer/bytes.h"

enum {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8,
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_ANY = 127,
};

unsigned schema_type_of(const json_t *value);
/* From "type" and "nullable" alone. 0 if the type is not one of JSON Schema's. */
unsigned schema_stated_types(const json_t *schema);
/* What a "$ref" such as "#/$defs/a" points to, or NULL. */
const json_t *schema_resolve(const json_t *root, Span reference);
/* The list of schemas for an array's first items, or NULL. */
const json_t *schema_leading_items(const json_t *schema);
/* The schema for an item or a property, or NULL. A NULL name stands for any property that is not named. */
const json_t *schema_item(const json_t *schema, size_t index);
const json_t *schema_property(const json_t *schema, const char *name);

#endif
