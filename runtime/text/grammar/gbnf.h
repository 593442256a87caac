/* GBNF, the notation for grammars that llama.cpp defines. */
#ifndef RUNTIME_TEXT_GRAMMAR_GBNF_H
#define RUNTIME_TEXT_GRAMMAR_GBNF_H

#include "runtime/text/grammar/grammar.h"

/* Adds the source's rules to the grammar, and returns the one named "root". A failure goes to the grammar's
 * status, and names the line. */
Rule gbnf_rule(Grammar *grammar, Span source, const Tokenizer *tokenizer);

#endif
