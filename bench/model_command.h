/* What the benchmarks that open a model share on their command lines. */
#ifndef BENCH_MODEL_COMMAND_H
#define BENCH_MODEL_COMMAND_H

#include <jansson.h>

#include "bench/commands.h"
#include "runtime/cli/engine_flags.h"

/* Parses the command's own flags and the engine's. If *help is then set, it has printed `usage` and the
 * flags. Profiles are off, so that runs do not depend on each other. Returns an exit status. */
int parse_with_engine(int argc, char **argv, FlagTable own, const char *usage, const bool *help,
                      EngineFlags *engine, const char **operand);
/* The ids of `text`, or else of the file, with no chat template. The caller frees *tokens. */
int tokenize_raw(const offload_model *model, const char *text, const char *path, int32_t **tokens,
                 size_t *count);
/* Prints and releases it. NULL stands for a failed allocation. */
int output_json(json_t *json);

#endif
