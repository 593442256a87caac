/* The parts of offload-run. Functions that return an int return an exit status, having said what failed. */
#ifndef RUNTIME_CLI_RUN_H
#define RUNTIME_CLI_RUN_H

#include "runtime/cli/console.h"
#include "runtime/cli/engine_flags.h"
#include "runtime/cli/sampling_flags.h"

typedef struct {
    EngineFlags engine;
    const char *prompt, *prompt_file, *token_list;
    const char *system, *template_file;
    int64_t limit; /* of generated tokens; negative for none */
    bool raw, tokenize, plan, help, version;
    const char *logits_path, *trace_path, *stats_path;
    SamplingFlags sampling;
} RunFlags;

/* Answers --help and --version itself. */
int run_parse_flags(int argc, char **argv, RunFlags *flags);

typedef struct {
    char *text, *chat_template; /* either may be NULL */
    size_t length;
    int32_t *tokens;
    size_t count;
    bool templated;
} Prompt;

/* Reads the text or the ids, so that a mistake shows before the model is loaded. */
int prompt_read(const RunFlags *flags, Prompt *prompt);
/* Fills the tokens, unless they were given. `vocab` may be NULL. */
int prompt_tokenize(const RunFlags *flags, const offload_vocab *vocab, Prompt *prompt);
void prompt_release(Prompt *prompt);

typedef struct {
    const char *path;
    FILE *stream; /* NULL if it was not asked for */
    bool created;
} Output;

/* The files that --logits-out, --trace-out and --stats-json name. */
typedef struct {
    Output logits, trace, stats;
    offload_model_info info;
    bool started;
} Outputs;

/* Opens them early, to fail early, but leaves what they hold until outputs_start. */
int outputs_open(const RunFlags *flags, Outputs *outputs);
/* Empties them, and points the session's callbacks at them. */
int outputs_start(Outputs *outputs, const offload_model *model, offload_session_options *session);
bool outputs_failed(const Outputs *outputs);
/* Writes the statistics, and the summary on stderr. */
int outputs_report(Outputs *outputs, const offload_model *model, double load_seconds, uint64_t generated);
int outputs_close(Outputs *outputs);

int run_plan(const EngineFlags *engine);

#endif
