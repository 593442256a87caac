/* Regular languages over Unicode characters, with intersection and complement.
 *
 * A language is a term. Its derivative by a character is the term for what may follow that character
 * (Brzozowski, 1964). Equal terms are stored once, so a term has finitely many derivatives, which are the
 * states of an automaton. */
#ifndef RUNTIME_TEXT_GRAMMAR_TERMS_H
#define RUNTIME_TEXT_GRAMMAR_TERMS_H

#include "io/base/bytes.h"

typedef uint32_t Term;
/* No text at all, the empty text alone, and every text. */
enum { TERM_NOTHING, TERM_EMPTY, TERM_ANYTHING };
enum { LAST_CHARACTER = 0x10FFFF, TERM_UNBOUNDED = 1 << 30 };

typedef enum {
    KIND_NOTHING,
    KIND_EMPTY,
    KIND_NOT,
    KIND_SET,    /* one character from `low` to `high`, or from the set `second` */
    KIND_THEN,   /* `first`, then `second` */
    KIND_OR,     /* `second` may continue the list, which is sorted */
    KIND_AND,    /* a list as for KIND_OR */
    KIND_REPEAT, /* `first`, from `low` to `high` times */
    /* Digits that complete a multiple of `high`. `low` is ten times the number so far, modulo `high`. */
    KIND_MULTIPLE,
    /* These take no character, and must be resolved before a derivative is taken. */
    KIND_AT_START,
    KIND_AT_END,
    KIND_AHEAD,
} TermKind;

typedef struct {
    TermKind kind;
    Term first, second;
    uint32_t low, high;
} TermShape;

typedef struct {
    TermShape shape;
    bool nullable;       /* it matches the empty text */
    bool asserts;        /* it holds one of the kinds that take no character */
    uint32_t derived_by; /* one more than the character of the last derivative taken */
    Term derivative;
} TermNode;

/* Once there are too many terms, or too much work has been done, `overflowed` is set and results mean
 * nothing. */
typedef struct {
    Bytes nodes;
    uint32_t *index; /* a hash table of terms; 0 is free */
    size_t index_size;
    size_t work;
    bool overflowed;
} Terms;

void terms_start(Terms *terms);
void terms_release(Terms *terms);

static inline uint32_t terms_count(const Terms *terms) {
    return (uint32_t)(terms->nodes.length / sizeof(TermNode));
}

/* Returns a copy of the term's node, because making a term may move the others. */
TermNode term_node(const Terms *terms, Term term);

Term term_range(Terms *terms, uint32_t low, uint32_t high);
/* A set is a term for one character: a range, or a result of these two functions. TERM_NOTHING is the empty
 * set. */
Term term_set_union(Terms *terms, Term a, Term b);
Term term_set_complement(Terms *terms, Term set);
/* Matches exactly this UTF-8 text. */
Term term_text(Terms *terms, Span text);
Term term_then(Terms *terms, Term first, Term second);
Term term_or(Terms *terms, Term a, Term b);
Term term_and(Terms *terms, Term a, Term b);
Term term_not(Terms *terms, Term term);
Term term_repeat(Terms *terms, Term term, uint32_t least, uint32_t most);
/* Decimal digits whose number is a multiple of `step`. */
Term term_multiple_of(Terms *terms, uint32_t step);
/* Returns a term of one of the kinds that take no character. `term` is what KIND_AHEAD looks for; the other
 * kinds ignore it. */
Term term_assertion(Terms *terms, TermKind kind, Term term);

Term term_derivative(Terms *terms, Term term, uint32_t character);

static inline Term term_optional(Terms *terms, Term term) {
    return term_or(terms, term, TERM_EMPTY);
}

#endif
