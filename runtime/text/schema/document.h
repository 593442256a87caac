/* A JSON Schema with its references resolved. */
#ifndef RUNTIME_TEXT_SCHEMA_DOCUMENT_H
#define RUNTIME_TEXT_SCHEMA_DOCUMENT_H

#include "runtime/text/schema/types.h"

typedef struct {
    const json_t *root;
    json_t *targets; /* what each "$ref" points to, keyed by the address of the schema that has it */
} SchemaDocument;

/* Fails for a schema that is malformed, or that refers to something outside itself. Even then the document
 * can be used, without those parts, and must be released. */
Status schema_document_open(const json_t *root, SchemaDocument *document);
void schema_document_release(SchemaDocument *document);
/* Returns what the schema's "$ref" points to, or NULL. */
const json_t *schema_target(const SchemaDocument *document, const json_t *schema);

#endif
