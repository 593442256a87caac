/* Gives the GGUFs that Ollama publishes the names and keys that llama.cpp's converter would have written.
 * Their vision, audio and prediction tensors stay in the list, and the builder passes over them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats/gguf/layouts.h"
#include "io/base/basics.h"

#define PRE_TOKENIZER_KEY "tokenizer.ggml.pre"

enum { KEY_BYTES = 1088 }; /* the longest key of a GGUF, with room for another architecture in front */

/* Endings of the names of a layer's tensors. */
static const struct {
    const char *ollama, *plain;
} renamings[] = {
    {".attn_out.weight", ".attn_output.weight"},
    {".attn_out.bias", ".attn_output.bias"},
    {".ssm_dt", ".ssm_dt.bias"},
    {".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale"},
};

static Status rename_tensor(Tensor *tensor) {
    if (strncmp(tensor->name, "blk.", strlen("blk.")) != 0)
        return STATUS_OK;
    const char *ending = strchr(tensor->name + strlen("blk."), '.');
    for (size_t i = 0; ending && i < COUNT_OF(renamings); i++) {
        if (strcmp(ending, renamings[i].ollama) != 0)
            continue;
        char *name;
        if (asprintf(&name, "%.*s%s", (int)(ending - tensor->name), tensor->name, renamings[i].plain) < 0)
            return FAIL_NO_MEMORY();
        free(tensor->name);
        tensor->name = name;
        break;
    }
    return STATUS_OK;
}

static bool says(const json_t *metadata, const char *key, const char *text) {
    const char *value = json_string_value(json_object_get(metadata, key));
    return value && strcmp(value, text) == 0;
}

/* Takes over the value, which is NULL if it could not be allocated. */
static Status set(json_t *metadata, const char *key, json_t *value) {
    return json_object_set_new_nocheck(metadata, key, value) == 0 ? STATUS_OK : FAIL_NO_MEMORY();
}

/* Ollama's converter writes "default" for every pre-tokenizer that it does not recognise. */
static Status name_pre_tokenizer(json_t *metadata, const char *name) {
    if (json_object_get(metadata, PRE_TOKENIZER_KEY) && !says(metadata, PRE_TOKENIZER_KEY, "default"))
        return STATUS_OK;
    return set(metadata, PRE_TOKENIZER_KEY, json_string(name));
}

/* Replaces the architecture "gptoss" with "gpt-oss", in its keys too. */
static Status rename_gpt_oss_keys(ModelSource *source) {
    json_t *renamed = json_object();
    Status status = renamed ? STATUS_OK : FAIL_NO_MEMORY();
    const char *key;
    json_t *value;
    json_object_foreach(source->config, key, value) {
        char plain[KEY_BYTES];
        if (strncmp(key, "gptoss.", strlen("gptoss.")) == 0)
            snprintf(plain, sizeof plain, "gpt-oss%s", key + strlen("gptoss"));
        else
            snprintf(plain, sizeof plain, "%s", key);
        if (status == STATUS_OK)
            status = set(renamed, plain, json_incref(value));
    }
    json_decref(source->config);
    source->config = renamed;
    TRY(status);
    return set(renamed, "general.architecture", json_string("gpt-oss"));
}

static Status correct_gpt_oss(ModelSource *source) {
    TRY(rename_gpt_oss_keys(source));
    json_t *metadata = source->config;
    if (!json_object_get(metadata, "gpt-oss.rope.scaling.type"))
        TRY(set(metadata, "gpt-oss.rope.scaling.type", json_string("yarn")));
    /* The experts' width is not stated, so it is read from their shape. */
    for (size_t i = 0; i < source->tensor_count; i++) {
        const Tensor *tensor = &source->tensors[i];
        if (tensor->rank == 3 && strcmp(tensor->name, "blk.0.ffn_down_exps.weight") == 0)
            TRY(set(metadata, "gpt-oss.expert_feed_forward_length",
                    json_integer((json_int_t)tensor->shape[2])));
    }
    return set(metadata, PRE_TOKENIZER_KEY, json_string("gpt-4o"));
}

/* Ollama lists the KV heads of each layer, with 0 for a recurrent one. The plain layout has one count, and a
 * list of flags for the recurrent layers. */
static Status correct_kv_heads(json_t *metadata, const char *architecture) {
    char heads_key[KEY_BYTES];
    snprintf(heads_key, sizeof heads_key, "%s.attention.head_count_kv", architecture);
    const json_t *heads = json_object_get(metadata, heads_key);
    if (!json_is_array(heads))
        return STATUS_OK;
    char flags_key[KEY_BYTES];
    snprintf(flags_key, sizeof flags_key, "%s.attention.recurrent_layers", architecture);
    json_t *flags = json_array();
    TRY(set(metadata, flags_key, flags));

    json_int_t most = 0;
    bool any_recurrent = false;
    for (size_t layer = 0; layer < json_array_size(heads); layer++) {
        json_int_t count = json_integer_value(json_array_get(heads, layer));
        if (json_array_append_new(flags, json_boolean(count == 0)) != 0)
            return FAIL_NO_MEMORY();
        if (count == 0)
            any_recurrent = true;
        if (count > most)
            most = count;
    }
    /* A list with no zeros does not tell the layers apart, and full_attention_interval does. */
    if (!any_recurrent)
        json_object_del(metadata, flags_key);
    return set(metadata, heads_key, json_integer(most));
}

/* Gemma 4's tokenizer is labelled as SentencePiece, but goes by its list of merges. */
static Status correct_gemma4(json_t *metadata) {
    if (says(metadata, "tokenizer.ggml.model", "llama") && json_object_get(metadata, "tokenizer.ggml.merges"))
        return set(metadata, "tokenizer.ggml.model", json_string("gemma4"));
    return STATUS_OK;
}

Status gguf_undo_ollama_layout(ModelSource *source) {
    for (size_t i = 0; i < source->tensor_count; i++)
        TRY(rename_tensor(&source->tensors[i]));
    const char *architecture = json_string_value(json_object_get(source->config, "general.architecture"));
    if (!architecture)
        return STATUS_OK;
    if (strcmp(architecture, "gptoss") == 0)
        return correct_gpt_oss(source);
    if (strcmp(architecture, "gemma4") == 0)
        return correct_gemma4(source->config);
    if (strcmp(architecture, "qwen3next") == 0)
        return correct_kv_heads(source->config, architecture);
    if (strcmp(architecture, "qwen35") == 0 || strcmp(architecture, "qwen35moe") == 0) {
        TRY(correct_kv_heads(source->config, architecture));
        return name_pre_tokenizer(source->config, "qwen35");
    }
    return STATUS_OK;
}
