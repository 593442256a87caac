/* What the benchmarks share on their command lines. */
#ifndef BENCH_COMMAND_LINE_H
#define BENCH_COMMAND_LINE_H

#include <jansson.h>

#include "bench/commands.h"
#include "runtime/programs/common/engine_flags.h"

typedef struct {
    const char *usage;
    const Flag *flags;
    void *values;
    const bool *help; /* among the values */
    Operands operands;
} Command;

/* If *help is set afterwards, it has printed the usage and the flags. Returns an exit status. */
int parse_command(int argc, char **argv, Command command);
/* Takes the engine's flags too. Profiles are off, so that runs do not depend on each other. */
int parse_with_engine(int argc, char **argv, Command command, EngineFlags *engine);
/* The ids of `text`, or else of the file, with no chat template. The caller frees *tokens. */
int tokenize_raw(const offload_model *model, const char *text, const char *path, int32_t **tokens,
                 size_t *count);
/* Prints and releases it. NULL stands for a failed allocation. */
int output_json(json_t *json);

#endif
