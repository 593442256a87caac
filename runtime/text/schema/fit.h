/* Rates how well a value fits a JSON Schema, to decide which of two readings of a text was meant. A schema
 * that is malformed or too large counts as fitting. */
#ifndef RUNTIME_TEXT_SCHEMA_FIT_H
#define RUNTIME_TEXT_SCHEMA_FIT_H

#include <jansson.h>

typedef enum {
    FIT_NONE,
    FIT_TYPE, /* of a type that the schema allows, but not valid */
    FIT_WHOLE,
} Fit;

/* Rates a value as the property `name` of the object that `root` describes. `root` may be NULL. */
Fit schema_property_fit(const json_t *root, const char *name, const json_t *value);

#endif
