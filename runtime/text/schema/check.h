/* Validates a finished value against a JSON Schema, by every keyword from draft 4 to 2020-12 but the dynamic
 * references. Keywords that are malformed are passed over. */
#ifndef RUNTIME_TEXT_SCHEMA_CHECK_H
#define RUNTIME_TEXT_SCHEMA_CHECK_H

#include "runtime/text/schema/document.h"

/* The caller sets `document` and zeroes the rest. All the checks of one checker share a limit on work. Once
 * that is reached, `exhausted` is set and every check fails. */
typedef struct {
    const SchemaDocument *document;
    const json_t *known_enum; /* a list that the value is known to be in, or NULL */
    size_t steps, depth;
    bool exhausted;
    /* These say which keyword the last failed check broke, and where in the value. */
    const char *keyword;
    char place[128]; /* as a JSON Pointer */
} SchemaChecker;

bool schema_accepts(SchemaChecker *checker, const json_t *schema, const json_t *value);
/* Fails if the value does not fit, with a message that names the keyword and the place. `what` names the
 * value in that message. */
Status schema_check(const json_t *schema, const json_t *value, const char *what);

#endif
