#include "runtime/programs/serve/api/body.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/big_integer.h"
#include "runtime/programs/serve/api/blob.h"

/* What jansson allocates for each, rounded up. */
enum { VALUE_BYTES = 96, OBJECT_BYTES = 224, ARRAY_BYTES = 128, MEMBER_BYTES = 112 };
enum { ESCAPE_LENGTH = 6 };

typedef enum { NO_SURROGATE, HIGH_SURROGATE, LOW_SURROGATE } Surrogate;

static Surrogate surrogate_at(const char *at) {
    if (at[0] != '\\' || at[1] != 'u' || tolower((unsigned char)at[2]) != 'd')
        return NO_SURROGATE;
    for (int i = 3; i < ESCAPE_LENGTH; i++)
        if (!isxdigit((unsigned char)at[i]))
            return NO_SURROGATE;
    return at[3] < '8' ? NO_SURROGATE : tolower((unsigned char)at[3]) < 'c' ? HIGH_SURROGATE : LOW_SURROGATE;
}

/* JavaScript clients that shorten a tool's output can cut a surrogate pair in two. */
static char *skip_string(char *at, const char *end) {
    for (at++; at < end && *at != '"'; at++) {
        if (*at != '\\')
            continue;
        Surrogate surrogate = surrogate_at(at);
        if (surrogate == HIGH_SURROGATE && surrogate_at(at + ESCAPE_LENGTH) == LOW_SURROGATE)
            at += ESCAPE_LENGTH;
        else if (surrogate != NO_SURROGATE)
            memcpy(at + 2, (char[]){'f', 'f', 'f', 'd'}, 4);
        at += at + 1 < end;
    }
    return at < end ? at + 1 : at;
}

static size_t tree_cost(char c) {
    switch (c) {
    case '{': return OBJECT_BYTES;
    case '[': return ARRAY_BYTES;
    case ':': return MEMBER_BYTES;
    case ',': return VALUE_BYTES;
    default: return 0;
    }
}

static bool check_and_mend(char *at, const char *end, size_t tree_bytes, Problem *problem) {
    static const char arguments_key[] = "\"arguments\"";
    size_t bytes = 0;
    bool in_arguments = false; /* a call's, which are JSON within a string and become a tree later */
    for (long depth = 0; at < end;) {
        char c = *at;
        char *next = c == '"' ? skip_string(at, end) : at + 1;
        for (const char *inner = at; inner < (in_arguments ? next : at + 1); inner++)
            bytes += tree_cost(*inner);
        if (c == '"')
            in_arguments = strncmp(at, arguments_key, strlen(arguments_key)) == 0;
        depth += (c == '{' || c == '[') - (c == '}' || c == ']');
        if (depth > BODY_MAX_DEPTH)
            return problem_set(problem, PROBLEM_INVALID, "the JSON nests deeper than %d levels",
                               BODY_MAX_DEPTH);
        if (bytes > tree_bytes)
            return problem_set(problem, PROBLEM_TOO_LARGE, "the JSON has too many values; raise --max-body");
        at = next;
    }
    return true;
}

json_t *body_load(const char *text, size_t length, json_error_t *error) {
    size_t quoted_length = big_integers_quote(NULL, text, length);
    if (quoted_length == length)
        return json_loadb(text, length, JSON_ALLOW_NUL, error);
    Blob quoted = {0};
    json_t *value = NULL;
    if (blob_reserve(&quoted, quoted_length))
        value = json_loadb(quoted.data, big_integers_quote(quoted.data, text, length), JSON_ALLOW_NUL, error);
    else
        errno = ENOMEM;
    blob_free(&quoted);
    return value;
}

json_t *body_parse(char *text, size_t length, size_t tree_bytes, Problem *problem) {
    if (length > 0 && !check_and_mend(text, text + length, tree_bytes, problem))
        return NULL;
    json_error_t error = {0};
    errno = 0; /* jansson reports a lack of memory as bad syntax */
    json_t *body = body_load(length ? text : "", length, &error);
    if (json_is_object(body))
        return body;
    if (body)
        problem_set(problem, PROBLEM_INVALID, "the body must be a JSON object");
    else if (errno == ENOMEM)
        problem_no_memory(problem);
    else
        problem_set(problem, PROBLEM_INVALID, "the body is not JSON: %s, at byte %d", error.text,
                    error.position);
    json_decref(body);
    return NULL;
}
