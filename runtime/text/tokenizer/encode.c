/* The top of encoding: takes the added tokens out of the text and passes the rest down. */
#include <stdlib.h>
#include <utf8proc.h>

#include "io/base/basics.h"
#include "runtime/text/tokenizer/internal.h"

/* Text in which added tokens are looked for. */
typedef struct {
    Span text;
    const uint8_t *literal; /* NULL, or nonzero for each byte that may not be part of a control token */
    bool parse_control;
    bool first;      /* the segment begins the input */
    bool normalised; /* the normalisers have run on it */
} TextSegment;

static Status encode_segment(Encoder *encoder, TextSegment segment);

static bool is_space(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

static bool is_word(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || code == 0x200C || code == 0x200D;
}

/* Returns the length of the character from `at` on, if it passes the test; else 0. */
static size_t step_forward(Span text, size_t at, bool (*test)(int32_t)) {
    int32_t code;
    size_t length = utf8_first(span_slice(text, at, text.length), &code);
    return length && test(code) ? length : 0;
}

/* Returns the length of the character that ends at `at` if it passes the test, and otherwise 0. */
static size_t step_back(Span text, size_t at, bool (*test)(int32_t)) {
    for (size_t length = 1; length <= min_u64(at, 4); length++)
        if (step_forward(text, at - length, test) == length)
            return length;
    return 0;
}

/* Neither normalisers nor patterns take invalid UTF-8, so such bytes go straight to BPE. */
static Status encode_raw(Encoder *encoder, Span text, bool first) {
    for (size_t at = 0; at < text.length;) {
        size_t end = at + utf8_valid_length(span_slice(text, at, text.length));
        if (end == at) {
            end++;
            TRY(bpe_encode(encoder, span_slice(text, at, end)));
        } else {
            TRY(normalise(encoder->tokenizer, span_slice(text, at, end), at == 0, &encoder->normalised));
            TRY(encode_segment(encoder, (TextSegment){.text = bytes_span(&encoder->normalised),
                                                      .first = first && at == 0,
                                                      .normalised = true}));
        }
        at = end;
    }
    return STATUS_OK;
}

static Status encode_between(Encoder *encoder, const TextSegment *segment, size_t start, size_t end) {
    Span text = span_slice(segment->text, start, end);
    bool first = segment->first && start == 0;
    return segment->normalised ? split_and_encode(encoder, 0, text, first) : encode_raw(encoder, text, first);
}

/* Returns where the white space before `at` starts. It stops once it has reached `limit`. */
static size_t skip_spaces_back(Span text, size_t at, size_t limit) {
    while (at > limit) {
        size_t step = step_back(text, at, is_space);
        if (step == 0)
            break;
        at -= step;
    }
    return at;
}

static size_t skip_spaces_forward(Span text, size_t at) {
    for (;;) {
        size_t step = step_forward(text, at, is_space);
        if (step == 0)
            return at;
        at += step;
    }
}

/* Emits each added token in the segment, and encodes the text between them. */
static Status encode_segment(Encoder *encoder, TextSegment segment) {
    const Tokenizer *tokenizer = encoder->tokenizer;
    const AddedSet *set = segment.normalised ? &tokenizer->added_normalised : &tokenizer->added;
    Span text = segment.text;
    size_t done = 0;
    size_t next_literal = segment.literal ? 0 : text.length;
    for (size_t at = 0; at < text.length; at++) {
        if (!set->first_bytes[(uint8_t)text.data[at]])
            continue;
        next_literal = max_u64(next_literal, at);
        while (segment.literal && next_literal < text.length && !segment.literal[next_literal])
            next_literal++;
        const AddedToken *token = added_match(tokenizer, set, span_slice(text, at, text.length),
                                              segment.parse_control ? next_literal - at : 0);
        if (!token)
            continue;
        unsigned traits = tokenizer->traits[token->id];
        size_t start = at;
        size_t end = at + token->text.length;
        at = end - 1;
        if ((traits & TOKEN_WHOLE_WORD) &&
            (step_back(text, start, is_word) || step_forward(text, end, is_word)))
            continue;
        if (traits & TOKEN_STRIP_LEFT)
            start = skip_spaces_back(text, start, done);
        if (traits & TOKEN_STRIP_RIGHT)
            end = skip_spaces_forward(text, end);
        if (start > done)
            TRY(encode_between(encoder, &segment, done, start));
        TRY(encoder_emit(encoder, token->id));
        done = max_u64(done, end);
    }
    return encode_between(encoder, &segment, done, text.length);
}

static Status emit_affix(Encoder *encoder, const Affix *affix, unsigned flags) {
    size_t count = flags & ENCODE_ADD_ENDS ? affix->count : 0;
    return bytes_append(&encoder->ids, (Span){(const char *)affix->ids, count * sizeof *affix->ids});
}

static Status encode_all(Encoder *encoder, TextSegment whole, unsigned flags) {
    encoder->match = pcre2_match_data_create(1, NULL);
    encoder->match_context = pcre2_match_context_create(NULL);
    if (!encoder->match || !encoder->match_context)
        return FAIL_NO_MEMORY();
    TRY(emit_affix(encoder, &encoder->tokenizer->before, flags));
    TRY(encode_segment(encoder, whole));
    return emit_affix(encoder, &encoder->tokenizer->after, flags);
}

Status tokenizer_encode_marked(const Tokenizer *tokenizer, const char *text, const uint8_t *literal,
                               size_t length, unsigned flags, int32_t **ids, size_t *count) {
    Encoder encoder = {.tokenizer = tokenizer};
    TextSegment whole = {.text = {length ? text : "", length},
                         .literal = literal,
                         .parse_control = flags & ENCODE_PARSE_CONTROL,
                         .first = true};
    Status status = encode_all(&encoder, whole, flags);
    if (status != STATUS_OK) {
        free(encoder.ids.data);
        encoder.ids = (Bytes){0};
    }
    *ids = (int32_t *)encoder.ids.data;
    *count = encoder.ids.length / sizeof **ids;

    free(encoder.word.data);
    free(encoder.symbols.data);
    free(encoder.queue.data);
    free(encoder.normalised.data);
    for (size_t i = 0; i < MAX_STEPS; i++)
        free(encoder.respelled[i].data);
    pcre2_match_data_free(encoder.match);
    pcre2_match_context_free(encoder.match_context);
    pcre2_jit_stack_free(encoder.jit_stack);
    return status;
}

Status tokenizer_encode(const Tokenizer *tokenizer, const char *text, size_t length, unsigned flags,
                        int32_t **ids, size_t *count) {
    return tokenizer_encode_marked(tokenizer, text, NULL, length, flags, ids, count);
}

bool tokenizer_encode_fragment(const Tokenizer *tokenizer, Span text, int32_t *ids, size_t *count) {
    size_t done = 0;
    *count = 0;
    for (size_t at = 0; at < text.length;) {
        size_t length;
        int32_t added = tokenizer_match_added(tokenizer, text.data + at, text.length - at, &length);
        if (added == NO_TOKEN || tokenizer_is_control(tokenizer, added)) {
            at++;
            continue;
        }
        if (!bpe_encode_fragment(tokenizer, span_slice(text, done, at), ids, count))
            return false;
        ids[(*count)++] = added;
        at += length;
        done = at;
    }
    return bpe_encode_fragment(tokenizer, span_from(text, done), ids, count);
}
