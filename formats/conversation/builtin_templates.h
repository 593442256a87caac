/* Chat templates for models that are published without one. */
#ifndef FORMATS_CONVERSATION_BUILTIN_TEMPLATES_H
#define FORMATS_CONVERSATION_BUILTIN_TEMPLATES_H

#include <jansson.h>

/* The Jinja source for a model with this config or GGUF metadata, or NULL. */
const char *builtin_template(const json_t *config);

#endif
