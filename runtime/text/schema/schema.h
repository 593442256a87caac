/* Compiles a JSON Schema to a grammar. The grammar enforces what can be decided while a value is being
 * written, and check.h validates the rest afterwards. It does not match every valid text: an object that
 * names some properties may have others only if its schema says so. */
#ifndef RUNTIME_TEXT_SCHEMA_SCHEMA_H
#define RUNTIME_TEXT_SCHEMA_SCHEMA_H

#include "runtime/text/grammar/grammar.h"

/* What all the schemas of one grammar share. */
typedef struct {
    Grammar *grammar;
    json_t *unenforced; /* an object, which gains a member for each keyword that the grammar leaves to the
                           check */
    json_t *shared;     /* rules that do not depend on where in a schema they are, by a description */
    Rule space, character;
} SchemaRules;

void schema_rules_start(SchemaRules *rules, Grammar *grammar, json_t *unenforced);
void schema_rules_release(SchemaRules *rules);

/* Returns the rule for a JSON answer. A failure goes to the grammar's status. Properties come in the schema's
 * order, which lets a schema put reasons before conclusions. */
Rule schema_answer_rule(SchemaRules *rules, const json_t *schema);
/* Returns the rule for a tool's arguments, in any order, as the dialect writes them. The dialect must come
 * from a SpelledDialect. With `lenient`, the closing tag of a free string is optional. */
Rule schema_arguments_rule(SchemaRules *rules, const json_t *schema, const Dialect *dialect, bool lenient);

#endif
