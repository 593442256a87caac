/* What the parts of the schema compiler share. schema.c compiles values and arrays, and numbers.c, strings.c
 * and objects.c compile the other types. */
#ifndef RUNTIME_TEXT_SCHEMA_COMPILER_H
#define RUNTIME_TEXT_SCHEMA_COMPILER_H

#include "runtime/text/grammar/terms.h"
#include "runtime/text/schema/check.h"
#include "runtime/text/schema/conjunction.h"
#include "runtime/text/schema/schema.h"

/* How a value is written in a reply. */
typedef enum {
    NOTATION_JSON,
    NOTATION_BARE_KEYS,
    NOTATION_TAGGED,  /* an object whose members are tags */
    NOTATION_RAW,     /* a string in such a tag */
    NOTATION_IN_TAG,  /* any other value in one: JSON, or one of Python's words */
    NOTATION_ELEMENT, /* any value in a tag, where an object's members and a list's items are tags too */
} Notation;

typedef struct {
    SchemaRules *rules;
    Grammar *grammar;
    const Dialect *dialect; /* NULL for an answer */
    bool lenient;
    SchemaDocument document;
    SchemaChecker checker;
    json_t *known; /* the rules so far, keyed by their schemas, so that a schema can refer to itself */
    int depth;
} SchemaCompiler;

Rule compile_value(SchemaCompiler *compiler, Conjunction all, Notation notation);
Rule compile_number(SchemaCompiler *compiler, const Conjunction *all);
Rule compile_string(SchemaCompiler *compiler, const Conjunction *all, Notation notation);
Rule compile_object(SchemaCompiler *compiler, const Conjunction *all, Notation notation);

/* Returns the rule for a value between the tags of ARGUMENTS_ELEMENTS. */
Rule compile_element(SchemaCompiler *compiler, Rule name, Conjunction value);

/* Returns the term for the texts that a string's patterns and formats allow. */
Term string_term(const SchemaCompiler *compiler, Terms *terms, const Conjunction *all);
/* Returns whether the schemas allow every string. */
bool string_is_free(const Conjunction *all);

/* Adds a schema to the conjunction. A failure goes to the grammar's status. */
void compiler_require(const SchemaCompiler *compiler, Conjunction *all, const json_t *schema);
/* Records that the grammar does not enforce this keyword, so only the final validation does. */
void compiler_leave_to_check(const SchemaCompiler *compiler, const char *keyword);
/* Fails the grammar if `count` alternatives are too many. Returns whether the grammar has no failure. */
bool compiler_allows_choices(const SchemaCompiler *compiler, size_t count);
/* Returns a rule for a bracket, comma or colon, with the white space that may go with it. */
Rule compiler_punctuation(const SchemaCompiler *compiler, const char *text);
/* Returns a rule that matches exactly this value. */
Rule compiler_literal(const SchemaCompiler *compiler, const json_t *value, Notation notation);

#endif
