/* Kimi's tiktoken.model: a line of base64 and a rank for each token, in order. A token's rank is also its
 * id. The split pattern is in the model's Python code, so only Kimi's tokenizer class is accepted. */
#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/text/tokenizer/internal.h"

enum { RESERVED_TOKENS = 256 }; /* the ids after the ranks, where the added tokens lie */

/* Decodes in place, and moves `cursor` to the first character that is not base64. */
static Span decode_base64(char **cursor) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    char *start = *cursor;
    char *out = start;
    char *in = start;
    uint32_t bits = 0;
    uint32_t bit_count = 0;
    for (; *in; in++) {
        const char *digit = strchr(digits, *in);
        if (!digit)
            break;
        bits = bits << 6 | (uint32_t)(digit - digits);
        bit_count += 6;
        if (bit_count >= 8) {
            bit_count -= 8;
            *out++ = (char)(bits >> bit_count);
        }
    }
    *cursor = in + strspn(in, "=");
    return (Span){start, (size_t)(out - start)};
}

static Status read_ranks(char *cursor, Bytes *table) {
    for (long id = 0;; id++) {
        cursor += strspn(cursor, "\r\n");
        if (*cursor == '\0')
            break;
        Spelling spelling = {decode_base64(&cursor), TOKEN_MERGEABLE};
        if (*cursor != ' ' || strtol(cursor, &cursor, 10) != id || id >= MAX_TOKENS - RESERVED_TOKENS)
            return FAIL(STATUS_DAMAGED, "line %ld is not a base64 token and the rank %ld", id + 1, id);
        TRY(bytes_append(table, (Span){(const char *)&spelling, sizeof spelling}));
    }
    return table->length ? STATUS_OK : FAIL(STATUS_DAMAGED, "there are no tokens");
}

static Status build(Tokenizer *tokenizer, char *text, json_t *added, Bytes *table) {
    TRY(read_ranks(text, table));
    size_t count = table->length / sizeof(Spelling) + RESERVED_TOKENS;
    TRY(bytes_reserve(table, RESERVED_TOKENS * sizeof(Spelling)));
    memset(table->data + table->length, 0, RESERVED_TOKENS * sizeof(Spelling));
    Spelling *spellings = (Spelling *)table->data;
    const char *key;
    json_t *entry;
    json_object_foreach(added, key, entry) {
        unsigned long id = strtoul(key, NULL, 10);
        if (id >= count)
            return FAIL(STATUS_DAMAGED, "tokenizer_config.json adds the id %.20s, beyond the vocabulary",
                        key);
        TRY(added_token_read(entry, &spellings[id]));
    }
    TRY(vocabulary_build(tokenizer, spellings, count));
    tokenizer->ranks = malloc(count * sizeof *tokenizer->ranks);
    if (!tokenizer->ranks)
        return FAIL_NO_MEMORY();
    for (uint32_t id = 0; id < count; id++)
        tokenizer->ranks[id] = id;
    return STATUS_OK;
}

Status tokenizer_read_tiktoken(Tokenizer *tokenizer, const File *file, const json_t *config) {
    const char *name = json_string_value(json_object_get(config, "tokenizer_class"));
    if (!name || strcmp(name, "TikTokenTokenizer") != 0)
        return FAIL(STATUS_UNSUPPORTED,
                    "the split pattern of the tokenizer class \"%.80s\" is not known; add a tokenizer.json",
                    name ? name : "");
    bool wants_bos;
    char *text;
    tokenizer->alphabet = ALPHABET_BYTES;
    TRY(preset_apply(tokenizer, "kimi-k2", &wants_bos));
    TRY(file_read_all(file, 256 * MIB, &text));
    Bytes table = {0};
    Status status = build(tokenizer, text, json_object_get(config, "added_tokens_decoder"), &table);
    free(table.data);
    free(text);
    return status;
}
