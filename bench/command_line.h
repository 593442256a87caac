/* Parses the benchmarks' command lines, and reads and prints what several of them do. Functions that return
 * an int return an exit status, having said what failed. */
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

/* Stores the flags' values. If *help is set afterwards, it has printed the usage and the flags. */
int parse_command(int argc, char **argv, Command command);
/* Does the same, and accepts the engine's flags too. Profiles are off, so that runs do not depend on each
 * other. */
int parse_with_engine(int argc, char **argv, Command command, EngineFlags *engine);
/* Does the same for a command that takes its model from -m, and checks that the engine's flags are complete.
 */
int parse_with_model(int argc, char **argv, Command command, EngineFlags *engine);
/* Tokenizes `text`, or the file if that is NULL, with no chat template. The caller frees *tokens. */
int tokenize_raw(const offload_model *model, const char *text, const char *path, int32_t **tokens,
                 size_t *count);
/* Prints the JSON and releases it. NULL is reported as a failed allocation. */
int output_json(json_t *json);

#endif
