/* Regular expressions as JSON Schema has them, which is ECMAScript's syntax. */
#ifndef RUNTIME_TEXT_GRAMMAR_REGEX_H
#define RUNTIME_TEXT_GRAMMAR_REGEX_H

#include "runtime/text/grammar/terms.h"

/* Sets *term to the texts in which the pattern is found or, with `whole`, that it matches from end to end.
 * Returns false for a pattern that is malformed or very long, or that has flags, back references,
 * look-behind, word boundaries or Unicode properties. */
bool regex_term(Terms *terms, Span pattern, bool whole, Term *term);

/* Fails if the pattern is not a regular expression. This and regex_finds also accept PCRE2's syntax. */
Status regex_check(Span pattern);
/* Returns whether the pattern is found in the text. A malformed one is found everywhere. */
bool regex_finds(Span pattern, Span text);

#endif
