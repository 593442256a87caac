/* The values of JSON Schema's "format" that restrict a string here. Any other is only a note to the reader.
 */
#ifndef RUNTIME_TEXT_SCHEMA_STRING_FORMATS_H
#define RUNTIME_TEXT_SCHEMA_STRING_FORMATS_H

#include "io/base/bytes.h"

/* The pattern that stands for a schema's format, or an empty one. */
Span schema_format_pattern(const json_t *schema);

#endif
