/* Rules for single characters, as plain UTF-8 and inside JSON's strings. */
#ifndef RUNTIME_TEXT_GRAMMAR_CHARACTERS_H
#define RUNTIME_TEXT_GRAMMAR_CHARACTERS_H

#include "runtime/text/grammar/grammar.h"

enum { FIRST_SURROGATE = 0xD800, LAST_SURROGATE = 0xDFFF };

/* One character from `low` to `high`. Surrogates are no characters, and are left out. */
Rule rule_utf8_range(Grammar *grammar, uint32_t low, uint32_t high);
/* The same inside a JSON string, with an escape only where one is needed. */
Rule rule_json_range(Grammar *grammar, uint32_t low, uint32_t high);
/* Any character of a JSON string, escaped or not. Only `numeric_escapes` allows \u. */
Rule rule_json_character(Grammar *grammar, bool numeric_escapes);
/* Nothing, a space, or a line break and an indent: so little that a model cannot get lost in it. */
Rule rule_json_space(Grammar *grammar);

#endif
