#include "runtime/programs/serve/api/body.h"

#include <string.h>

#include "io/base/json.h"
#include "runtime/programs/serve/api/blob.h"

/* These are the bytes that jansson allocates for each part of a tree, rounded up. */
enum { VALUE_BYTES = 96, OBJECT_BYTES = 224, ARRAY_BYTES = 128, MEMBER_BYTES = 112 };

static size_t tree_cost(char c) {
    switch (c) {
    case '{': return OBJECT_BYTES;
    case '[': return ARRAY_BYTES;
    case ':': return MEMBER_BYTES;
    case ',': return VALUE_BYTES;
    default: return 0;
    }
}

static bool check_limits(const char *at, const char *end, size_t tree_bytes, Problem *problem) {
    static const char arguments_key[] = "\"arguments\"";
    size_t bytes = 0;
    long depth = 0;
    /* A call's arguments are JSON within a string, and become a tree later, so their text counts too. */
    bool in_arguments = false;
    while (at < end) {
        char c = *at;
        size_t length = c == '"' ? json_quoted_length(at, (size_t)(end - at)) : 1;
        size_t counted = in_arguments ? length : 1;
        for (size_t i = 0; i < counted; i++)
            bytes += tree_cost(at[i]);
        if (c == '"')
            in_arguments = strncmp(at, arguments_key, strlen(arguments_key)) == 0;
        else if (c == '{' || c == '[')
            depth++;
        else if (c == '}' || c == ']')
            depth--;
        if (depth > BODY_MAX_DEPTH)
            return problem_set(problem, PROBLEM_INVALID, "the JSON nests deeper than %d levels",
                               BODY_MAX_DEPTH);
        if (bytes > tree_bytes)
            return problem_set(problem, PROBLEM_TOO_LARGE, "the JSON has too many values; raise --max-body");
        at += length;
    }
    return true;
}

/* A repaired copy is made in a Blob, so that it counts against the memory of requests. */
static Status load_charged(const char *text, size_t length, json_t **value) {
    size_t repaired_length = json_repair(NULL, text, length, REPAIR_BIG_INTEGERS);
    if (repaired_length == length)
        return json_load_text(text, length, JSON_ALLOW_NUL, value);
    Blob repaired = {0};
    *value = NULL;
    if (!blob_reserve(&repaired, repaired_length))
        return FAIL_NO_MEMORY();
    json_repair(repaired.data, text, length, REPAIR_BIG_INTEGERS);
    Status status = json_load_text(repaired.data, repaired_length, JSON_ALLOW_NUL, value);
    blob_free(&repaired);
    return status;
}

json_t *body_load(const char *text, size_t length) {
    json_t *value;
    load_charged(text, length, &value);
    return value;
}

json_t *body_parse(char *text, size_t length, size_t tree_bytes, Problem *problem) {
    if (length > 0) {
        if (!check_limits(text, text + length, tree_bytes, problem))
            return NULL;
        json_repair_surrogates(text, length);
    }
    json_t *body;
    Status status = load_charged(length ? text : "", length, &body);
    if (json_is_object(body))
        return body;
    if (status == STATUS_OK)
        problem_set(problem, PROBLEM_INVALID, "the body must be a JSON object");
    else if (status == STATUS_NO_MEMORY)
        problem_no_memory(problem);
    else
        problem_set(problem, PROBLEM_INVALID, "the body is %s", error_message());
    json_decref(body);
    return NULL;
}
