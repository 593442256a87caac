#include "runtime/programs/serve/api/request_sampling.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "runtime/programs/common/console.h"

/* The bias of a banned token is finite, so that a grammar can still take that token where there is no other.
 */
#define BANNED_BIAS (-1e30f)

static void read_seed(Request *request) {
    const json_t *seed = typed_field(request, request->body, "seed", JSON_REAL);
    uint64_t *to = &request->sampling.seed;
    if (json_is_real(seed))
        memcpy(to, &(double){json_real_value(seed)}, sizeof *to);
    else if (seed && json_integer_value(seed) != -1)
        *to = (uint64_t)json_integer_value(seed);
    else if (seed || !request->rules->fixed_seed)
        *to = request_random_number();
}

static void read_float(Request *request, const char *name, double least, double most, float *value) {
    *value = (float)number_field(request, request->body, name, least, most, *value);
}

static void read_numbers(Request *request) {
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
    double window =
        number_field(request, request->body, "repeat_last_n", -1, DBL_MAX, sampling->penalty_window);
    sampling->penalty_window =
        window < 0 || window > request->rules->context ? request->rules->context : saturate(window);
    if (field(request, request->body, "ignore_eos"))
        sampling->ignore_end = flag_field(request, request->body, "ignore_eos");
    read_seed(request);
}

/* In llama.cpp, `false` bans a token. */
static void add_bias(Request *request, long token, const json_t *value) {
    if (token < 0 || token >= (long)request->rules->vocab_size)
        REQUEST_REFUSE(request, "'logit_bias' must name token ids, from 0 to %u",
                       request->rules->vocab_size - 1);
    double number = json_number_value(value);
    if (!json_is_false(value) && (!json_is_number(value) || fabs(number) > 100))
        REQUEST_REFUSE(request, "a value of 'logit_bias' must be from -100 to 100, or false");
    TokenValue bias = {(int32_t)token, json_is_false(value) ? BANNED_BIAS : (float)number};
    if (request->biases.length == MAX_LOGIT_BIASES * sizeof bias)
        REQUEST_REFUSE(request, "'logit_bias' may have at most %d entries", MAX_LOGIT_BIASES);
    if (request->problem.kind == PROBLEM_NONE)
        blob_add(&request->biases, &bias, sizeof bias);
}

/* A text stands for each of its tokens. */
static void add_bias_of_text(Request *request, const char *text, size_t length, const json_t *value) {
    int32_t *tokens;
    size_t count;
    if (length > MAX_LOGIT_BIASES ||
        offload_tokenize(request->rules->vocab, text, length, 0, &tokens, &count) != OFFLOAD_OK) {
        REQUEST_REFUSE(request, "a text in 'logit_bias' may have at most %d bytes", MAX_LOGIT_BIASES);
        return;
    }
    for (size_t i = 0; i < count; i++)
        add_bias(request, tokens[i], value);
    offload_free(tokens);
}

/* OpenAI's form is {"15": -2}, and llama.cpp's [[15, -2], ["text", false]]. */
static void read_biases(Request *request) {
    json_t *biases = field(request, request->body, "logit_bias");
    if (biases && !json_is_array(biases) && !json_is_object(biases))
        REQUEST_REFUSE(request, "'logit_bias' must be an object, or a list of pairs");
    for (size_t i = 0; i < json_array_size(biases) && request->problem.kind == PROBLEM_NONE; i++) {
        const json_t *pair = json_array_get(biases, i);
        const json_t *token = json_array_get(pair, 0);
        if (json_is_string(token))
            add_bias_of_text(request, json_string_value(token), json_string_length(token),
                             json_array_get(pair, 1));
        else
            add_bias(request, json_is_integer(token) ? (long)json_integer_value(token) : -1,
                     json_array_get(pair, 1));
    }
    const char *key;
    json_t *value;
    json_object_foreach(biases, key, value) {
        char *end;
        long token = strtol(key, &end, 10);
        add_bias(request, end == key || *end ? -1 : token, value);
    }
    if (request->biases.failed)
        problem_no_memory(&request->problem);
}

void request_read_sampling(Request *request) {
    read_numbers(request);
    read_biases(request);
}

offload_sampling request_choice_sampling(const Request *request, uint32_t choice) {
    offload_sampling sampling = request->sampling;
    sampling.seed += choice % request->choices_per_prompt;
    return sampling;
}

json_t *sampling_settings(const offload_sampling *sampling, uint32_t max_tokens) {
    json_int_t limit = max_tokens == INT32_MAX ? -1 : (json_int_t)max_tokens;
    return json_pack("{s:f,s:I,s:f,s:f,s:I,s:f,s:f,s:f,s:b,s:I,s:I}", "temperature", sampling->temperature,
                     "top_k", (json_int_t)sampling->top_k, "top_p", sampling->top_p, "min_p", sampling->min_p,
                     "repeat_last_n", (json_int_t)sampling->penalty_window, "repeat_penalty",
                     sampling->repeat_penalty, "presence_penalty", sampling->presence_penalty,
                     "frequency_penalty", sampling->frequency_penalty, "ignore_eos", sampling->ignore_end,
                     "n_predict", limit, "max_tokens", limit);
}

/* A number in this range changes nothing. Nor does an empty text, list or object; true and false count as 1
 * and 0. */
typedef struct {
    const char *name;
    double least, most;
} Unsupported;

static const Unsupported UNSUPPORTED[] = {
    /* llama.cpp's */
    {"typical_p", 1, INFINITY},
    {"typ_p", 1, INFINITY},
    {"tfs_z", 1, INFINITY},
    {"top_n_sigma", -INFINITY, 0},
    {"mirostat", 0, 0},
    {"dynatemp_range", -INFINITY, 0},
    {"dry_multiplier", 0, 0},
    {"xtc_probability", -INFINITY, 0},
    {"adaptive_target", -INFINITY, -DBL_MIN},
    {"min_keep", -INFINITY, 1},
    {"samplers", 0, 0},
    {"n_indent", -INFINITY, 0},
    {"n_cmpl", 1, 1},
    {"t_max_predict_ms", -INFINITY, 0},
    {"lora", 0, 0},
    {"post_sampling_probs", 0, 0},
    {"grammar_lazy", 0, 0},
    {"grammar_triggers", 0, 0},
    /* vLLM's */
    {"min_tokens", -INFINITY, 0},
    {"use_beam_search", 0, 0},
    {"stop_token_ids", 0, 0},
    {"include_stop_str_in_output", 0, 0},
    {"skip_special_tokens", 1, 1},
    {"bad_words", 0, 0},
    {"allowed_token_ids", 0, 0},
    {"logits_processors", 0, 0},
    {"structural_tag", 0, 0},
    {"truncate_prompt_tokens", 0, 0},
    {"chat_template", 0, 0},
    {"documents", 0, 0},
    {"echo", 0, 0},
    /* OpenAI's, Anthropic's and OpenRouter's */
    {"audio", 0, 0},
    {"web_search_options", 1, 0},
    {"background", 0, 0},
    {"mcp_servers", 0, 0},
    {"top_a", 0, 0},
};

static bool changes_nothing(const json_t *value, const Unsupported *member) {
    if (json_is_number(value) || json_is_boolean(value)) {
        double number = json_is_true(value) ? 1 : json_number_value(value);
        return number >= member->least && number <= member->most;
    }
    /* Where no value is harmless, an empty one asks for the feature too. */
    return member->least <= member->most &&
           json_array_size(value) + json_object_size(value) + json_string_length(value) == 0;
}

static bool ends_with_reply(const Request *request) {
    const json_t *messages = json_object_get(request->turn, "messages");
    const char *role =
        json_string_value(json_object_get(json_array_get(messages, json_array_size(messages) - 1), "role"));
    return role && strcmp(role, "assistant") == 0;
}

void request_refuse_unsupported(Request *request) {
    const json_t *body = request->body;
    for (const Unsupported *member = UNSUPPORTED; member < UNSUPPORTED + COUNT_OF(UNSUPPORTED); member++) {
        /* A member that the API's reader has taken is one that this API implements. */
        if (!json_object_get(request->unread, member->name))
            continue;
        const json_t *value = field(request, body, member->name);
        if (value && !changes_nothing(value, member))
            REQUEST_REFUSE(request, "'%s' is not supported, and would change the answer; leave it out",
                           member->name);
    }
    const json_t *modalities = field(request, body, "modalities");
    for (size_t i = 0; i < json_array_size(modalities); i++) {
        const char *modality = json_string_value(json_array_get(modalities, i));
        if (!modality || strcmp(modality, "text") != 0)
            REQUEST_REFUSE(request, "'modalities' may list only text");
    }
    /* A final message of the assistant's is always continued, and any other always gets a reply. */
    bool continues = ends_with_reply(request);
    const json_t *prompts = field(request, body, "add_generation_prompt");
    const json_t *resumes = field(request, body, "continue_final_message");
    if ((json_is_false(prompts) && !continues) || (json_is_true(prompts) && continues) ||
        (json_is_true(resumes) && !continues))
        REQUEST_REFUSE(
            request, "'add_generation_prompt' and 'continue_final_message' must agree with the last message, "
                     "which is continued if it is the assistant's");
}
