/* The flags of every program that opens a model. */
#ifndef RUNTIME_PROGRAMS_COMMON_ENGINE_FLAGS_H
#define RUNTIME_PROGRAMS_COMMON_ENGINE_FLAGS_H

#include <limits.h>

#include "runtime/offload.h"
#include "runtime/programs/common/flags.h"

typedef struct {
    char model[PATH_MAX];
    offload_model_options options;
    char device[16]; /* options.device points here after a name such as CUDA1 */
    const char *mirrors[OFFLOAD_MAX_MIRRORS + 1];
} EngineFlags;

/* Appends to a list of OFFLOAD_MAX_MIRRORS paths that ends with NULL. */
FlagParser flag_mirror;
/* Stores a float from 0 to 1. */
FlagParser flag_strength;

/* Sets the defaults, with the console's progress and cancel callbacks. */
FlagTable engine_flags_table(EngineFlags *engine);
/* Checks the flags together, once all are parsed. Returns an exit status. */
int engine_flags_finish(const EngineFlags *engine);

#endif
