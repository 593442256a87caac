/* Turns a regular language into grammar rules, by building a deterministic automaton with one rule for each
 * state. */
#ifndef RUNTIME_TEXT_GRAMMAR_AUTOMATON_H
#define RUNTIME_TEXT_GRAMMAR_AUTOMATON_H

#include "runtime/text/grammar/grammar.h"
#include "runtime/text/grammar/terms.h"

enum { MAX_AUTOMATON_STATES = 4096 };

typedef struct {
    uint32_t least, most; /* in characters; the matcher counts them, so they add no states */
    bool in_json;         /* the text is that of a JSON string, between its quotes */
} TextRules;

/* Sets *rule to a rule for the term. Returns false, and adds no rules, if the language is too large. */
bool automaton_rule(Grammar *grammar, Terms *terms, Term term, TextRules text, Rule *rule);

#endif
