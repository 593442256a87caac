#include "runtime/layers/ngram/token_map.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "io/base/basics.h"
#include "io/base/bytes.h"

#define REPLACEMENT_CHARACTER "\xEF\xBF\xBD"

/* The reference uses this private character to protect a lone space, and so turns every one into a space. */
enum { SPACE_STAND_IN = 0xE000 };

/* Tokens of one class have the same key. */
typedef struct {
    size_t start; /* among all the keys' bytes */
    Span text;
    int32_t token;
} ClassKey;

static Status append_character(Bytes *out, int32_t code) {
    uint8_t encoded[4];
    return bytes_append(out, (Span){(const char *)encoded, (size_t)utf8proc_encode_char(code, encoded)});
}

/* Returns the character that spells a byte in a byte-level vocabulary. A printable Latin-1 byte is itself,
 * and the others are numbered from U+0100 on. */
static int32_t spelling_of(uint8_t byte) {
    if (byte <= 0x20)
        return 0x100 + byte;
    if (byte >= 0x7F && byte <= 0xA0)
        return 0x121 + (byte - 0x7F);
    return byte == 0xAD ? 0x143 : byte;
}

static bool is_white_space(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 || category == UTF8PROC_CATEGORY_ZS ||
           category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

static bool is_mark(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC ||
           category == UTF8PROC_CATEGORY_ME;
}

/* Drops accents, lowers the case, and turns each run of blanks into one space. Returns the new count. */
static size_t simplify(int32_t *codes, size_t count) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        bool blank = codes[i] < 0x80 && is_blank((char)codes[i]);
        if (is_mark(codes[i]) || (blank && kept > 0 && codes[kept - 1] == ' '))
            continue;
        codes[kept++] = blank ? ' ' : utf8proc_tolower(codes[i]);
    }
    return kept;
}

/* Appends the codes without the white space at either end, unless they are a lone space. */
static Status append_trimmed(Bytes *out, const int32_t *codes, size_t count) {
    if (count == 1 && codes[0] == ' ')
        return append_character(out, ' ');
    size_t first = 0;
    while (first < count && is_white_space(codes[first]))
        first++;
    while (count > first && is_white_space(codes[count - 1]))
        count--;
    for (size_t i = first; i < count; i++)
        TRY(append_character(out, codes[i] == SPACE_STAND_IN ? ' ' : codes[i]));
    return STATUS_OK;
}

/* A character's compatibility decomposition has at most this many characters for each of its bytes. U+FDFA,
 * of three bytes, has eighteen. */
enum { MOST_EXPANSION = 6, MOST_CODES = MOST_EXPANSION * TOKEN_MAX_BYTES };

static Status append_key(Bytes *keys, Span text) {
    /* A token that is not whole characters goes by its spelling in the vocabulary. */
    if (utf8_valid_length(text) < text.length ||
        span_find(text, span_of(REPLACEMENT_CHARACTER)) < text.length) {
        for (size_t i = 0; i < text.length; i++)
            TRY(append_character(keys, spelling_of((uint8_t)text.data[i])));
        return STATUS_OK;
    }
    int32_t codes[MOST_CODES];
    utf8proc_ssize_t count = utf8proc_decompose((const uint8_t *)text.data, (utf8proc_ssize_t)text.length,
                                                codes, MOST_CODES, UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT);
    if (count < 0 || count > MOST_CODES)
        return FAIL(STATUS_DAMAGED, "a token of %zu bytes cannot be normalised", text.length);
    size_t start = keys->length;
    TRY(append_trimmed(keys, codes, simplify(codes, (size_t)count)));
    return keys->length > start ? STATUS_OK : bytes_append(keys, text);
}

static int compare_keys(const void *a, const void *b) {
    const ClassKey *first = a;
    const ClassKey *second = b;
    if (first->text.length != second->text.length)
        return first->text.length < second->text.length ? -1 : 1;
    int order = memcmp(first->text.data, second->text.data, first->text.length);
    return order != 0 ? order : first->token - second->token;
}

static uint32_t number_classes(ClassKey *keys, size_t count, int32_t *map) {
    /* At first, the map holds the first token of each token's class. */
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++) {
        bool continues = i > 0 && span_equal(keys[i].text, keys[i - 1].text);
        map[keys[i].token] = continues ? map[keys[i - 1].token] : keys[i].token;
    }
    int32_t classes = 0;
    for (size_t token = 0; token < count; token++)
        map[token] = (size_t)map[token] == token ? classes++ : map[map[token]];
    return (uint32_t)classes;
}

Status token_map_compute(const Tokenizer *tokenizer, int32_t *map, uint32_t *classes) {
    int32_t count = tokenizer_size(tokenizer);
    ClassKey *keys = calloc((size_t)count, sizeof *keys);
    if (!keys)
        return FAIL_NO_MEMORY();
    Bytes all = {0};
    Status status = STATUS_OK;
    for (int32_t token = 0; token < count && status == STATUS_OK; token++) {
        Span text;
        text.data = tokenizer_bytes(tokenizer, token, &text.length);
        keys[token] = (ClassKey){.start = all.length, .token = token};
        status = append_key(&all, text);
        keys[token].text.length = all.length - keys[token].start;
    }
    if (status == STATUS_OK) {
        /* The bytes move while they grow, so only now can the keys point at them. */
        for (int32_t token = 0; token < count; token++)
            keys[token].text.data = bytes_span(&all).data + keys[token].start;
        *classes = number_classes(keys, (size_t)count, map);
    }
    free(all.data);
    free(keys);
    return status;
}
