/* Finds left recursion: a rule that reaches itself without consuming a byte, on which the matcher would
 * loop. */
#ifndef RUNTIME_TEXT_GRAMMAR_LEFT_RECURSION_H
#define RUNTIME_TEXT_GRAMMAR_LEFT_RECURSION_H

#include "runtime/text/grammar/grammar.h"

/* Sets *looping to a declared rule that is left-recursive, or to RULE_NEVER. The rules from `first` on must
 * refer only to each other, and include no NODE_STATE or NODE_MEMBERS. */
Status find_left_recursion(const Grammar *grammar, Rule first, Rule *looping);

#endif
