#include "runtime/programs/serve/api/request.h"

#include <float.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "io/base/basics.h"
#include "io/base/big_integer.h"
#include "runtime/programs/common/console.h"
#include "runtime/programs/serve/api/body.h"
#include "runtime/programs/serve/api/messages.h"
#include "runtime/programs/serve/api/request_constraints.h"
#include "runtime/programs/serve/api/request_sampling.h"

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
    /* Outside schemas and arguments, an integer beyond 64 bits need not be exact. */
    if (big_integer_digits(value)) {
        double rounded = fmax(fmin(strtod(big_integer_digits(value), NULL), DBL_MAX), -DBL_MAX);
        json_object_set_new((json_t *)object, name, json_real(rounded));
        value = json_object_get(object, name);
    }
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
    if (!number)
        return fallback;
    if (value >= least && value <= most)
        return value;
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

uint64_t request_random_number(void) {
    uint64_t number;
    ssize_t filled = getrandom(&number, sizeof number, 0);
    return filled == sizeof number ? number : (uint64_t)(clock_seconds() * 1e9);
}

void request_set(Request *request, const char *name, json_t *value) {
    if (value && json_object_set_new(request->turn, name, value) != 0)
        problem_no_memory(&request->problem);
}

/* llama.cpp's clients send -1 for no limit. */
void request_read_max_tokens(Request *request, const char *name) {
    double limit = number_field(request, request->body, name, -1, DBL_MAX, -1);
    if (limit == 0 || limit >= 1)
        request->max_tokens = saturate(limit);
    else if (limit != -1)
        REQUEST_REFUSE(request, "'%s' must be a whole number, or -1 for no limit", name);
}

static bool holds_an_id(const json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_is_integer(json_array_get(list, i)))
            return true;
    return false;
}

/* Returns whether the prompt is well formed, and adds the length of its text to *text_bytes. */
static bool check_prompt(const Request *request, const json_t *prompt, size_t *text_bytes) {
    *text_bytes += json_string_length(prompt);
    for (size_t i = 0; i < json_array_size(prompt); i++) {
        const json_t *part = json_array_get(prompt, i);
        *text_bytes += json_string_length(part);
        if (!json_is_string(part) && !request_is_token(request, part))
            return false;
    }
    return json_is_string(prompt) || json_array_size(prompt) > 0;
}

bool request_is_token(const Request *request, const json_t *value) {
    return json_is_integer(value) && json_integer_value(value) >= 0 &&
           json_integer_value(value) < request->rules->vocab_size;
}

void request_read_prompts(Request *request) {
    json_t *given = field(request, request->body, "prompt");
    /* As in llama.cpp, a list with a token id in it is a single prompt, whatever else it holds. */
    bool is_list = json_array_size(given) > 0 && !holds_an_id(given);
    request->prompts = is_list ? json_incref(given) : json_pack("[O?]", given);
    request->prompt_count = (uint32_t)json_array_size(request->prompts);
    if (!request->prompts)
        problem_no_memory(&request->problem);
    if (request->prompt_count > MAX_PROMPTS)
        REQUEST_REFUSE(request, "'prompt' may list at most %d prompts", MAX_PROMPTS);
    size_t text_bytes = 0;
    for (size_t i = 0; i < request->prompt_count; i++)
        if (!check_prompt(request, json_array_get(request->prompts, i), &text_bytes))
            REQUEST_REFUSE(
                request, "'prompt' must be a string, an array of token ids from 0 to %u, or a list of those",
                request->rules->vocab_size - 1);
    if (text_bytes <= request->rules->text_bytes)
        return;
    if (request->prompt_count == 1)
        request_refuse_text(request, text_bytes);
    problem_set(&request->problem, PROBLEM_TOO_LARGE,
                "the prompts have more than %zu bytes of text; send fewer at once, or raise --max-body",
                request->rules->text_bytes);
}

void request_read_choices(Request *request) {
    double count = number_field(request, request->body, "n", 1, MAX_CHOICES, 1);
    count = number_field(request, request->body, "n_cmpl", 1, MAX_CHOICES, count);
    request->choices_per_prompt = (uint32_t)count;
}

void request_read_stop(Request *request, const char *name) {
    request_set(request, "stop", json_incref(field(request, request->body, name)));
}

void request_read_progress(Request *request) {
    bool stream = flag_field(request, request->body, "stream");
    request->return_progress = flag_field(request, request->body, "return_progress") && stream;
    request->timings_per_token = flag_field(request, request->body, "timings_per_token") && stream;
}

static void read_thinking_budget(Request *request, const json_t *object, const char *name) {
    double budget = number_field(request, object, name, -1, DBL_MAX, -2);
    if (budget >= 0)
        request_set(request, "thinking_budget", json_integer(saturate(budget)));
    else if (budget == -1)
        json_object_del(request->turn, "thinking_budget");
}

/* Turns thinking on or off, overriding any flag: that may have been given as a template variable too. */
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

/* Variables named "..._token" may spell control tokens, so they are not a client's to set. */
static void read_template_variables(Request *request) {
    json_t *given = typed_field(request, request->body, "chat_template_kwargs", JSON_OBJECT);
    json_t *value;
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

/* Reads the members that only some APIs define, but that mean the same in all. */
static void read_common(Request *request) {
    const json_t *body = request->body;
    field(request, body, "model");
    request->stream = flag_field(request, body, "stream");
    request_read_sampling(request);
    request_read_constraints(request);
    request_refuse_unsupported(request);
    request_read_max_tokens(request, "n_predict");
    read_thinking(request);
    request_set(request, "parallel_tool_calls",
                json_incref(typed_field(request, body, "parallel_tool_calls", JSON_TRUE)));
    /* The older API has room for one call only. */
    if (request->legacy_functions)
        request_set(request, "parallel_tool_calls", json_false());
    read_template_variables(request);
}

static void read_body(Request *request, RequestReader *read) {
    read(request);
    message_end(request);
    read_common(request);
    if (!request->prompts && json_array_size(json_object_get(request->turn, "messages")) == 0)
        REQUEST_REFUSE(request, "the request has no messages");
    if (request->rules->max_tokens > 0 && request->max_tokens > request->rules->max_tokens)
        request->max_tokens = request->rules->max_tokens;
    const char *name;
    json_t *value;
    json_object_foreach(request->unread, name, value) {
        if (!json_is_null(value) && request->problem.kind == PROBLEM_NONE)
            request_note_ignored("the field", name);
    }
}

bool request_read(Request *request, RequestReader *read, const RequestRules *rules, Blob *text) {
    *request = (Request){.rules = rules,
                         .sampling = rules->sampling,
                         .max_tokens = INT32_MAX,
                         .prompt_count = 1,
                         .choices_per_prompt = 1};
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
    json_decref(request->prompts);
    json_decref(request->tool_origins);
    blob_free(&request->biases);
    *request = (Request){0};
}
