/* Split patterns, run by PCRE2. The few constructs that it reads differently from the engines that the
 * patterns were written for are respelled first. */
#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/text/tokenizer/internal.h"

/* Unicode's White_Space. PCRE2's \s also takes U+180E. */
#define WHITE_SPACE "\\p{Z}\\t-\\r\\x{85}"

/* From 10.40 on, a bare script name also matches the punctuation that the script shares with others. */
#if PCRE2_MAJOR > 10 || PCRE2_MINOR >= 40
#define HAN "\\p{sc:Han}"
#else
#define HAN "\\p{Han}"
#endif

static const struct {
    const char *from, *outside_class, *inside_class;
} RESPELLINGS[] = {
    {"\\s", "[" WHITE_SPACE "]", WHITE_SPACE},
    {"\\S", "[^" WHITE_SPACE "]", "\\S"},
    {"\\p{Han}", HAN, HAN},
};

/* Appends the character or escape at the start of `source`, and removes it from there. */
static Status respell_item(Span *source, bool in_class, Bytes *out) {
    Span item = span_slice(*source, 0, source->data[0] == '\\' && source->length > 1 ? 2 : 1);
    Span spelled = item;
    for (size_t i = 0; i < COUNT_OF(RESPELLINGS); i++) {
        if (span_starts(*source, span_of(RESPELLINGS[i].from))) {
            item = span_of(RESPELLINGS[i].from);
            spelled = span_of(in_class ? RESPELLINGS[i].inside_class : RESPELLINGS[i].outside_class);
        }
    }
    *source = span_slice(*source, item.length, source->length);
    return bytes_append(out, spelled);
}

/* Copies a class from its "[" up to the next bracket or "&&". */
static Status respell_members(Span *source, Bytes *out) {
    do
        TRY(respell_item(source, true, out));
    while (source->length && source->data[0] != '[' && source->data[0] != ']' &&
           !span_starts(*source, span_of("&&")));
    return STATUS_OK;
}

static bool skip(Span *source, const char *text) {
    if (!span_starts(*source, span_of(text)))
        return false;
    *source = span_slice(*source, strlen(text), source->length);
    return true;
}

/* Rewrites one character class. PCRE2 lacks intersections, so [A&&[B]] becomes (?:[A](?<=[B])). */
static Status respell_class(Span *source, Bytes *out) {
    size_t start = out->length;
    TRY(respell_members(source, out));
    if (skip(source, "]"))
        return bytes_append(out, span_of("]"));
    if (skip(source, "&&") && span_starts(*source, span_of("["))) {
        TRY(bytes_append(out, span_of("(?:")));
        memmove(out->data + start + 3, out->data + start, out->length - start - 3);
        memcpy(out->data + start, (char[]){'(', '?', ':'}, 3);
        TRY(bytes_append(out, span_of("](?<=")));
        TRY(respell_members(source, out));
        if (skip(source, "]]"))
            return bytes_append(out, span_of("]))"));
    }
    return FAIL(STATUS_UNSUPPORTED, "a split pattern has a nested or unclosed character class");
}

static Status respell(Span source, Bytes *out) {
    while (source.length)
        TRY(source.data[0] == '[' ? respell_class(&source, out) : respell_item(&source, false, out));
    return STATUS_OK;
}

Status pattern_compile(Span source, bool literal, pcre2_code **pattern) {
    Bytes text = {0};
    Status status = literal ? bytes_append(&text, source) : respell(source, &text);
    if (status == STATUS_OK) {
        int code;
        PCRE2_SIZE offset;
        uint32_t options =
            PCRE2_UTF | (literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C);
        *pattern =
            pcre2_compile((PCRE2_SPTR)bytes_span(&text).data, text.length, options, &code, &offset, NULL);
        if (*pattern) {
            pcre2_jit_compile(*pattern, PCRE2_JIT_COMPLETE); /* without it, matching is only slower */
        } else {
            PCRE2_UCHAR reason[128];
            pcre2_get_error_message(code, reason, sizeof reason);
            status = FAIL(STATUS_UNSUPPORTED, "the split pattern %.*s does not compile: %s",
                          (int)min_u64(source.length, 300), source.data, (const char *)reason);
        }
    }
    free(text.data);
    return status;
}

static int match(const Encoder *encoder, const pcre2_code *pattern, Span text, size_t from) {
    return pcre2_match(pattern, (PCRE2_SPTR)text.data, text.length, from, PCRE2_NO_UTF_CHECK, encoder->match,
                       encoder->match_context);
}

Status pattern_find(Encoder *encoder, const pcre2_code *pattern, Span text, size_t from, size_t *start,
                    size_t *end) {
    int result = match(encoder, pattern, text, from);
    if (result == PCRE2_ERROR_JIT_STACKLIMIT && !encoder->jit_stack) {
        /* A repeated group takes stack for each character of a very long word. */
        encoder->jit_stack = pcre2_jit_stack_create(MIB, 256 * MIB, NULL);
        if (!encoder->jit_stack)
            return FAIL_NO_MEMORY();
        pcre2_jit_stack_assign(encoder->match_context, NULL, encoder->jit_stack);
        result = match(encoder, pattern, text, from);
    }
    if (result == PCRE2_ERROR_NOMATCH) {
        *start = *end = text.length + 1;
        return STATUS_OK;
    }
    if (result < 0) {
        PCRE2_UCHAR reason[128];
        pcre2_get_error_message(result, reason, sizeof reason);
        return FAIL(STATUS_INVALID,
                    "the tokenizer's pattern cannot split this text (%s); shorten its longest word",
                    (const char *)reason);
    }
    const PCRE2_SIZE *ends = pcre2_get_ovector_pointer(encoder->match);
    *start = max_u64(ends[0], from);
    *end = max_u64(ends[1], *start);
    return STATUS_OK;
}
