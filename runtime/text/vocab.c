#include "runtime/text/vocab.h"

#include <stdlib.h>
#include <string.h>

#include "formats/json.h"
#include "formats/locate.h"
#include "runtime/api.h"
#include "runtime/text/jinja/builtin_templates.h"

struct offload_text_stream {
    Detokenizer detokenizer;
};

/* A folder that was opened only for its vocabulary has not had its config read, and need not have one. */
static Status use_builtin_template(const ModelSource *source, offload_vocab *vocab) {
    json_t *config = json_incref(source->config);
    if (!config)
        json_read_named(source->folder, "config.json", &config);
    const char *text = builtin_template(config);
    json_decref(config);
    return text ? chat_template_from_text(text, "the built-in chat template", &vocab->chat) : STATUS_OK;
}

static Status read_vocab(const ModelSource *source, offload_vocab *vocab) {
    pthread_mutex_init(&vocab->trie_lock, NULL);
    bool gguf = source->naming == NAMING_GGUF;
    Status status = gguf ? tokenizer_from_gguf(source->config, &vocab->tokenizer)
                         : tokenizer_from_folder(source->folder, &vocab->tokenizer);
    if (status == STATUS_OK) {
        status = gguf ? chat_template_from_gguf(source->config, &vocab->chat)
                      : chat_template_from_folder(source->folder, &vocab->chat);
        if (status == STATUS_NOT_FOUND)
            status = use_builtin_template(source, vocab);
    }
    if (status != STATUS_OK && gguf)
        error_prefix("%s", source->path);
    return status;
}

Status vocab_from_source(const ModelSource *source, offload_vocab **vocab) {
    *vocab = calloc(1, sizeof **vocab);
    Status status = *vocab ? read_vocab(source, *vocab) : FAIL_NO_MEMORY();
    if (status != STATUS_OK) {
        offload_vocab_close(*vocab);
        *vocab = NULL;
    }
    return status;
}

offload_status offload_vocab_open(const char *name, offload_vocab **vocab) {
    ModelSource *source;
    *vocab = NULL;
    Status status = locate_headers(name, SOURCE_VOCABULARY, &source);
    if (status == STATUS_OK) {
        status = vocab_from_source(source, vocab);
        source_close(source);
    }
    return public_status(status);
}

void offload_vocab_close(offload_vocab *vocab) {
    if (!vocab)
        return;
    tokenizer_destroy(vocab->tokenizer);
    chat_template_destroy(vocab->chat);
    trie_release(&vocab->trie);
    pthread_mutex_destroy(&vocab->trie_lock);
    free(vocab);
}

static Status fail_without_vocab(void) {
    return FAIL(STATUS_NOT_FOUND, "the model has no vocabulary, so it takes only token ids");
}

Status vocab_check(const offload_vocab *vocab) {
    return vocab ? STATUS_OK : fail_without_vocab();
}

Status vocab_choose_template(const offload_vocab *vocab, const char *source, ChatTemplate **custom,
                             const ChatTemplate **chosen) {
    *custom = NULL;
    if (source)
        TRY(chat_template_from_text(source, "the chat template", custom));
    *chosen = source ? *custom : vocab->chat;
    return *chosen ? STATUS_OK : FAIL(STATUS_NOT_FOUND, "the model has no chat template");
}

Status vocab_trie(const offload_vocab *vocab, const Trie **trie) {
    offload_vocab *shared = (offload_vocab *)vocab;
    pthread_mutex_lock(&shared->trie_lock);
    Status status = vocab->trie.nodes ? STATUS_OK : trie_build(vocab->tokenizer, &shared->trie);
    pthread_mutex_unlock(&shared->trie_lock);
    *trie = &vocab->trie;
    return status;
}

const char *offload_token_bytes(const offload_vocab *vocab, int32_t token, size_t *length) {
    *length = 0;
    return vocab ? tokenizer_bytes(vocab->tokenizer, token, length) : "";
}

offload_status offload_tokenize(const offload_vocab *vocab, const char *text, size_t length, unsigned flags,
                                int32_t **tokens, size_t *count) {
    unsigned ours = (flags & OFFLOAD_TOKENIZE_ADD_ENDS ? ENCODE_ADD_ENDS : 0) |
                    (flags & OFFLOAD_TOKENIZE_PARSE_CONTROL ? ENCODE_PARSE_CONTROL : 0);
    *tokens = NULL;
    if (!vocab)
        return public_status(fail_without_vocab());
    return public_status(tokenizer_encode(vocab->tokenizer, text, length, ours, tokens, count));
}

bool offload_vocab_has_chat_template(const offload_vocab *vocab) {
    return vocab && vocab->chat;
}

const char *offload_vocab_chat_template(const offload_vocab *vocab) {
    return offload_vocab_has_chat_template(vocab) ? chat_template_source(vocab->chat) : NULL;
}

int32_t offload_vocab_bos(const offload_vocab *vocab) {
    return vocab ? tokenizer_bos(vocab->tokenizer) : NO_TOKEN;
}

int32_t offload_vocab_eos(const offload_vocab *vocab) {
    return vocab ? tokenizer_eos(vocab->tokenizer) : NO_TOKEN;
}

static Status tokenize_chat(const offload_vocab *vocab, const offload_chat *given, int32_t **tokens,
                            size_t *count) {
    offload_chat chat;
    if (!vocab)
        return fail_without_vocab();
    TRY(struct_import(&chat, sizeof chat, given, "offload_chat"));
    if (!chat.request)
        return FAIL(STATUS_INVALID, "offload_chat.request is NULL");
    json_t *request;
    if (json_parse("the chat request", chat.request, strlen(chat.request), &request) != STATUS_OK)
        return STATUS_INVALID;
    ChatTemplate *custom;
    const ChatTemplate *chosen;
    Status status = vocab_choose_template(vocab, chat.chat_template, &custom, &chosen);
    if (status == STATUS_OK)
        status = chat_encode(chosen, vocab->tokenizer, request, tokens, count);
    chat_template_destroy(custom);
    json_decref(request);
    return status;
}

offload_status offload_tokenize_chat(const offload_vocab *vocab, const offload_chat *chat, int32_t **tokens,
                                     size_t *count) {
    *tokens = NULL;
    return public_status(tokenize_chat(vocab, chat, tokens, count));
}

offload_status offload_text_stream_create(const offload_vocab *vocab, unsigned flags,
                                          offload_text_stream **stream) {
    *stream = NULL;
    if (!vocab)
        return public_status(fail_without_vocab());
    *stream = malloc(sizeof **stream);
    if (!*stream)
        return public_status(FAIL_NO_MEMORY());
    detokenizer_start(&(*stream)->detokenizer, vocab->tokenizer,
                      (flags & OFFLOAD_TEXT_SHOW_CONTROL ? DECODE_SHOW_CONTROL : 0) |
                          (flags & OFFLOAD_TEXT_START ? DECODE_TEXT_START : 0));
    return OFFLOAD_OK;
}

void offload_text_stream_destroy(offload_text_stream *stream) {
    free(stream);
}

const char *offload_text_stream_push(offload_text_stream *stream, int32_t token, size_t *length) {
    return detokenizer_push(&stream->detokenizer, token, length);
}

const char *offload_text_stream_flush(offload_text_stream *stream, size_t *length) {
    return detokenizer_flush(&stream->detokenizer, length);
}
