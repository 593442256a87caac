/* The flags that say how much a model thinks. Each sets a member of a turn's request. */
#ifndef RUNTIME_PROGRAMS_COMMON_THINKING_FLAGS_H
#define RUNTIME_PROGRAMS_COMMON_THINKING_FLAGS_H

#include <jansson.h>

#include "runtime/programs/common/flags.h"

/* `request` is a JSON object. */
FlagTable thinking_flags_table(json_t *request);

#endif
