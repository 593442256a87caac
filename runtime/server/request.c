#include "runtime/server/request.h"

#include <float.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "runtime/cli/console.h"
#include "runtime/server/body.h"
#include "runtime/server/messages.h"

enum { MAX_NOTES = 64, NOTE_BYTES = 96 };

json_t *field(Request *request, const json_t *object, const char *name) {
    if (object == request->body)
        json_object_del(request->unread, name);
    json_t *value = json_object_get(object, name);
    return json_is_null(value) ? NULL : value;
}

static const char *type_name(json_type type) {
    static const char *const names[] = {
        [JSON_OBJECT] = "an object",       [JSON_ARRAY] = "an array", [JSON_STRING] = "a string",
        [JSON_INTEGER] = "a whole number", [JSON_REAL] = "a number",  [JSON_TRUE] = "true or false"};
    return names[type];
}

json_t *typed_field(Request *request, const json_t *object, const char *name, json_type type) {
    json_t *value = field(request, object, name);
    if (!value || json_typeof(value) == type || (type == JSON_TRUE && json_is_false(value)) ||
        (type == JSON_REAL && json_is_integer(value)))
        return value;
    REQUEST_REFUSE(request, "'%s' must be %s", name, type_name(type));
    return NULL;
}

json_t *required_field(Request *request, const json_t *object, const char *name, json_type type) {
    json_t *value = typed_field(request, object, name, type);
    if (!value)
        REQUEST_REFUSE(request, "'%s' is missing; it must be %s", name, type_name(type));
    return value;
}

const char *text_field(Request *request, const json_t *object, const char *name) {
    const json_t *text = typed_field(request, object, name, JSON_STRING);
    return text ? json_string_value(text) : "";
}

bool flag_field(Request *request, const json_t *object, const char *name) {
    const json_t *flag = typed_field(request, object, name, JSON_TRUE);
    return json_is_true(flag);
}

double number_field(Request *request, const json_t *object, const char *name, double least, double most,
                    double fallback) {
    const json_t *number = typed_field(request, object, name, JSON_REAL);
    double value = json_number_value(number);
    if (!number || (value >= least && value <= most))
        return number ? value : fallback;
    if (most == DBL_MAX)
        REQUEST_REFUSE(request, "'%s' must be at least %g, not %g", name, least, value);
    else
        REQUEST_REFUSE(request, "'%s' must be from %g to %g, not %g", name, least, most, value);
    return fallback;
}

void request_note_ignored(const char *what, const char *name) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static char notes[MAX_NOTES][NOTE_BYTES];
    static size_t count;
    char note[NOTE_BYTES];
    snprintf(note, sizeof note, "%s '%.60s'", what, name);
    for (char *at = note; *at; at++)
        if (*at < ' ' || *at > '~')
            *at = '?';
    pthread_mutex_lock(&lock);
    size_t i = 0;
    while (i < count && strcmp(notes[i], note) != 0)
        i++;
    if (i == count && count < MAX_NOTES) {
        memcpy(notes[count++], note, sizeof note);
        console_say("ignoring %s, here and in later requests", note);
    }
    pthread_mutex_unlock(&lock);
}

void request_set(Request *request, const char *name, json_t *value) {
    if (value && json_object_set_new(request->turn, name, value) != 0)
        problem_no_memory(&request->problem);
}

static uint32_t saturate(double count) {
    return count < INT32_MAX ? (uint32_t)count : INT32_MAX;
}

/* llama.cpp's clients send -1 for no limit. */
void request_read_max_tokens(Request *request, const char *name) {
    double limit = number_field(request, request->body, name, -1, DBL_MAX, -1);
    if (limit >= 1)
        request->max_tokens = saturate(limit);
    else if (limit != -1)
        REQUEST_REFUSE(request, "'%s' must be at least 1", name);
}

void request_read_stop(Request *request, const char *name) {
    request_set(request, "stop", json_incref(field(request, request->body, name)));
}

static void read_thinking_budget(Request *request, const json_t *object, const char *name) {
    double budget = number_field(request, object, name, -1, DBL_MAX, -2);
    if (budget >= 0)
        request_set(request, "thinking_budget", json_integer(saturate(budget)));
    else if (budget == -1)
        json_object_del(request->turn, "thinking_budget");
}

/* It overrides a flag, however that was spelled. */
static void set_thinking(Request *request, bool on) {
    json_t *variables = json_object_get(request->turn, "chat_template_kwargs");
    json_object_del(variables, "enable_thinking");
    json_object_del(variables, "thinking");
    request_set(request, "enable_thinking", json_boolean(on));
}

/* Clients send Anthropic's form, {"type": "enabled", "budget_tokens": 1024}, to every API. */
static void read_thinking(Request *request) {
    const json_t *thinking = field(request, request->body, "thinking");
    if (json_is_boolean(thinking))
        set_thinking(request, json_is_true(thinking));
    else if (typed_field(request, request->body, "thinking", JSON_OBJECT))
        set_thinking(request, strcmp(text_field(request, thinking, "type"), "disabled") != 0);
    if (field(request, request->body, "enable_thinking"))
        set_thinking(request, flag_field(request, request->body, "enable_thinking"));
    read_thinking_budget(request, thinking, "budget_tokens");
    read_thinking_budget(request, request->body, "thinking_budget");
    request_set(request, "reasoning_effort",
                json_incref(typed_field(request, request->body, "reasoning_effort", JSON_STRING)));
}

void request_read_format(Request *request, const json_t *format) {
    if (!format)
        return;
    const char *type = text_field(request, format, "type");
    json_t *schema = strcmp(type, "json_schema") == 0 ? field(request, format, "schema") : NULL;
    request_set(request, "response_format",
                schema ? json_pack("{s:s,s:{s:O}}", "type", type, "json_schema", "schema", schema)
                       : json_pack("{s:s}", "type", type));
}

void request_add_tool(Request *request, const json_t *tool, const char *name, json_t *parameters) {
    const json_t *own_name = required_field(request, tool, "name", JSON_STRING);
    if (!own_name)
        return;
    if (!json_object_get(request->turn, "tools"))
        request_set(request, "tools", json_array());
    json_t *entry =
        json_pack("{s:s,s:{s:s,s:O*,s:O*}}", "type", "function", "function", "name",
                  name ? name : json_string_value(own_name), "description",
                  typed_field(request, tool, "description", JSON_STRING), "parameters", parameters);
    if (json_array_append_new(json_object_get(request->turn, "tools"), entry) != 0)
        problem_no_memory(&request->problem);
}

void request_choose_tool(Request *request, const char *name) {
    request_set(request, "tool_choice",
                json_pack("{s:s,s:{s:s}}", "type", "function", "function", "name", name));
}

static void read_seed(Request *request) {
    const json_t *seed = typed_field(request, request->body, "seed", JSON_REAL);
    uint64_t *to = &request->sampling.seed;
    if (json_is_real(seed))
        memcpy(to, &(double){json_real_value(seed)}, sizeof *to);
    else if (seed && json_integer_value(seed) != -1)
        *to = (uint64_t)json_integer_value(seed);
    else if ((seed || !request->rules->fixed_seed) && getrandom(to, sizeof *to, 0) != sizeof *to)
        *to += (uint64_t)(console_seconds() * 1e9);
}

static void read_float(Request *request, const char *name, double least, double most, float *value) {
    *value = (float)number_field(request, request->body, name, least, most, *value);
}

static void read_sampling(Request *request) {
    offload_sampling *sampling = &request->sampling;
    read_float(request, "temperature", 0, 100, &sampling->temperature);
    read_float(request, "top_p", 0, 1, &sampling->top_p);
    read_float(request, "min_p", 0, 1, &sampling->min_p);
    read_float(request, "presence_penalty", -100, 100, &sampling->presence_penalty);
    read_float(request, "frequency_penalty", -100, 100, &sampling->frequency_penalty);
    read_float(request, "repeat_penalty", 0.01, 100, &sampling->repeat_penalty);
    read_float(request, "repetition_penalty", 0.01, 100, &sampling->repeat_penalty);
    double top_k = number_field(request, request->body, "top_k", -1, DBL_MAX, sampling->top_k);
    sampling->top_k = top_k > 0 ? saturate(top_k) : 0;
    if (field(request, request->body, "ignore_eos"))
        sampling->ignore_end = flag_field(request, request->body, "ignore_eos");
    read_seed(request);
}

static void read_biases(Request *request) {
    json_t *biases = typed_field(request, request->body, "logit_bias", JSON_OBJECT), *value;
    if (json_object_size(biases) > MAX_LOGIT_BIASES)
        REQUEST_REFUSE(request, "'logit_bias' may have at most %d entries", MAX_LOGIT_BIASES);
    const char *key;
    json_object_foreach(biases, key, value) {
        char *end;
        long token = strtol(key, &end, 10);
        if (end == key || *end || token < 0 || token >= (long)request->rules->vocab_size)
            REQUEST_REFUSE(request, "the keys of 'logit_bias' must be token ids, from 0 to %u",
                           request->rules->vocab_size - 1);
        TokenValue bias = {(int32_t)token, (float)number_field(request, biases, key, -100, 100, 0)};
        blob_add(&request->biases, &bias, sizeof bias);
    }
    if (request->biases.failed)
        problem_no_memory(&request->problem);
}

/* Variables named "..._token" may spell control tokens, so they are not a client's to set. */
static void read_template_variables(Request *request) {
    json_t *given = typed_field(request, request->body, "chat_template_kwargs", JSON_OBJECT), *value;
    if (!given)
        return;
    json_t *merged = json_object();
    json_object_update(merged, json_object_get(request->turn, "chat_template_kwargs"));
    const char *name;
    json_object_foreach(given, name, value) {
        const char *suffix = strrchr(name, '_');
        if (suffix && strcmp(suffix, "_token") == 0)
            request_note_ignored("the template variable", name);
        else
            json_object_set(merged, name, value);
    }
    request_set(request, "chat_template_kwargs", merged);
}

/* Members that only some APIs define, but that mean the same in all. */
static void read_common(Request *request) {
    const json_t *body = request->body;
    field(request, body, "model");
    request->stream = flag_field(request, body, "stream");
    read_sampling(request);
    read_biases(request);
    read_thinking(request);
    request_set(request, "parallel_tool_calls",
                json_incref(typed_field(request, body, "parallel_tool_calls", JSON_TRUE)));
    read_template_variables(request);
}

static void read_body(Request *request, RequestReader *read) {
    read(request);
    message_end(request);
    read_common(request);
    if (!request->prompt && json_array_size(json_object_get(request->turn, "messages")) == 0)
        REQUEST_REFUSE(request, "the request has no messages");
    uint32_t most = request->rules->max_tokens ? request->rules->max_tokens : INT32_MAX;
    if (request->max_tokens == 0 || request->max_tokens > most)
        request->max_tokens = most;
    const char *name;
    json_t *value;
    json_object_foreach(request->unread, name, value) {
        if (!json_is_null(value) && request->problem.kind == PROBLEM_NONE)
            request_note_ignored("the field", name);
    }
}

bool request_read(Request *request, RequestReader *read, const RequestRules *rules, Blob *text) {
    *request = (Request){.rules = rules, .sampling = rules->sampling};
    request->body = body_parse(text->data, text->length, rules->tree_bytes, &request->problem);
    blob_free(text);
    if (!request->body)
        return false;
    request->unread = json_copy(request->body);
    request->turn = rules->turn ? json_deep_copy(rules->turn) : json_object();
    if (request->unread && request->turn)
        read_body(request, read);
    else
        problem_no_memory(&request->problem);
    json_decref(request->body);
    json_decref(request->unread);
    request->body = request->unread = NULL;
    blob_free(&request->content);
    blob_free(&request->reasoning);
    return request->problem.kind == PROBLEM_NONE;
}

void request_clear(Request *request) {
    json_decref(request->turn);
    json_decref(request->prompt);
    json_decref(request->tool_origins);
    blob_free(&request->biases);
    *request = (Request){0};
}
