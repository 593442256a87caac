/* The entry points of the Jinja engine. Each does its work inside run_guarded. */
#include <stdlib.h>

#include "io/base/big_integer.h"
#include "runtime/text/jinja/syntax.h"

struct JinjaTemplate {
    JinjaRun run; /* owns the tree */
    Text source;
    const Node *body;
};

typedef struct {
    const Node *body;
    const json_t *const *variables;
    size_t count;
    JinjaTrust *trust;
    Text result;
} Rendering;

static void compile(JinjaRun *run, void *job) {
    JinjaTemplate *compiled = job;
    compiled->body = parse_template(run, lex(run, compiled->source));
}

Status jinja_compile(const char *source, size_t length, JinjaTemplate **compiled) {
    *compiled = NULL;
    if (length > JINJA_MAX_SOURCE)
        return FAIL(STATUS_UNSUPPORTED, "the template has %zu bytes; the limit is %d", length,
                    JINJA_MAX_SOURCE);
    JinjaTemplate *created = calloc(1, sizeof *created);
    if (!created)
        return FAIL_NO_MEMORY();
    created->source = (Text){.data = source, .length = (uint32_t)length};
    Status status = run_guarded(&created->run, compile, created);
    if (status == STATUS_OK)
        *compiled = created;
    else
        jinja_destroy(created);
    return status;
}

void jinja_destroy(JinjaTemplate *compiled) {
    if (compiled)
        run_release(&compiled->run);
    free(compiled);
}

static void render(JinjaRun *run, void *job) {
    Rendering *rendering = job;
    Scope *scope = scope_create(run, NULL);
    for (size_t i = 0; i < rendering->count; i++) {
        const char *name;
        json_t *json;
        json_object_foreach((json_t *)rendering->variables[i], name, json) {
            JsonPlace place = {.trust = rendering->trust, .variable = name, .key = name};
            dict_set(run, &scope->variables, string_value(name), value_from_json(run, json, place));
        }
    }
    rendering->result = execute(run, scope, rendering->body);
}

static Status copy_out(Text result, JinjaOutput *output) {
    char *text = calloc((size_t)result.length + 1, 1);
    uint8_t *foreign = malloc((size_t)result.length + 1);
    if (!text || !foreign) {
        free(text);
        free(foreign);
        return FAIL_NO_MEMORY();
    }
    if (result.length) {
        memcpy(text, result.data, result.length);
        memcpy(foreign, result.foreign, result.length);
    }
    *output = (JinjaOutput){.text = text, .foreign = foreign, .length = result.length};
    return STATUS_OK;
}

Status jinja_render(const JinjaTemplate *compiled, const json_t *const *variables, size_t count,
                    JinjaTrust *trust, int64_t now, JinjaOutput *output) {
    JinjaRun run = {.now = now};
    Rendering rendering = {.body = compiled->body, .variables = variables, .count = count, .trust = trust};
    *output = (JinjaOutput){0};
    Status status = run_guarded(&run, render, &rendering);
    if (status == STATUS_OK)
        status = copy_out(rendering.result, output);
    run_release(&run);
    return status;
}

typedef struct {
    const json_t *value;
    Text result;
} Printing;

static void print_value(JinjaRun *run, void *job) {
    Printing *printing = job;
    JsonStyle style = {.item_separator = text_of(", "), .key_separator = text_of(": ")};
    StringBuilder out = {.run = run};
    print_json(&out, value_from_json(run, printing->value, (JsonPlace){0}), &style, 0);
    printing->result = builder_text(&out);
}

Status jinja_to_json(const json_t *value, char **text) {
    JinjaRun run = {0};
    Printing printing = {.value = value};
    *text = NULL;
    Status status = run_guarded(&run, print_value, &printing);
    if (status == STATUS_OK) {
        *text = strndup(printing.result.data, printing.result.length);
        if (!*text)
            status = FAIL_NO_MEMORY();
    }
    if (*text) {
        size_t length = big_integers_unquote(*text, NULL, strlen(*text));
        (*text)[length] = '\0';
    }
    run_release(&run);
    return status;
}
