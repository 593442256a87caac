/* text-driver [MODEL]: answers each line of JSON on stdin with one on stdout, for the Python tests.
 *   {"encode": TEXT, "flags": N}               -> {"ids": [...]}
 *   {"decode": [...], "flags": N}              -> {"text": ...}
 *   {"chat": REQUEST, "template": SOURCE?}     -> {"text": ..., "ids": [...] if there is a model}
 *   {}                                         -> {"size": N, "bos": N, "ends": [...]}
 * A failure gives {"error": ...}. */
#include <stdio.h>
#include <stdlib.h>

#include "formats/source.h"
#include "runtime/text/jinja/chat_template.h"

typedef struct {
    Tokenizer *tokenizer;
    ChatTemplate *chat;
} TextModel;

static Status load(const char *path, TextModel *model) {
    ModelSource *source;
    TRY(source_open(path, SOURCE_VOCABULARY, &source));
    bool gguf = source->naming == NAMING_GGUF;
    Status status = gguf ? tokenizer_from_gguf(source->config, &model->tokenizer)
                         : tokenizer_from_folder(source->folder, &model->tokenizer);
    if (status == STATUS_OK)
        status = gguf ? chat_template_from_gguf(source->config, &model->chat)
                      : chat_template_from_folder(source->folder, &model->chat);
    source_close(source);
    return status == STATUS_NOT_FOUND && model->tokenizer ? STATUS_OK : status;
}

static void give_ids(json_t *answer, int32_t *ids, size_t count) {
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(list, json_integer(ids[i]));
    json_object_set_new(answer, "ids", list);
    free(ids);
}

static Status decode(const Tokenizer *tokenizer, const json_t *ids, unsigned flags, json_t *answer) {
    char *text;
    size_t size, length;
    FILE *out = open_memstream(&text, &size);
    if (!out)
        return FAIL_NO_MEMORY();
    Detokenizer stream;
    detokenizer_start(&stream, tokenizer, flags);
    for (size_t i = 0; i <= json_array_size(ids); i++) {
        const json_t *id = json_array_get(ids, i);
        const char *piece = id ? detokenizer_push(&stream, (int32_t)json_integer_value(id), &length)
                               : detokenizer_flush(&stream, &length);
        fwrite(piece, 1, length, out);
    }
    fclose(out);
    json_object_set_new(answer, "text", json_stringn(text, size));
    free(text);
    return STATUS_OK;
}

static Status converse(const ChatTemplate *chat, const Tokenizer *tokenizer, const json_t *request,
                       json_t *answer) {
    JinjaOutput output;
    int32_t *ids;
    size_t count;
    if (!chat)
        return FAIL(STATUS_NOT_FOUND, "there is no template");
    TRY(chat_render(chat, tokenizer, request, 0, &output));
    json_object_set_new(answer, "text", json_stringn(output.text, output.length));
    free(output.text);
    free(output.foreign);
    if (tokenizer) {
        TRY(chat_encode(chat, tokenizer, request, &ids, &count));
        give_ids(answer, ids, count);
    }
    return STATUS_OK;
}

static void describe(const Tokenizer *tokenizer, json_t *answer) {
    json_t *ends = json_array();
    for (int32_t id = 0; id < tokenizer_size(tokenizer); id++)
        if (tokenizer_is_end(tokenizer, id))
            json_array_append_new(ends, json_integer(id));
    json_object_update_new(answer, json_pack("{s:i, s:i, s:o}", "size", tokenizer_size(tokenizer), "bos",
                                             tokenizer_bos(tokenizer), "ends", ends));
}

static Status respond(const TextModel *model, const json_t *job, json_t *answer) {
    const json_t *text = json_object_get(job, "encode"), *request = json_object_get(job, "chat");
    const char *source = json_string_value(json_object_get(job, "template"));
    unsigned flags = (unsigned)json_integer_value(json_object_get(job, "flags"));
    if (request) {
        ChatTemplate *given = NULL;
        if (source)
            TRY(chat_template_from_text(source, "template", &given));
        Status status = converse(given ? given : model->chat, model->tokenizer, request, answer);
        chat_template_destroy(given);
        return status;
    }
    if (!model->tokenizer)
        return FAIL(STATUS_INVALID, "there is no model");
    if (json_object_get(job, "decode"))
        return decode(model->tokenizer, json_object_get(job, "decode"), flags, answer);
    if (text) {
        int32_t *ids;
        size_t count;
        TRY(tokenizer_encode(model->tokenizer, json_string_value(text), json_string_length(text), flags, &ids,
                             &count));
        give_ids(answer, ids, count);
    } else {
        describe(model->tokenizer, answer);
    }
    return STATUS_OK;
}

int main(int argc, char **argv) {
    TextModel model = {0};
    char *line = NULL;
    size_t capacity = 0;
    Status status = argc > 1 ? load(argv[1], &model) : STATUS_OK;
    if (status != STATUS_OK)
        fprintf(stderr, "%s\n", error_message());
    for (ssize_t length; status == STATUS_OK && (length = getline(&line, &capacity, stdin)) > 0;) {
        json_t *job = json_loadb(line, (size_t)length, JSON_ALLOW_NUL, NULL), *answer = json_object();
        if ((job ? respond(&model, job, answer) : FAIL(STATUS_INVALID, "a line is not JSON")) != STATUS_OK)
            json_object_set_new(answer, "error", json_string(error_message()));
        json_dumpf(answer, stdout, JSON_COMPACT);
        putchar('\n');
        json_decref(job);
        json_decref(answer);
    }
    free(line);
    chat_template_destroy(model.chat);
    tokenizer_destroy(model.tokenizer);
    return status != STATUS_OK;
}
