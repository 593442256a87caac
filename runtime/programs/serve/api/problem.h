/* Why a request was refused or failed, before an API puts that into its own words. */
#ifndef RUNTIME_PROGRAMS_SERVE_API_PROBLEM_H
#define RUNTIME_PROGRAMS_SERVE_API_PROBLEM_H

#include <stdbool.h>
#include <stddef.h>

#include "runtime/offload.h"

typedef enum {
    PROBLEM_NONE,
    PROBLEM_INVALID,
    PROBLEM_TOO_LONG, /* for the context */
    PROBLEM_UNAUTHORIZED,
    PROBLEM_FORBIDDEN,
    PROBLEM_NOT_FOUND,
    PROBLEM_NO_SUCH_MODEL,
    PROBLEM_WRONG_METHOD,
    PROBLEM_TOO_LARGE,
    PROBLEM_UNFIT, /* what the model wrote breaks the schema or the grammar */
    PROBLEM_BUSY,
    PROBLEM_FAILED,
    PROBLEM_UNAVAILABLE,
} ProblemKind;

/* Starts zeroed, and keeps the first problem that it is given. */
typedef struct {
    ProblemKind kind;
    char text[512];
    size_t tokens, most_tokens; /* of a prompt that is too long */
} Problem;

typedef struct {
    unsigned status;
    const char *openai_type, *openai_code, *anthropic_type;
} ProblemNames;

/* These return false, for the caller to pass on. */
bool problem_set(Problem *problem, ProblemKind kind, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
bool problem_too_long(Problem *problem, size_t tokens, size_t most_tokens);
bool problem_no_memory(Problem *problem);
bool problem_shutting_down(Problem *problem);
/* Returns whether a prompt has tokens, and leaves room in the context for one more. */
bool problem_check_prompt(Problem *problem, size_t tokens, size_t context);
/* Returns whether a call of the library succeeded. If not, the request is to blame, unless memory ran out. */
bool problem_check(Problem *problem, offload_status status);

const ProblemNames *problem_names(const Problem *problem);

#endif
