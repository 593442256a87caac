/* Hugging Face's tokenizer.json. Whatever would change the ids and is not implemented is refused. */
#include <stdlib.h>

#include "formats/json.h"
#include "io/base/basics.h"
#include "runtime/text/tokenizer/internal.h"

/* jansson refuses a NUL in a key, and a vocabulary may have one. While the file is parsed, these two
 * noncharacters, which are as long as the escape, stand in for it. */
#define NUL_ESCAPE "\\u0000"
#define NUL_STAND_IN "\xEF\xB7\x90\xEF\xB7\xAF"

static void hide_nuls_in_keys(char *text) {
    Span escape = span_of(NUL_ESCAPE);
    char *start = strchr(text, '"');
    while (start) {
        start++;
        char *end = start;
        while (*end != '"') {
            if (*end == '\0')
                return;
            end += end[0] == '\\' && end[1] ? 2 : 1;
        }
        bool is_key = end[1 + strspn(end + 1, " \t\r\n")] == ':';
        for (char *at = start; is_key && at < end; at += *at == '\\' ? 2 : 1)
            if (*at == '\\' && strncmp(at, escape.data, escape.length) == 0)
                memcpy(at, NUL_STAND_IN, escape.length);
        start = strchr(end + 1, '"');
    }
}

Status tokenizer_parse_json(const File *file, json_t **root) {
    char *text;
    TRY(file_read_all(file, 256 * MIB, &text));
    hide_nuls_in_keys(text);
    Status status = json_parse(file->path, text, file->size, root);
    free(text);
    return status;
}

/* Turns each NUL_STAND_IN of a key back into a NUL. The array `keep` owns the restored text. */
static Status restore_key(Span *key, json_t *keep) {
    if (!strstr(key->data, NUL_STAND_IN))
        return STATUS_OK;
    Bytes text = {0};
    Status status = bytes_append_replacing(&text, *key, span_of(NUL_STAND_IN), (Span){"", 1});
    json_t *copy = status == STATUS_OK ? json_stringn(text.data, text.length) : NULL;
    free(text.data);
    if (json_array_append_new(keep, copy) != 0)
        return FAIL_NO_MEMORY();
    *key = span_of_json(copy);
    return STATUS_OK;
}

static const char *get_text(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static bool has_text(const json_t *object, const char *key, const char *text) {
    return strcmp(get_text(object, key), text) == 0;
}

static bool get_flag(const json_t *object, const char *key, bool fallback) {
    const json_t *value = json_object_get(object, key);
    return json_is_boolean(value) ? json_is_true(value) : fallback;
}

static Status refuse(const char *part, const char *name) {
    return FAIL(STATUS_UNSUPPORTED, "the %s \"%.80s\" is not supported", part, name);
}

/* Calls `read` on a stage of the pipeline, or on each member of it if it is a Sequence. */
static Status read_stage(Tokenizer *tokenizer, const json_t *stage, const char *members_key,
                         Status (*read)(Tokenizer *, const json_t *)) {
    if (!stage || json_is_null(stage))
        return STATUS_OK;
    if (!has_text(stage, "type", "Sequence"))
        return read(tokenizer, stage);
    const json_t *members = json_object_get(stage, members_key);
    for (size_t i = 0; i < json_array_size(members); i++)
        TRY(read_stage(tokenizer, json_array_get(members, i), members_key, read));
    return STATUS_OK;
}

static Status read_normaliser(Tokenizer *tokenizer, const json_t *step) {
    const char *type = get_text(step, "type");
    if (!strcmp(type, "NFC") || !strcmp(type, "NFD") || !strcmp(type, "NFKC") || !strcmp(type, "NFKD"))
        return normaliser_add_unicode(tokenizer, type);
    bool prepends = strcmp(type, "Prepend") == 0;
    if (!prepends && strcmp(type, "Replace") != 0)
        return refuse("normalizer", type);

    Normaliser normaliser = {.kind = prepends ? NORMALISE_PREPEND : NORMALISE_REPLACE};
    const char *from = get_text(json_object_get(step, "pattern"), "String");
    const char *to = get_text(step, prepends ? "prepend" : "content");
    if ((!prepends && !*from) || strlen(from) >= sizeof normaliser.from || strlen(to) >= sizeof normaliser.to)
        return FAIL(STATUS_UNSUPPORTED, "the normalizer \"%s\" is supported only for short, fixed strings",
                    type);
    memcpy(normaliser.from, from, strlen(from) + 1);
    memcpy(normaliser.to, to, strlen(to) + 1);
    if (strcmp(to, SPACE_MARK) == 0 && prepends)
        tokenizer->prefixes_space = true;
    if (strcmp(to, SPACE_MARK) == 0 && strcmp(from, " ") == 0)
        tokenizer->alphabet = ALPHABET_MARKED_TEXT;
    return normaliser_add(tokenizer, normaliser);
}

static Status read_rule(const json_t *step, SplitRule *rule) {
    static const char *const names[] = {
        [SPLIT_ISOLATE] = "Isolated",
        [SPLIT_REMOVE] = "Removed",
        [SPLIT_JOIN_PREVIOUS] = "MergedWithPrevious",
        [SPLIT_JOIN_NEXT] = "MergedWithNext",
        [SPLIT_JOIN_RUNS] = "Contiguous",
    };
    const char *name = json_object_get(step, "behavior") ? get_text(step, "behavior") : names[SPLIT_ISOLATE];
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        *rule = (SplitRule)i;
        if (strcmp(name, names[i]) == 0)
            return STATUS_OK;
    }
    return refuse("split behavior", name);
}

static Status read_split(Tokenizer *tokenizer, const json_t *step) {
    const json_t *pattern = json_object_get(step, "pattern");
    const json_t *literal = json_object_get(pattern, "String");
    Span source = span_of_json(literal ? literal : json_object_get(pattern, "Regex"));
    if (!source.length)
        return FAIL(STATUS_DAMAGED, "a Split pre-tokenizer has no pattern");
    Splitter splitter = {.invert = get_flag(step, "invert", false)};
    TRY(read_rule(step, &splitter.rule));
    TRY(pattern_compile(source, literal != NULL, &splitter.pattern));
    return splitter_add(tokenizer, splitter);
}

static Status read_metaspace(Tokenizer *tokenizer, const json_t *step) {
    if (!has_text(step, "replacement", SPACE_MARK))
        return refuse("Metaspace replacement", get_text(step, "replacement"));
    Splitter splitter = {.space = SPACE_MARK, .prefix = PREFIX_ALWAYS};
    if (has_text(step, "prepend_scheme", "never") || !get_flag(step, "add_prefix_space", true))
        splitter.prefix = PREFIX_NEVER;
    else if (has_text(step, "prepend_scheme", "first"))
        splitter.prefix = PREFIX_FIRST;
    tokenizer->alphabet = ALPHABET_MARKED_TEXT;
    tokenizer->prefixes_space |= splitter.prefix != PREFIX_NEVER;
    TRY(splitter_add(tokenizer, splitter));
    return get_flag(step, "split", true) ? splitter_add_pattern(tokenizer, SPACE_MARK, SPLIT_JOIN_NEXT)
                                         : STATUS_OK;
}

static Status read_byte_level(Tokenizer *tokenizer, const json_t *step) {
    tokenizer->alphabet = ALPHABET_MAPPED_BYTES;
    if (get_flag(step, "add_prefix_space", true))
        TRY(splitter_add(tokenizer, (Splitter){.space = " ", .prefix = PREFIX_ALWAYS}));
    return get_flag(step, "use_regex", true) ? splitter_add_pattern(tokenizer, GPT2_PATTERN, SPLIT_ISOLATE)
                                             : STATUS_OK;
}

static Status read_splitter(Tokenizer *tokenizer, const json_t *step) {
    const char *type = get_text(step, "type");
    if (tokenizer->alphabet == ALPHABET_MAPPED_BYTES) /* it would have to match the respelled bytes */
        return refuse("pre-tokenizer after ByteLevel,", type);
    if (strcmp(type, "Split") == 0)
        return read_split(tokenizer, step);
    if (strcmp(type, "ByteLevel") == 0)
        return read_byte_level(tokenizer, step);
    if (strcmp(type, "Metaspace") == 0)
        return read_metaspace(tokenizer, step);
    if (strcmp(type, "Digits") == 0)
        return splitter_add_pattern(
            tokenizer, get_flag(step, "individual_digits", false) ? "\\p{N}" : "\\p{N}+", SPLIT_ISOLATE);
    if (strcmp(type, "Punctuation") != 0)
        return refuse("pre-tokenizer", type);
    SplitRule rule;
    TRY(read_rule(step, &rule));
    return splitter_add_pattern(tokenizer, "[\\p{P}!-/:-@\\[-`{-~]", rule);
}

static Status read_post_processor(Tokenizer *tokenizer, const json_t *step) {
    if (has_text(step, "type", "ByteLevel")) /* it only adjusts offsets */
        return STATUS_OK;
    if (!has_text(step, "type", "TemplateProcessing"))
        return refuse("post-processor", get_text(step, "type"));
    const json_t *items = json_object_get(step, "single");
    Affix *affix = &tokenizer->before;
    for (size_t i = 0; i < json_array_size(items); i++) {
        const json_t *special = json_object_get(json_array_get(items, i), "SpecialToken");
        if (!special) {
            affix = &tokenizer->after;
            continue;
        }
        const char *name = get_text(special, "id");
        const json_t *ids =
            json_object_get(json_object_get(json_object_get(step, "special_tokens"), name), "ids");
        for (size_t j = 0; j < json_array_size(ids); j++) {
            json_int_t id = json_integer_value(json_array_get(ids, j));
            if (id < 0 || id >= tokenizer->size || affix->count == MAX_AFFIX)
                return FAIL(STATUS_DAMAGED, "the post-processor adds too many tokens, or a bad id for %.80s",
                            name);
            affix->ids[affix->count++] = (int32_t)id;
        }
    }
    return STATUS_OK;
}

/* DeepSeek's and others' turn markers are not flagged as special, though they are. */
static bool looks_like_control(Span text) {
    static const char *const brackets[][2] = {{"<|", "|>"}, {"<｜", "｜>"}};
    for (size_t i = 0; i < COUNT_OF(brackets); i++) {
        Span open = span_of(brackets[i][0]);
        Span close = span_of(brackets[i][1]);
        if (text.length > open.length + close.length && span_starts(text, open) &&
            span_equal(span_slice(text, text.length - close.length, text.length), close))
            return true;
    }
    return false;
}

Status added_token_read(const json_t *entry, Spelling *spelling) {
    Span text = span_of_json(json_object_get(entry, "content"));
    if (!json_is_string(json_object_get(entry, "content")))
        return FAIL(STATUS_DAMAGED, "an added token has no content");
    bool special = get_flag(entry, "special", false);
    if (!spelling->text.data || !span_equal(spelling->text, text))
        *spelling = (Spelling){text, 0};
    spelling->traits |= TOKEN_ADDED;
    if (special || looks_like_control(text))
        spelling->traits |= TOKEN_CONTROL;
    if (get_flag(entry, "normalized", !special))
        spelling->traits |= TOKEN_NORMALISED;
    if (get_flag(entry, "single_word", false))
        spelling->traits |= TOKEN_WHOLE_WORD;
    if (get_flag(entry, "lstrip", false))
        spelling->traits |= TOKEN_STRIP_LEFT;
    if (get_flag(entry, "rstrip", false))
        spelling->traits |= TOKEN_STRIP_RIGHT;
    return STATUS_OK;
}

/* Returns the entry for an id, in a table that grows to hold it. */
static Status spelling_for(Bytes *table, const json_t *id, Spelling **spelling) {
    json_int_t value = json_integer_value(id);
    if (!json_is_integer(id) || value < 0 || value >= MAX_TOKENS)
        return FAIL(STATUS_DAMAGED, "a token's id is not a number from 0 to %d", MAX_TOKENS - 1);
    size_t missing = max_u64(((size_t)value + 1) * sizeof(Spelling), table->length) - table->length;
    TRY(bytes_reserve(table, missing));
    memset(table->data + table->length, 0, missing);
    table->length += missing;
    *spelling = (Spelling *)table->data + value;
    return STATUS_OK;
}

static Status read_tokens(Tokenizer *tokenizer, const json_t *root, Bytes *table, json_t *keep) {
    const json_t *model = json_object_get(root, "model");
    const json_t *added = json_object_get(root, "added_tokens");
    json_t *vocabulary = json_object_get(model, "vocab");
    json_t *id;
    if (!json_object_size(vocabulary))
        return FAIL(STATUS_DAMAGED, "model.vocab is missing or empty");
    bool falls_back = get_flag(model, "byte_fallback", false) && !tokenizer_reads_bytes(tokenizer);
    const char *text;
    Spelling *spelling;
    json_object_foreach(vocabulary, text, id) {
        TRY(spelling_for(table, id, &spelling));
        *spelling = (Spelling){span_of(text), TOKEN_MERGEABLE | (falls_back ? TOKEN_BYTE : 0)};
        TRY(restore_key(&spelling->text, keep));
    }
    for (size_t i = 0; i < json_array_size(added); i++) {
        TRY(spelling_for(table, json_object_get(json_array_get(added, i), "id"), &spelling));
        TRY(added_token_read(json_array_get(added, i), spelling));
    }
    const json_t *unknown = json_object_get(vocabulary, get_text(model, "unk_token"));
    if (unknown)
        tokenizer->unknown = (int32_t)json_integer_value(unknown);
    return vocabulary_build(tokenizer, (Spelling *)table->data, table->length / sizeof(Spelling));
}

static Status check_model(const json_t *model) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    if (!json_is_object(model))
        return FAIL(STATUS_DAMAGED, "there is no \"model\"");
    if (json_object_get(model, "type") ? !has_text(model, "type", "BPE") : !json_object_get(model, "merges"))
        return FAIL(STATUS_UNSUPPORTED, "the tokenizer model \"%.80s\" is not supported, only BPE",
                    get_text(model, "type"));
    for (size_t i = 0; i < COUNT_OF(affixes); i++)
        if (*get_text(model, affixes[i]))
            return refuse("BPE option", affixes[i]);
    return json_number_value(json_object_get(model, "dropout")) != 0 ? refuse("BPE option", "dropout")
                                                                     : STATUS_OK;
}

Status tokenizer_read_json(Tokenizer *tokenizer, const json_t *root, bool *templated) {
    const json_t *model = json_object_get(root, "model");
    TRY(check_model(model));
    tokenizer->alphabet = ALPHABET_TEXT;
    tokenizer->whole_words = get_flag(model, "ignore_merges", false);
    tokenizer->fuse_unknown = get_flag(model, "fuse_unk", false);
    TRY(read_stage(tokenizer, json_object_get(root, "normalizer"), "normalizers", read_normaliser));
    TRY(read_stage(tokenizer, json_object_get(root, "pre_tokenizer"), "pretokenizers", read_splitter));
    Bytes table = {0};
    json_t *keep = json_array();
    Status status = keep ? read_tokens(tokenizer, root, &table, keep) : FAIL_NO_MEMORY();
    json_decref(keep);
    free(table.data);
    TRY(status);
    TRY(merges_build(tokenizer, json_object_get(model, "merges")));
    TRY(read_stage(tokenizer, json_object_get(root, "post_processor"), "processors", read_post_processor));
    *templated = tokenizer->before.count || tokenizer->after.count;
    return STATUS_OK;
}
