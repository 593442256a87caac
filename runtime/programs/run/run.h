/* The parts of offload-run. Functions that return an int return an exit status, having said what failed. */
#ifndef RUNTIME_PROGRAMS_RUN_RUN_H
#define RUNTIME_PROGRAMS_RUN_RUN_H

#include <jansson.h>

#include "runtime/programs/common/console.h"
#include "runtime/programs/common/engine_flags.h"
#include "runtime/programs/common/output_file.h"
#include "runtime/programs/common/plan.h"
#include "runtime/programs/common/sampling_flags.h"

enum { MAX_STOP_STRINGS = 16, MAX_BIAS_FLAGS = 256 };

typedef struct {
    EngineFlags engine;
    const char *prompt, *prompt_file, *token_list;
    const char *system, *system_file, *template_file;
    const char *schema, *schema_file, *grammar, *grammar_file;
    json_t *request; /* the members of a turn's request that flags set; the caller releases it */
    int64_t limit;   /* of generated tokens; negative for none */
    bool raw, interactive, tokenize, self_test, json, help, version;
    uint32_t self_test_seconds;
    const char *logits_path, *trace_path, *stats_path;
    bool trace_details;
    bool cache_list;
    const char *cache_remove;
    SamplingFlags sampling;
    const char *stop_strings[MAX_STOP_STRINGS + 1]; /* ends with NULL */
    offload_logit_bias biases[MAX_BIAS_FLAGS];
    size_t bias_count;
    PlanFlags plan;
} RunFlags;

/* Parses the command line, and prints the help or the version if they are asked for. */
int run_parse_flags(int argc, char **argv, RunFlags *flags);

typedef struct {
    char *text, *system, *chat_template; /* any may be NULL */
    size_t length;
    json_t *request;  /* the request of each turn, without its messages */
    int64_t time;     /* fixed at the start, so that a date in the template never changes the prompt */
    bool interactive; /* the user will chat, after `text` if there is one */

    offload_vocab *early_vocab; /* for a prompt that is tokenized before the model is opened */
    const int32_t *tokens;
    size_t count;
    int32_t *own_tokens;
    offload_turn *turn; /* NULL if the model has no vocabulary */
} Prompt;

/* Reads the text or the ids, so that a mistake shows before the model is loaded. */
int prompt_read(const RunFlags *flags, Prompt *prompt);
/* Opens early_vocab, unless that is done. */
int prompt_open_vocab(const RunFlags *flags, Prompt *prompt);
/* Fills the tokens and the turn, unless that is done. `vocab` may be NULL, and must outlive the prompt. */
int prompt_tokenize(const RunFlags *flags, const offload_vocab *vocab, Prompt *prompt);
/* Adds to `least_tokens` a lower bound on the tokens of one piece of a longer text. */
int prompt_count_piece(const offload_vocab *vocab, const char *piece, size_t length, size_t *least_tokens);
/* Whether the answer must follow a schema or a grammar. */
bool prompt_is_constrained(const Prompt *prompt);
/* `messages` is NULL for a turn that continues raw text. */
int prompt_start_turn(const Prompt *prompt, const offload_vocab *vocab, json_t *messages,
                      offload_turn **turn);
void prompt_release(Prompt *prompt);

/* The files that --logits-out, --trace-out and --stats-json name. */
typedef struct {
    Output logits, trace, stats;
    offload_model_info info;
    bool wants_details;
    offload_routing_detail *details; /* one for each MoE layer, with --trace-details */
} Outputs;

/* Opens them early, to fail early, but leaves what they hold until outputs_start. */
int outputs_open(const RunFlags *flags, Outputs *outputs);
/* Empties them, and points the session's callbacks at them. */
int outputs_start(Outputs *outputs, const offload_model *model, offload_session_options *session);
bool outputs_failed(const Outputs *outputs);
/* Writes the statistics, and the summary on stderr. */
int outputs_report(Outputs *outputs, const offload_model *model, double load_seconds, uint64_t generated);
int outputs_close(Outputs *outputs);

typedef struct {
    const RunFlags *flags;
    Prompt prompt;
    Outputs outputs;
    offload_model *model;
    offload_session *session;
    offload_sampler *sampler;
    double load_seconds;
    uint64_t generated;
    bool cut_short;     /* the last reply had a schema or a grammar to follow, and did not reach its end */
    const char *cut_by; /* what stopped the last reply before the model ended it, or NULL */
} Run;

#define CUT_SHORT "the answer was cut short, and is not whole; raise -n or -c"

offload_status run_prefill(Run *run, const int32_t *tokens, size_t count);
/* Generates and prints a reply, as ids if there is no turn. `tokens` holds the session's tokens, with room
 * for one more than the context. The reply's tokens are added to it, and `count` receives their number. */
offload_status run_reply(Run *run, offload_turn *turn, int32_t *tokens, size_t *count);
int run_chat(Run *run);
int run_downloads(const RunFlags *flags);
int run_self_test(const RunFlags *flags);

#endif
