#include "runtime/text/generation_config.h"

#include "formats/json.h"
#include "runtime/text/vocab.h"

static const offload_sampling llama_cpp_defaults = {.size = sizeof(offload_sampling),
                                                    .temperature = 0.8f,
                                                    .top_k = 40,
                                                    .top_p = 0.95f,
                                                    .min_p = 0.05f,
                                                    .repeat_penalty = 1,
                                                    .penalty_window = 64};

typedef struct {
    const json_t *object;
    bool gguf;
} Settings;

/* Returns a setting, or `fallback` if it is absent. A value out of range counts as absent and is no error,
 * since it is only a default. */
static double setting(Settings settings, const char *gguf_key, const char *json_key, double least,
                      double most, double fallback) {
    const json_t *value = json_object_get(settings.object, settings.gguf ? gguf_key : json_key);
    double number = json_number_value(value);
    return json_is_number(value) && number >= least && number <= most ? number : fallback;
}

static void read_sampling(Settings from, offload_sampling *to) {
    *to = llama_cpp_defaults;
    to->temperature = (float)setting(from, "general.sampling.temp", "temperature", 0, 100, to->temperature);
    to->top_k = (uint32_t)setting(from, "general.sampling.top_k", "top_k", 0, INT32_MAX, to->top_k);
    to->top_p = (float)setting(from, "general.sampling.top_p", "top_p", 0, 1, to->top_p);
    to->min_p = (float)setting(from, "general.sampling.min_p", "min_p", 0, 1, to->min_p);
    to->repeat_penalty = (float)setting(from, "general.sampling.penalty_repeat", "repetition_penalty", 0.01,
                                        100, to->repeat_penalty);
    if (json_is_false(json_object_get(from.object, "do_sample")))
        to->temperature = 0;
}

bool generation_is_end(const Generation *generation, int32_t token) {
    for (uint32_t i = 0; i < generation->end_count; i++)
        if (generation->ends[i] == token)
            return true;
    return false;
}

static void add_end(Generation *generation, json_int_t token, uint32_t vocab_size) {
    if (token >= 0 && token < vocab_size && generation->end_count < MAX_END_TOKENS)
        generation->ends[generation->end_count++] = (int32_t)token;
}

/* Adds the end tokens that a config states, which may be one id or a list of them. */
static void add_stated_ends(Generation *generation, const json_t *ids, uint32_t vocab_size) {
    if (json_is_integer(ids))
        add_end(generation, json_integer_value(ids), vocab_size);
    for (size_t i = 0; i < json_array_size(ids); i++)
        if (json_is_integer(json_array_get(ids, i)))
            add_end(generation, json_integer_value(json_array_get(ids, i)), vocab_size);
}

Status generation_read(const ModelSource *source, const offload_vocab *vocab, uint32_t vocab_size,
                       Generation *generation) {
    bool gguf = source->naming == NAMING_GGUF;
    json_t *own_file = NULL;
    Status status = gguf ? STATUS_OK : json_read_named(source->folder, "generation_config.json", &own_file);
    if (status != STATUS_OK && status != STATUS_NOT_FOUND)
        return status;
    Settings settings = {own_file ? own_file : source->config, gguf};
    read_sampling(settings, &generation->sampling);
    generation->end_count = 0;
    for (int32_t token = 0; vocab && token < tokenizer_size(vocab->tokenizer); token++)
        if (tokenizer_is_end(vocab->tokenizer, token))
            add_end(generation, token, vocab_size);
    if (!vocab)
        add_stated_ends(
            generation,
            json_object_get(settings.object, gguf ? "tokenizer.ggml.eos_token_id" : "eos_token_id"),
            vocab_size);
    json_decref(own_file);
    return STATUS_OK;
}
