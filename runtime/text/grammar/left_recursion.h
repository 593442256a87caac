/* A rule that reaches itself without taking a byte would keep the matcher going round for ever. */
#ifndef RUNTIME_TEXT_GRAMMAR_LEFT_RECURSION_H
#define RUNTIME_TEXT_GRAMMAR_LEFT_RECURSION_H

#include "runtime/text/grammar/grammar.h"

/* Sets *looping to a declared rule that does so, or to RULE_NEVER. The rules from `first` on must refer only
 * to each other, and have no automata or members. */
Status find_left_recursion(const Grammar *grammar, Rule first, Rule *looping);

#endif
