/* What kinds of value a JSON Schema allows. */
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
/* What a property of the object that `root` describes may be, if it is spelled `value` with no quotes. */
unsigned schema_property_types(const json_t *root, Span name, Span value);

#endif
