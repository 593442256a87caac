/* GBNF, the notation for grammars that llama.cpp defines. */
#ifndef FORMATS_GRAMMAR_GBNF_H
#define FORMATS_GRAMMAR_GBNF_H

#include "formats/grammar/grammar.h"

/* The rule named "root". A failure goes to the grammar's status, and names the line. */
Rule gbnf_rule(Grammar *grammar, Span source, const Tokenizer *tokenizer);

#endif
