/* The inside of schema.h, shared by its parts: values and arrays (schema.c), numbers (schema_numbers.c),
 * strings (schema_strings.c) and objects (schema_objects.c). */
#ifndef RUNTIME_TEXT_SCHEMA_COMPILER_H
#define RUNTIME_TEXT_SCHEMA_COMPILER_H

#include "runtime/text/grammar/terms.h"
#include "runtime/text/schema/check.h"
#include "runtime/text/schema/conjunction.h"
#include "runtime/text/schema/schema.h"

typedef enum {
    NOTATION_JSON,
    NOTATION_BARE_KEYS,
    NOTATION_TAGGED, /* an object whose members are tags */
    NOTATION_RAW,    /* a string in such a tag */
    NOTATION_IN_TAG, /* any other value in one: JSON, or one of Python's words */
} Notation;

typedef struct {
    SchemaRules *rules;
    Grammar *grammar;
    const Dialect *dialect; /* NULL for an answer */
    bool lenient;
    SchemaDocument document;
    SchemaChecker checker;
    json_t *known; /* rules by what they were made from, which is how a schema can refer to itself */
    int depth;
} SchemaCompiler;

Rule compile_value(SchemaCompiler *compiler, Conjunction all, Notation notation);
Rule compile_number(SchemaCompiler *compiler, const Conjunction *all);
Rule compile_string(SchemaCompiler *compiler, const Conjunction *all, Notation notation);
Rule compile_object(SchemaCompiler *compiler, const Conjunction *all, Notation notation);

/* The texts that a string's patterns and formats allow. */
Term string_term(const SchemaCompiler *compiler, Terms *terms, const Conjunction *all);
/* Whether any text will do. */
bool string_is_free(const Conjunction *all);

void compiler_require(const SchemaCompiler *compiler, Conjunction *all, const json_t *schema);
void compiler_leave_to_check(const SchemaCompiler *compiler, const char *keyword);
bool compiler_allows_choices(const SchemaCompiler *compiler, size_t count);
Rule compiler_punctuation(const SchemaCompiler *compiler, const char *text);
Rule compiler_literal(const SchemaCompiler *compiler, const json_t *value, Notation notation);

#endif
