/* Rules for JSON's numbers, characters and white space. */
#ifndef FORMATS_GRAMMAR_SCALARS_H
#define FORMATS_GRAMMAR_SCALARS_H

#include "formats/grammar/grammar.h"

/* From `low` to `high` inclusive, either of which may be infinite. */
Rule rule_number(Grammar *grammar, double low, double high, bool fractions);
/* One UTF-8 character other than the ASCII ones in `excluded`, which are in order, from `lowest` up. */
Rule rule_character(Grammar *grammar, uint8_t lowest, const char *excluded);
/* One character of a JSON string. */
Rule rule_json_character(Grammar *grammar, bool numeric_escapes);
/* Nothing, a space, or a line break and an indent: so little that a model cannot get lost in it. */
Rule rule_json_space(Grammar *grammar);

#endif
