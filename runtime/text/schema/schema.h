/* JSON Schema as a grammar. It enforces what can be decided while a value is being written; schema_check.h
 * judges the rest afterwards. Not every valid text is matched: an object that names some properties gets
 * others only if its schema says so. */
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

/* A failure goes to the grammar's status. An answer's properties come in the schema's order, which lets a
 * schema put reasons before conclusions. */
Rule schema_answer_rule(SchemaRules *rules, const json_t *schema);
/* A tool's arguments as a spelled dialect writes them, in any order. With `lenient`, a tag of free text may
 * stay open. */
Rule schema_arguments_rule(SchemaRules *rules, const json_t *schema, const Dialect *dialect, bool lenient);

#endif
