/* Rules for single characters, as plain UTF-8 and inside JSON's strings. */
#ifndef RUNTIME_TEXT_GRAMMAR_CHARACTERS_H
#define RUNTIME_TEXT_GRAMMAR_CHARACTERS_H

#include "runtime/text/grammar/grammar.h"

enum { FIRST_SURROGATE = 0xD800, LAST_SURROGATE = 0xDFFF };

/* Matches one character from `low` to `high`. Surrogates are not characters, and are left out. */
Rule rule_utf8_range(Grammar *grammar, uint32_t low, uint32_t high);
/* Matches such a character inside a JSON string, with an escape only where one is needed. */
Rule rule_json_range(Grammar *grammar, uint32_t low, uint32_t high);
/* Matches any character of a JSON string, escaped or not. \u is allowed only with `numeric_escapes`. */
Rule rule_json_character(Grammar *grammar, bool numeric_escapes);
/* Matches nothing, a space, or a line break and an indent. Allowing more would let a model write white space
 * without end. */
Rule rule_json_space(Grammar *grammar);

#endif
