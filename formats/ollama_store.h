/* Finds a model that `ollama pull` has stored on this machine. Nothing is downloaded or written. */
#ifndef FORMATS_OLLAMA_STORE_H
#define FORMATS_OLLAMA_STORE_H

#include <stdbool.h>

#include "io/base/error.h"

/* Returns whether a model's name has the form "ollama:...". */
bool ollama_is_spec(const char *model);
/* Gives the path of the GGUF for "ollama:[[HOST/]OWNER/]NAME[:TAG]". The caller frees it. */
Status ollama_find_gguf(const char *spec, char **path);

#endif
