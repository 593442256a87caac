/* The Jinja that chat templates use, as transformers sets it up: trim_blocks, lstrip_blocks, loop
 * controls and no autoescaping. A template can read nothing but its variables and the clock. */
#ifndef RUNTIME_TEXT_JINJA_JINJA_H
#define RUNTIME_TEXT_JINJA_JINJA_H

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "io/base/error.h"

enum {
    JINJA_MAX_SOURCE = 1 << 20,
    JINJA_MAX_TEXT = 32 << 20, /* any string, and the output */
    JINJA_MAX_MEMORY = 256 << 20,
    JINJA_MAX_STEPS = 100000000,
    JINJA_MAX_DEPTH = 500,
};

typedef struct JinjaTemplate JinjaTemplate;

/* Says whether a string among the variables is as good as the template's own text. `key` is the key that
 * it lies under, or "" in an array; `depth` is 0 for a variable itself. */
typedef bool JinjaTrust(const char *variable, const char *key, int depth, const char *text, size_t length);

/* A rendered text. The caller frees `text` and `foreign`. */
typedef struct {
    char *text;       /* NUL-terminated */
    uint8_t *foreign; /* [length] nonzero where the byte came from a string that is not trusted */
    size_t length;
} JinjaOutput;

/* Parses a template. The message of a syntax error starts with its line number. */
Status jinja_compile(const char *source, size_t length, JinjaTemplate **compiled);
void jinja_destroy(JinjaTemplate *compiled);

/* `variables` is a list of objects, which are only read; a later one overrides an earlier one.
 * strftime_now takes `now`, in Unix seconds, for the present, unless it is 0. */
Status jinja_render(const JinjaTemplate *compiled, const json_t *const *variables, size_t count,
                    JinjaTrust *trust, int64_t now, JinjaOutput *output);
/* Writes JSON as the tojson filter and Python's json.dumps do. The caller frees *text. */
Status jinja_to_json(const json_t *value, char **text);

#endif
