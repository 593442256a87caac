/* The tokenizer in a GGUF file's tokenizer.ggml.* keys. */
#include <stdio.h>
#include <stdlib.h>

#include "io/base/basics.h"
#include "io/base/report.h"
#include "runtime/text/tokenizer/internal.h"

enum { GGUF_NORMAL = 1, GGUF_UNKNOWN, GGUF_CONTROL, GGUF_USER_DEFINED, GGUF_UNUSED, GGUF_BYTE };

static const json_t *get(const json_t *metadata, const char *name) {
    char key[96];
    snprintf(key, sizeof key, "tokenizer.ggml.%s", name);
    return json_object_get(metadata, key);
}

static bool get_flag(const json_t *metadata, const char *name, bool fallback) {
    const json_t *value = get(metadata, name);
    return value ? json_is_true(value) || json_integer_value(value) : fallback;
}

static int32_t get_id(const Tokenizer *tokenizer, const json_t *metadata, const char *name,
                      int32_t fallback) {
    const json_t *value = get(metadata, name);
    json_int_t id = json_is_integer(value) ? json_integer_value(value) : fallback;
    return id >= 0 && id < tokenizer->size ? (int32_t)id : NO_TOKEN;
}

static Status set_up_text(Tokenizer *tokenizer, const json_t *metadata, bool prefixes_space) {
    if (get_flag(metadata, "remove_extra_whitespaces", false))
        return FAIL(STATUS_UNSUPPORTED, "tokenizer.ggml.remove_extra_whitespaces is not supported");
    tokenizer->alphabet = ALPHABET_MARKED_TEXT;
    tokenizer->fuse_unknown = true;
    tokenizer->prefixes_space = get_flag(metadata, "add_space_prefix", prefixes_space);
    if (tokenizer->prefixes_space)
        TRY(normaliser_add(tokenizer, (Normaliser){.kind = NORMALISE_PREPEND, .to = SPACE_MARK}));
    return STATUS_OK;
}

static Status set_up_pipeline(Tokenizer *tokenizer, const json_t *metadata, const char *model,
                              bool *wants_bos) {
    const char *preset = json_string_value(get(metadata, "pre"));
    *wants_bos = true;
    if (strcmp(model, "llama") == 0)
        return set_up_text(tokenizer, metadata, true);
    if (strcmp(model, "gemma4") == 0)
        return set_up_text(tokenizer, metadata, false);
    if (strcmp(model, "gpt2") != 0)
        return FAIL(
            STATUS_UNSUPPORTED,
            "the tokenizer \"%.80s\" (tokenizer.ggml.model) is not supported, only gpt2, llama and gemma4",
            model);
    if (!preset)
        report_note("the model names no pre-tokenizer, so its text may be split wrongly; convert it again");
    tokenizer->alphabet = ALPHABET_MAPPED_BYTES;
    return preset_apply(tokenizer, preset ? preset : "default", wants_bos);
}

static Spelling spell(Span text, json_int_t type) {
    if (span_starts(text, span_of("<")) && ends_turns(text)) /* some converters call these normal */
        type = GGUF_CONTROL;
    switch (type) {
    case GGUF_UNKNOWN:
    case GGUF_CONTROL: return (Spelling){text, TOKEN_ADDED | TOKEN_CONTROL};
    case GGUF_USER_DEFINED: return (Spelling){text, TOKEN_ADDED};
    case GGUF_UNUSED: return (Spelling){{"", 0}, 0};
    case GGUF_BYTE: return (Spelling){text, TOKEN_BYTE | TOKEN_MERGEABLE};
    default: return (Spelling){text, TOKEN_MERGEABLE};
    }
}

static Status read_tokens(Tokenizer *tokenizer, const json_t *metadata, bool is_gemma4) {
    const json_t *tokens = get(metadata, "tokens");
    const json_t *types = get(metadata, "token_type");
    size_t count = json_array_size(tokens);
    if (!count || count > MAX_TOKENS)
        return FAIL(STATUS_DAMAGED, "tokenizer.ggml.tokens must list from 1 to %d tokens", MAX_TOKENS);
    if (types && json_array_size(types) != count)
        return FAIL(STATUS_DAMAGED, "tokenizer.ggml.token_type has %zu entries for %zu tokens",
                    json_array_size(types), count);
    for (size_t id = 0; id < count; id++)
        if (!json_is_string(json_array_get(tokens, id)))
            return FAIL(STATUS_DAMAGED, "entry %zu of tokenizer.ggml.tokens is not a string", id);
    Spelling *spellings = malloc(count * sizeof *spellings);
    if (!spellings)
        return FAIL_NO_MEMORY();
    for (size_t id = 0; id < count; id++) {
        json_int_t type = json_integer_value(json_array_get(types, id));
        spellings[id] = spell(span_of_json(json_array_get(tokens, id)), type);
        if (tokenizer_reads_bytes(tokenizer))
            spellings[id].traits &= ~TOKEN_BYTE;
        else if (!types ||
                 (is_gemma4 && type == GGUF_NORMAL)) /* Ollama does not mark Gemma 4's byte tokens */
            spellings[id].traits |= TOKEN_BYTE;
    }
    Status status = vocabulary_build(tokenizer, spellings, count);
    free(spellings);
    return status;
}

/* Maps a score to an integer that falls as the score rises. A float's bits grow with its magnitude, so they
 * are kept for a negative score and inverted for any other. */
static uint32_t rank_of_score(float score) {
    uint32_t bits = 0;
    if (score != 0)
        memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? bits : ~bits & INT32_MAX;
}

static Status read_scores(Tokenizer *tokenizer, const json_t *scores) {
    if (scores && json_array_size(scores) != (size_t)tokenizer->size)
        return FAIL(STATUS_DAMAGED, "tokenizer.ggml.scores has %zu entries for %d tokens",
                    json_array_size(scores), tokenizer->size);
    tokenizer->ranks = malloc((size_t)tokenizer->size * sizeof *tokenizer->ranks);
    if (!tokenizer->ranks)
        return FAIL_NO_MEMORY();
    for (int32_t id = 0; id < tokenizer->size; id++)
        tokenizer->ranks[id] = rank_of_score((float)json_number_value(json_array_get(scores, (size_t)id)));
    return STATUS_OK;
}

static Status read_tokenizer(Tokenizer *tokenizer, const json_t *metadata, const char *model) {
    bool wants_bos = false;
    bool scored = strcmp(model, "llama") == 0;
    bool is_gemma4 = strcmp(model, "gemma4") == 0;
    TRY(set_up_pipeline(tokenizer, metadata, model, &wants_bos));
    TRY(read_tokens(tokenizer, metadata, is_gemma4));
    TRY(scored ? read_scores(tokenizer, get(metadata, "scores"))
               : merges_build(tokenizer, get(metadata, "merges")));

    /* The fallback ids are SentencePiece's defaults. */
    tokenizer->bos = get_id(tokenizer, metadata, "bos_token_id", scored ? 1 : NO_TOKEN);
    tokenizer->eos = get_id(tokenizer, metadata, "eos_token_id", scored ? 2 : NO_TOKEN);
    if (!tokenizer_reads_bytes(tokenizer))
        tokenizer->unknown = get_id(tokenizer, metadata, "unknown_token_id", scored ? 0 : NO_TOKEN);
    vocabulary_mark_end(tokenizer, get(metadata, "eot_token_id"));
    vocabulary_mark_end(tokenizer, get(metadata, "eom_token_id"));
    const json_t *ends = get(metadata, "eos_token_ids");
    for (size_t i = 0; i < json_array_size(ends); i++)
        vocabulary_mark_end(tokenizer, json_array_get(ends, i));
    /* Gemma 4 needs its BOS, but early GGUFs have the flag off. llama.cpp overrides it too. */
    bool adds_bos = is_gemma4 || get_flag(metadata, "add_bos_token", wants_bos);
    if (tokenizer->bos != NO_TOKEN && adds_bos)
        tokenizer->before = (Affix){{tokenizer->bos}, 1};
    if (tokenizer->eos != NO_TOKEN && get_flag(metadata, "add_eos_token", false))
        tokenizer->after = (Affix){{tokenizer->eos}, 1};
    vocabulary_finish(tokenizer);
    return STATUS_OK;
}

Status tokenizer_from_gguf(const json_t *metadata, Tokenizer **tokenizer) {
    const char *model = json_string_value(get(metadata, "model"));
    *tokenizer = NULL;
    if (!model || strcmp(model, "none") == 0 || strcmp(model, "no_vocab") == 0)
        return FAIL(STATUS_NOT_FOUND, "the model has no vocabulary");
    TRY(tokenizer_create(tokenizer));
    Status status = read_tokenizer(*tokenizer, metadata, model);
    if (status != STATUS_OK) {
        tokenizer_destroy(*tokenizer);
        *tokenizer = NULL;
    }
    return status;
}
