#include "runtime/load/rope_overrides.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { KEY_BYTES = 160 };

bool rope_is_overridden(const offload_model_options *options) {
    return options->rope_scaling || options->rope_scale != 0 || options->rope_base != 0 ||
           options->yarn_original_context != 0 || options->yarn_beta_fast != 0 ||
           options->yarn_beta_slow != 0;
}

static Status check_options(const offload_model_options *options) {
    const char *kind = options->rope_scaling;
    if (kind && strcmp(kind, "none") != 0 && strcmp(kind, "linear") != 0 && strcmp(kind, "yarn") != 0)
        return FAIL(STATUS_INVALID, "there is no RoPE scaling '%s'; use none, linear or yarn", kind);
    const float numbers[] = {options->rope_scale, options->rope_base, options->yarn_beta_fast,
                             options->yarn_beta_slow};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        if (!isfinite(numbers[i]) || numbers[i] < 0)
            return FAIL(STATUS_INVALID, "RoPE's scale, base and betas must be finite and not negative");
    return STATUS_OK;
}

/* Returns the part of config.json that describes the language model. */
static json_t *text_config(const ModelSource *source) {
    json_t *nested = json_object_get(source->config, "text_config");
    return json_is_object(nested) ? nested : source->config;
}

static void make_gguf_key(const ModelSource *source, const char *name, char key[KEY_BYTES]) {
    const char *architecture = json_string_value(json_object_get(source->config, "general.architecture"));
    snprintf(key, KEY_BYTES, "%s.%s", architecture ? architecture : "", name);
}

/* A setting has one name in config.json, and another in a GGUF. */
static const json_t *get_setting(const ModelSource *source, const char *name, const char *gguf_name) {
    if (source->naming == NAMING_GGUF) {
        char key[KEY_BYTES];
        make_gguf_key(source, gguf_name, key);
        return json_object_get(source->config, key);
    }
    const json_t *value = json_object_get(json_object_get(text_config(source), "rope_parameters"), name);
    return value ? value : json_object_get(json_object_get(text_config(source), "rope_scaling"), name);
}

/* Takes over the reference to `value`. rope_parameters is read before the older spellings, so it hides them.
 */
static Status set_setting(ModelSource *source, const char *name, const char *gguf_name, json_t *value) {
    char key[KEY_BYTES];
    make_gguf_key(source, gguf_name, key);
    int failed =
        source->naming == NAMING_GGUF
            ? json_object_set_new(source->config, key, value)
            : json_object_set_new(json_object_get(text_config(source), "rope_parameters"), name, value);
    return failed ? FAIL_NO_MEMORY() : STATUS_OK;
}

static Status set_number(ModelSource *source, const char *name, const char *gguf_name, double number) {
    return number == 0 ? STATUS_OK : set_setting(source, name, gguf_name, json_real(number));
}

static Status prepare_rope_parameters(ModelSource *source) {
    json_t *parameters = json_object_get(text_config(source), "rope_parameters");
    if (!json_is_object(parameters)) {
        int failed = json_object_set_new(text_config(source), "rope_parameters", json_object());
        return failed ? FAIL_NO_MEMORY() : STATUS_OK;
    }
    const char *key;
    json_t *value;
    json_object_foreach(parameters, key, value) {
        if (json_is_object(value))
            return FAIL(
                STATUS_UNSUPPORTED,
                "this model has RoPE settings for each kind of layer, such as rope_parameters.%s, which "
                "the --rope and --yarn flags cannot choose between; change them in config.json",
                key);
    }
    return STATUS_OK;
}

Status rope_override_config(const offload_model_options *options, ModelSource *source) {
    if (!rope_is_overridden(options))
        return STATUS_OK;
    TRY(check_options(options));
    if (source->naming != NAMING_GGUF)
        TRY(prepare_rope_parameters(source));

    /* As in llama.cpp, a scale alone is linear, unless the model has a kind of scaling of its own. */
    const char *kind = options->rope_scaling;
    const json_t *stated = get_setting(source, "rope_type", "rope.scaling.type");
    const char *own_kind =
        json_string_value(stated ? stated : get_setting(source, "type", "rope.scaling.type"));
    bool is_unscaled = !own_kind || strcmp(own_kind, "default") == 0 || strcmp(own_kind, "none") == 0;
    if (!kind && options->rope_scale != 0 && is_unscaled)
        kind = "linear";
    if (kind)
        TRY(set_setting(source, "rope_type", "rope.scaling.type", json_string(kind)));

    TRY(set_number(source, "factor", "rope.scaling.factor", options->rope_scale));
    TRY(set_number(source, "rope_theta", "rope.freq_base", options->rope_base));
    TRY(set_number(source, "original_max_position_embeddings", "rope.scaling.original_context_length",
                   options->yarn_original_context));
    TRY(set_number(source, "beta_fast", "rope.scaling.yarn_beta_fast", options->yarn_beta_fast));
    return set_number(source, "beta_slow", "rope.scaling.yarn_beta_slow", options->yarn_beta_slow);
}

uint32_t rope_extended_context(const offload_model_options *options, const ModelSource *source,
                               uint32_t stated) {
    const char *kind = json_string_value(get_setting(source, "rope_type", "rope.scaling.type"));
    if (options->rope_scale == 0 || (kind && strcmp(kind, "none") == 0))
        return stated;
    double original = json_number_value(
        get_setting(source, "original_max_position_embeddings", "rope.scaling.original_context_length"));
    if (original < 1)
        original = stated;
    return (uint32_t)fmin(fmax(original * options->rope_scale, 1), UINT32_MAX);
}
