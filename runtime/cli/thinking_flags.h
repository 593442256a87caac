/* The flags that say how much a model thinks. Each sets a member of a turn's request. */
#ifndef RUNTIME_CLI_THINKING_FLAGS_H
#define RUNTIME_CLI_THINKING_FLAGS_H

#include <jansson.h>

#include "runtime/cli/flags.h"

/* `request` is a JSON object. */
FlagTable thinking_flags_table(json_t *request);

#endif
