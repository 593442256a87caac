/* Chat templates for models that are published without one. */
#ifndef RUNTIME_TEXT_JINJA_BUILTIN_TEMPLATES_H
#define RUNTIME_TEXT_JINJA_BUILTIN_TEMPLATES_H

#include <jansson.h>

/* The Jinja source for a model with this config or GGUF metadata, or NULL. */
const char *builtin_template(const json_t *config);

#endif
