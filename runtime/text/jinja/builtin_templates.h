/* Chat templates for models that are published without one. */
#ifndef RUNTIME_TEXT_JINJA_BUILTIN_TEMPLATES_H
#define RUNTIME_TEXT_JINJA_BUILTIN_TEMPLATES_H

#include <jansson.h>

/* Returns the Jinja source for a model with this config or GGUF metadata, or NULL if we have none. */
const char *builtin_template(const json_t *config);

#endif
