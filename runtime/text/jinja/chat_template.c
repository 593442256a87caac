/* Loads a model's chat templates from a GGUF file or a folder, and renders requests with them. */
#include "runtime/text/jinja/chat_template.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats/json.h"
#include "io/base/basics.h"

/* A model may have a second template for conversations with tools. */
enum { VARIANT_DEFAULT, VARIANT_TOOLS, VARIANT_COUNT };

typedef struct {
    char *source;
    JinjaTemplate *compiled; /* NULL if the source does not compile */
    Status status;
    char *error;
} TemplateVariant;

struct ChatTemplate {
    char *name;
    TemplateVariant variants[VARIANT_COUNT];
    json_t *variables; /* the special tokens that the model's files name, and transformers' defaults */
};

static const char *const VARIANT_NAMES[VARIANT_COUNT] = {"default", "tool_use"};

void chat_template_destroy(ChatTemplate *chat) {
    if (!chat)
        return;
    for (int i = 0; i < VARIANT_COUNT; i++) {
        free(chat->variants[i].source);
        free(chat->variants[i].error);
        jinja_destroy(chat->variants[i].compiled);
    }
    json_decref(chat->variables);
    free(chat->name);
    free(chat);
}

static Status create(const char *name, ChatTemplate **chat) {
    *chat = calloc(1, sizeof **chat);
    if (!*chat)
        return FAIL_NO_MEMORY();
    (*chat)->name = strdup(name);
    (*chat)->variables = json_pack("{s:n, s:n, s:b}", "tools", "documents", "add_generation_prompt", false);
    return (*chat)->name && (*chat)->variables ? STATUS_OK : FAIL_NO_MEMORY();
}

/* Compiles a source, and keeps any error for when the variant is used. Does nothing if there is no source, or
 * the variant is already set. */
static Status set_variant(TemplateVariant *variant, const char *source) {
    if (!source || !*source || variant->source)
        return STATUS_OK;
    if (strncmp(source, "\xEF\xBB\xBF", 3) == 0)
        source += 3; /* a byte order mark */
    variant->source = strdup(source);
    if (!variant->source)
        return FAIL_NO_MEMORY();
    variant->status = jinja_compile(source, strlen(source), &variant->compiled);
    if (variant->status == STATUS_OK)
        return STATUS_OK;
    variant->error = strdup(error_message());
    return variant->error ? STATUS_OK : FAIL_NO_MEMORY();
}

static Status check_variant(const ChatTemplate *chat, const TemplateVariant *variant) {
    return variant->compiled ? STATUS_OK : FAIL(variant->status, "%s: %s", chat->name, variant->error);
}

/* Ends loading. It fails if no default template was found, and frees the chat template on any failure. */
static Status finish(Status status, ChatTemplate **chat) {
    if (status == STATUS_OK && !(*chat)->variants[VARIANT_DEFAULT].source)
        status = FAIL(STATUS_NOT_FOUND, "%s is missing or empty", (*chat)->name);
    if (status != STATUS_OK) {
        chat_template_destroy(*chat);
        *chat = NULL;
    }
    return status;
}

static Status read_text(const char *text, const char *name, ChatTemplate **chat) {
    TRY(create(name, chat));
    TemplateVariant *variant = &(*chat)->variants[VARIANT_DEFAULT];
    TRY(set_variant(variant, text));
    return variant->source ? check_variant(*chat, variant) : STATUS_OK;
}

Status chat_template_from_text(const char *text, const char *name, ChatTemplate **chat) {
    return finish(read_text(text, name, chat), chat);
}

static Status set_variable(json_t *variables, const char *name, const char *text, size_t length) {
    return json_object_set_new(variables, name, json_stringn_nocheck(text, length)) == 0 ? STATUS_OK
                                                                                         : FAIL_NO_MEMORY();
}

static Status read_gguf(const json_t *metadata, ChatTemplate **chat) {
    static const char *const keys[VARIANT_COUNT] = {"tokenizer.chat_template",
                                                    "tokenizer.chat_template.tool_use"};
    static const char *const specials[][2] = {{"pad_token", "tokenizer.ggml.padding_token_id"},
                                              {"unk_token", "tokenizer.ggml.unknown_token_id"}};
    TRY(create("the model's chat template", chat));
    for (int i = 0; i < VARIANT_COUNT; i++)
        TRY(set_variant(&(*chat)->variants[i], json_string_value(json_object_get(metadata, keys[i]))));
    for (size_t i = 0; i < COUNT_OF(specials); i++) {
        const json_t *id = json_object_get(metadata, specials[i][1]);
        const json_t *text = json_array_get(json_object_get(metadata, "tokenizer.ggml.tokens"),
                                            (size_t)json_integer_value(id));
        if (json_is_integer(id) && json_is_string(text))
            TRY(set_variable((*chat)->variables, specials[i][0], json_string_value(text),
                             json_string_length(text)));
    }
    return STATUS_OK;
}

Status chat_template_from_gguf(const json_t *metadata, ChatTemplate **chat) {
    return finish(read_gguf(metadata, chat), chat);
}

static Status read_variant_file(Folder *folder, const char *name, TemplateVariant *variant) {
    File *file = NULL;
    char *source = NULL;
    Status status = folder_open_file(folder, name, &file);
    if (status != STATUS_OK)
        return status == STATUS_NOT_FOUND ? STATUS_OK : status;
    status = file_read_all(file, 16 * MIB, &source);
    if (status == STATUS_OK && strlen(source) < file->size)
        status = FAIL(STATUS_DAMAGED, "%s: byte %zu is NUL, so this is not text; fetch or save it again",
                      file->path, strlen(source));
    if (status == STATUS_OK)
        status = set_variant(variant, source);
    free(source);
    file_close(file);
    return status;
}

bool chat_names_token(const char *name) {
    size_t length = strlen(name);
    size_t suffix = strlen("_token");
    return length > suffix && strcmp(name + length - suffix, "_token") == 0;
}

/* "chat_template" is a string, or a list of objects with a name and a template. A template file
 * overrides it. */
static Status apply_config(ChatTemplate *chat, json_t *config) {
    const json_t *templates =
        chat->variants[VARIANT_DEFAULT].source ? NULL : json_object_get(config, "chat_template");
    TRY(set_variant(&chat->variants[VARIANT_DEFAULT], json_string_value(templates)));
    for (size_t i = 0; i < json_array_size(templates); i++) {
        const json_t *entry = json_array_get(templates, i);
        const char *name = json_string_value(json_object_get(entry, "name"));
        for (int variant = 0; name && variant < VARIANT_COUNT; variant++)
            if (strcmp(name, VARIANT_NAMES[variant]) == 0)
                TRY(set_variant(&chat->variants[variant],
                                json_string_value(json_object_get(entry, "template"))));
    }
    const char *key;
    json_t *value;
    json_object_foreach(config, key, value) {
        const json_t *text = json_is_object(value) ? json_object_get(value, "content") : value;
        if (chat_names_token(key) && json_is_string(text))
            TRY(set_variable(chat->variables, key, json_string_value(text), json_string_length(text)));
    }
    return STATUS_OK;
}

static Status read_config(Folder *folder, const char *name, ChatTemplate *chat) {
    json_t *config = NULL;
    Status status = json_read_named(folder, name, &config);
    if (status == STATUS_OK)
        status = apply_config(chat, config);
    json_decref(config);
    return status == STATUS_NOT_FOUND ? STATUS_OK : status;
}

static Status read_folder(Folder *folder, ChatTemplate **chat) {
    char name[1024];
    snprintf(name, sizeof name, "the chat template of %s", folder->path);
    TRY(create(name, chat));
    TemplateVariant *variants = (*chat)->variants;
    TRY(read_variant_file(folder, "chat_template.jinja", &variants[VARIANT_DEFAULT]));
    if (variants[VARIANT_DEFAULT].source)
        TRY(read_variant_file(folder, "additional_chat_templates/tool_use.jinja", &variants[VARIANT_TOOLS]));
    TRY(read_config(folder, "tokenizer_config.json", *chat));
    return variants[VARIANT_DEFAULT].source ? STATUS_OK : read_config(folder, "chat_template.json", *chat);
}

Status chat_template_from_folder(Folder *folder, ChatTemplate **chat) {
    return finish(read_folder(folder, chat), chat);
}

const char *chat_template_source(const ChatTemplate *chat) {
    return chat->variants[VARIANT_DEFAULT].source;
}

bool chat_template_mentions(const ChatTemplate *chat, const char *text) {
    for (int i = 0; i < VARIANT_COUNT; i++)
        if (chat->variants[i].source && strstr(chat->variants[i].source, text))
            return true;
    return false;
}

/* Decides which strings of a request may be part of a control token. Templates build those tokens from
 * special-token variables and from plain words, as in '<|' + role + '|>'. So a role or a top-level variable
 * is trusted if it has only lower-case letters and underscores. */
static bool is_trusted(const char *variable, const char *key, int depth, const char *text, size_t length) {
    if (depth == 0 && chat_names_token(variable))
        return true;
    bool is_role = depth == 2 && strcmp(variable, "messages") == 0 && strcmp(key, "role") == 0;
    return (is_role || depth == 0) && strspn(text, "abcdefghijklmnopqrstuvwxyz_") == length;
}

static Status set_token(json_t *variables, const char *name, const Tokenizer *tokenizer, int32_t id) {
    size_t length;
    const char *text = tokenizer_bytes(tokenizer, id, &length);
    return length ? set_variable(variables, name, text, length) : STATUS_OK;
}

Status chat_render(const ChatTemplate *chat, const Tokenizer *tokenizer, const json_t *request, int64_t now,
                   JinjaOutput *output) {
    if (!json_is_array(json_object_get(request, "messages")))
        return FAIL(STATUS_INVALID, "a conversation must have a list of \"messages\"");
    bool wants_tools =
        json_is_array(json_object_get(request, "tools")) && chat->variants[VARIANT_TOOLS].source;
    const TemplateVariant *variant = &chat->variants[wants_tools ? VARIANT_TOOLS : VARIANT_DEFAULT];
    TRY(check_variant(chat, variant));

    json_t *tokens = json_object();
    Status status = tokens ? STATUS_OK : FAIL_NO_MEMORY();
    if (status == STATUS_OK && tokenizer)
        status = set_token(tokens, "bos_token", tokenizer, tokenizer_bos(tokenizer));
    if (status == STATUS_OK && tokenizer)
        status = set_token(tokens, "eos_token", tokenizer, tokenizer_eos(tokenizer));
    const json_t *variables[] = {tokens, chat->variables, request};
    if (status == STATUS_OK)
        status = jinja_render(variant->compiled, variables, COUNT_OF(variables), is_trusted, now, output);
    if (status != STATUS_OK)
        error_prefix("%s", chat->name);
    json_decref(tokens);
    return status;
}

Status chat_encode(const ChatTemplate *chat, const Tokenizer *tokenizer, const json_t *request, int32_t **ids,
                   size_t *count) {
    JinjaOutput output;
    TRY(chat_render(chat, tokenizer, request, 0, &output));
    Status status = tokenizer_encode_marked(tokenizer, output.text, output.foreign, output.length,
                                            ENCODE_PARSE_CONTROL, ids, count);
    free(output.text);
    free(output.foreign);
    return status;
}
