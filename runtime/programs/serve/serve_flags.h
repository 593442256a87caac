/* The command line of offload-serve. */
#ifndef RUNTIME_PROGRAMS_SERVE_SERVE_FLAGS_H
#define RUNTIME_PROGRAMS_SERVE_SERVE_FLAGS_H

#include "runtime/programs/common/engine_flags.h"
#include "runtime/programs/common/plan.h"
#include "runtime/programs/common/sampling_flags.h"
#include "runtime/programs/common/thinking_flags.h"
#include "runtime/programs/serve/http/access.h"

enum { MAX_ADDED_MODELS = 64 };

typedef struct {
    EngineFlags engine;
    SamplingFlags sampling;
    PlanFlags plan;
    const char *plan_json_path;
    json_t *turn; /* the thinking flags; the caller releases it */
    Access access;
    const char *host, *alias, *state_folder, *template_file;
    char key_from_file[1024]; /* access.key points here after --api-key-file */
    const char *models_folder, *trace_path;
    const char *added_models[MAX_ADDED_MODELS + 1]; /* each is NAME=MODEL, and NULL ends the list */
    uint32_t port, queue, max_tokens;
    uint64_t max_body, state_bytes;
    FlagNumber sleep_seconds;
    bool help, version;
} ServeFlags;

/* Returns an exit status, having printed the help or the version if they were asked for. */
int serve_parse_flags(int argc, char **argv, ServeFlags *flags);

#endif
