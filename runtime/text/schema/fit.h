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

/* A step into a value: to the property `name` or, if that is NULL, to the item `index`. */
typedef struct {
    const char *name;
    size_t index;
} PathStep;

/* A place inside the value that the schema `root` describes. `root` may be NULL. */
typedef struct {
    const json_t *root;
    const PathStep *steps;
    size_t count;
} SchemaPlace;

/* Rates a value as the one at this place. */
Fit schema_place_fit(SchemaPlace place, const json_t *value);

#endif
