/* Validates a finished value against a JSON Schema, by every keyword from draft 4 to 2020-12 but the dynamic
 * references. Keywords that are malformed are passed over. */
#ifndef RUNTIME_TEXT_SCHEMA_CHECK_H
#define RUNTIME_TEXT_SCHEMA_CHECK_H

#include "runtime/text/schema/document.h"

/* Set `document` and zero the rest. All the checks of one checker share a limit on work, beyond which none
 * passes. */
typedef struct {
    const SchemaDocument *document;
    const json_t *known_enum; /* a list that the value is known to be in, or NULL */
    size_t steps, depth;
    bool exhausted;
    /* Of the last check that failed. */
    const char *keyword;
    char place[128]; /* as a JSON Pointer */
} SchemaChecker;

bool schema_accepts(SchemaChecker *checker, const json_t *schema, const json_t *value);
/* The error names the keyword and the place. `what` says what the value is. */
Status schema_check(const json_t *schema, const json_t *value, const char *what);

#endif
