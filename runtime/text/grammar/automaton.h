/* A regular language as a rule: a deterministic automaton, with a node for each state. */
#ifndef RUNTIME_TEXT_GRAMMAR_AUTOMATON_H
#define RUNTIME_TEXT_GRAMMAR_AUTOMATON_H

#include "runtime/text/grammar/grammar.h"
#include "runtime/text/grammar/terms.h"

enum { MAX_AUTOMATON_STATES = 4096 };

typedef struct {
    uint32_t least, most; /* characters. The matcher counts them, so they add no states. */
    bool in_json;         /* the text is that of a JSON string, between its quotes */
} TextRules;

/* False, with the grammar as it was, if the language is too large. */
bool automaton_rule(Grammar *grammar, Terms *terms, Term term, TextRules text, Rule *rule);

#endif
