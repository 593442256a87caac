/* JSON Schema as a grammar. Every text that the grammar matches is valid, though not every valid text is
 * matched: properties come in the schema's order, and an object that names some gets no others. */
#ifndef FORMATS_GRAMMAR_SCHEMA_H
#define FORMATS_GRAMMAR_SCHEMA_H

#include "formats/grammar/grammar.h"

/* A JSON value; or with a spelled `dialect`, a tool's arguments as that writes them. `unenforced`, an object,
 * gains a member for each keyword that is not enforced. A failure goes to the grammar's status. */
Rule schema_rule(Grammar *grammar, const json_t *schema, const Dialect *dialect, json_t *unenforced);

#endif
