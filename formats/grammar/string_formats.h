/* The values of JSON Schema's "format" that restrict a string here. Any other is only a note to the reader.
 */
#ifndef FORMATS_GRAMMAR_STRING_FORMATS_H
#define FORMATS_GRAMMAR_STRING_FORMATS_H

#include "formats/tokenizer/bytes.h"

/* The pattern that stands for a schema's format, or an empty one. */
Span schema_format_pattern(const json_t *schema);

#endif
