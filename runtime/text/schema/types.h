/* What kinds of value a JSON Schema allows, and where its parts are. */
#ifndef RUNTIME_TEXT_SCHEMA_TYPES_H
#define RUNTIME_TEXT_SCHEMA_TYPES_H

#include "io/base/bytes.h"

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
/* Returns the TYPE_ flags that "type" and "nullable" allow, or 0 if the type is not one of JSON Schema's. */
unsigned schema_stated_types(const json_t *schema);
/* Returns the list of schemas for an array's first items, or NULL. */
const json_t *schema_leading_items(const json_t *schema);
/* Returns the schema for an item, or NULL. */
const json_t *schema_item(const json_t *schema, size_t index);

enum { MAX_PROPERTY_SCHEMAS = 64 };

/* Lists the schemas that apply to a property, and returns how many there are. */
size_t schema_for_property(const json_t *schema, const char *name, const json_t *found[MAX_PROPERTY_SCHEMAS]);
/* Returns the number under a keyword such as "minItems", or `fallback` if there is none. */
double schema_count(const json_t *schema, const char *keyword, double fallback);
/* Returns one of a number's four bounds, or NULL. In a malformed schema it may not be a number. */
const json_t *schema_bound(const json_t *schema, bool upper, bool exclusive);

#endif
