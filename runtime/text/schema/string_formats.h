/* The values of JSON Schema's "format" keyword that are enforced. Other formats are ignored. */
#ifndef RUNTIME_TEXT_SCHEMA_STRING_FORMATS_H
#define RUNTIME_TEXT_SCHEMA_STRING_FORMATS_H

#include "io/base/bytes.h"

/* Returns the regular expression for a schema's format, or an empty span. */
Span schema_format_pattern(const json_t *schema);

#endif
