#include "runtime/programs/serve/api/problem.h"

#include <stdarg.h>
#include <stdio.h>

bool problem_set(Problem *problem, ProblemKind kind, const char *format, ...) {
    if (problem->kind != PROBLEM_NONE)
        return false;
    problem->kind = kind;
    va_list args;
    va_start(args, format);
    vsnprintf(problem->text, sizeof problem->text, format, args);
    va_end(args);
    return false;
}

/* Clients look for this sentence of OpenAI's, or for its code, to know that they should compact. */
bool problem_too_long(Problem *problem, size_t tokens, size_t most_tokens) {
    problem->tokens = tokens;
    problem->most_tokens = most_tokens;
    return problem_set(
        problem, PROBLEM_TOO_LONG,
        "This model's maximum context length is %zu tokens. However, your messages resulted in "
        "%zu tokens. Shorten them, or start the server with a larger -c.",
        most_tokens + 1, tokens);
}

bool problem_no_memory(Problem *problem) {
    return problem_set(problem, PROBLEM_BUSY,
                       "the memory for requests in flight is used up; try again, or raise --max-body");
}

bool problem_shutting_down(Problem *problem) {
    return problem_set(problem, PROBLEM_UNAVAILABLE, "the server is shutting down");
}

bool problem_check_prompt(Problem *problem, size_t tokens, size_t context) {
    if (tokens >= context)
        return problem_too_long(problem, tokens, context - 1);
    return tokens > 0 || problem_set(problem, PROBLEM_INVALID, "the prompt has no tokens");
}

bool problem_check(Problem *problem, offload_status status) {
    if (status == OFFLOAD_NO_MEMORY)
        return problem_no_memory(problem);
    return status == OFFLOAD_OK || problem_set(problem, PROBLEM_INVALID, "%s", offload_last_error());
}

const ProblemNames *problem_names(const Problem *problem) {
    static const char invalid[] = "invalid_request_error";
    static const ProblemNames names[] = {
        [PROBLEM_NONE] = {200, NULL, NULL, NULL},
        [PROBLEM_INVALID] = {400, invalid, NULL, invalid},
        [PROBLEM_TOO_LONG] = {400, invalid, "context_length_exceeded", invalid},
        [PROBLEM_UNAUTHORIZED] = {401, invalid, "invalid_api_key", "authentication_error"},
        [PROBLEM_FORBIDDEN] = {403, invalid, NULL, "permission_error"},
        [PROBLEM_NOT_FOUND] = {404, invalid, NULL, "not_found_error"},
        [PROBLEM_NO_SUCH_MODEL] = {404, invalid, "model_not_found", "not_found_error"},
        [PROBLEM_WRONG_METHOD] = {405, invalid, NULL, invalid},
        [PROBLEM_TOO_LARGE] = {413, invalid, "request_too_large", "request_too_large"},
        [PROBLEM_UNFIT] = {422, invalid, "constraint_violated", invalid},
        [PROBLEM_BUSY] = {429, "rate_limit_error", "rate_limit_exceeded", "rate_limit_error"},
        [PROBLEM_FAILED] = {500, "server_error", "server_error", "api_error"},
        [PROBLEM_UNAVAILABLE] = {503, "server_error", "server_error", "api_error"},
    };
    return &names[problem->kind];
}
