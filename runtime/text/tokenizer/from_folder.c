/* The tokenizer of a Hugging Face folder, whose special tokens are named in up to four other files. */
#include "formats/json.h"
#include "runtime/text/tokenizer/internal.h"

enum { TOKENIZER_CONFIG, SPECIAL_TOKENS, GENERATION_CONFIG, MODEL_CONFIG, CONFIG_COUNT };

static Status read_configs(Folder *folder, json_t **configs) {
    static const char *const names[CONFIG_COUNT] = {"tokenizer_config.json", "special_tokens_map.json",
                                                    "generation_config.json", "config.json"};
    for (int i = 0; i < CONFIG_COUNT; i++) {
        Status status = json_read_named(folder, names[i], &configs[i]);
        if (status != STATUS_OK && status != STATUS_NOT_FOUND)
            return status;
    }
    return STATUS_OK;
}

/* A model that also takes images keeps its language model's settings one level down. */
static const json_t *get_setting(const json_t *config, const char *key) {
    const json_t *value = json_object_get(config, key);
    return value && !json_is_null(value) ? value
                                         : json_object_get(json_object_get(config, "text_config"), key);
}

/* The tokenizer's files give a special token's text; the model's give its id. */
static int32_t find_special(const Tokenizer *tokenizer, json_t *const *configs, const char *text_key,
                            const char *id_key) {
    for (int i = TOKENIZER_CONFIG; i <= SPECIAL_TOKENS; i++) {
        const json_t *value = json_object_get(configs[i], text_key);
        const char *text =
            json_string_value(json_is_object(value) ? json_object_get(value, "content") : value);
        if (!text)
            continue;
        int32_t id = tokenizer_find_added(tokenizer, text);
        if (id == NO_TOKEN)
            id = vocabulary_find(tokenizer, span_of(text));
        if (id != NO_TOKEN)
            return id;
    }
    for (int i = GENERATION_CONFIG; i <= MODEL_CONFIG; i++) {
        const json_t *value = get_setting(configs[i], id_key);
        if (json_is_array(value))
            value = json_array_get(value, 0);
        json_int_t id = json_integer_value(value);
        if (json_is_integer(value) && id >= 0 && id < tokenizer->size)
            return (int32_t)id;
    }
    return NO_TOKEN;
}

static void apply_configs(Tokenizer *tokenizer, json_t *const *configs, bool templated) {
    tokenizer->bos = find_special(tokenizer, configs, "bos_token", "bos_token_id");
    tokenizer->eos = find_special(tokenizer, configs, "eos_token", "eos_token_id");
    if (tokenizer->bos == NO_TOKEN && tokenizer->before.count == 1)
        tokenizer->bos = tokenizer->before.ids[0];
    for (int i = GENERATION_CONFIG; i <= MODEL_CONFIG; i++) {
        const json_t *ends = get_setting(configs[i], "eos_token_id");
        vocabulary_mark_end(tokenizer, ends);
        for (size_t j = 0; j < json_array_size(ends); j++)
            vocabulary_mark_end(tokenizer, json_array_get(ends, j));
    }
    if (templated)
        return;
    if (tokenizer->bos != NO_TOKEN &&
        json_is_true(json_object_get(configs[TOKENIZER_CONFIG], "add_bos_token")))
        tokenizer->before = (Affix){{tokenizer->bos}, 1};
    if (tokenizer->eos != NO_TOKEN &&
        json_is_true(json_object_get(configs[TOKENIZER_CONFIG], "add_eos_token")))
        tokenizer->after = (Affix){{tokenizer->eos}, 1};
}

Status tokenizer_from_folder(Folder *folder, Tokenizer **tokenizer) {
    json_t *configs[CONFIG_COUNT] = {0};
    json_t *root = NULL;
    File *file = NULL;
    bool templated = false;
    *tokenizer = NULL;

    Status status = folder_open_file(folder, "tokenizer.json", &file);
    if (status == STATUS_OK)
        status = tokenizer_parse_json(file, &root);
    else if (status == STATUS_NOT_FOUND)
        status = folder_open_file(folder, "tiktoken.model", &file);
    if (status == STATUS_NOT_FOUND)
        error_set("%s has no tokenizer.json or tiktoken.model", folder->path);
    if (status == STATUS_OK)
        status = read_configs(folder, configs);
    if (status == STATUS_OK)
        status = tokenizer_create(tokenizer);
    if (status != STATUS_OK)
        goto done;

    status = root ? tokenizer_read_json(*tokenizer, root, &templated)
                  : tokenizer_read_tiktoken(*tokenizer, file, configs[TOKENIZER_CONFIG]);
    if (status == STATUS_OK) {
        apply_configs(*tokenizer, configs, templated);
        vocabulary_finish(*tokenizer);
    } else {
        error_prefix("%s", file->path);
        tokenizer_destroy(*tokenizer);
        *tokenizer = NULL;
    }
done:
    for (int i = 0; i < CONFIG_COUNT; i++)
        json_decref(configs[i]);
    json_decref(root);
    file_close(file);
    return status;
}
