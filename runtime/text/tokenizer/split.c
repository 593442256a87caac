/* Cuts text into the words that BPE works on. Each splitter cuts the pieces of the one before. */
#include "runtime/text/tokenizer/internal.h"

Status splitter_add(Tokenizer *tokenizer, Splitter splitter) {
    if (tokenizer->splitter_count == MAX_STEPS) {
        pcre2_code_free(splitter.pattern);
        return FAIL(STATUS_UNSUPPORTED, "more than %d pre-tokenizers are not supported", MAX_STEPS);
    }
    tokenizer->splitters[tokenizer->splitter_count++] = splitter;
    return STATUS_OK;
}

Status splitter_add_pattern(Tokenizer *tokenizer, const char *source, SplitRule rule) {
    Splitter splitter = {.rule = rule};
    TRY(pattern_compile(span_of(source), false, &splitter.pattern));
    return splitter_add(tokenizer, splitter);
}

/* The state of one splitter on one text. The text is a series of stretches, each a match of the pattern or a
 * gap between matches, and the splitter's rule says which of them join into one piece. */
typedef struct {
    Encoder *encoder;
    size_t step;
    Span text;
    bool first;
    size_t start, end; /* the piece so far */
    bool ends_in_match;
} TextCutter;

static Status flush_piece(TextCutter *cutter) {
    size_t start = cutter->start;
    cutter->start = cutter->end;
    return split_and_encode(cutter->encoder, cutter->step + 1, span_slice(cutter->text, start, cutter->end),
                            cutter->first && start == 0);
}

static bool joins(SplitRule rule, bool previous_matched, bool matched) {
    switch (rule) {
    case SPLIT_JOIN_PREVIOUS: return matched && !previous_matched;
    case SPLIT_JOIN_NEXT: return previous_matched && !matched;
    case SPLIT_JOIN_RUNS: return previous_matched == matched;
    default: return false;
    }
}

static Status add_stretch(TextCutter *cutter, size_t end, bool matched) {
    const Splitter *splitter = &cutter->encoder->tokenizer->splitters[cutter->step];
    if (splitter->invert)
        matched = !matched;
    if (!joins(splitter->rule, cutter->ends_in_match, matched))
        TRY(flush_piece(cutter));
    cutter->end = end;
    cutter->ends_in_match = matched;
    if (matched && splitter->rule == SPLIT_REMOVE)
        cutter->start = end;
    return STATUS_OK;
}

static Status cut(TextCutter *cutter, const pcre2_code *pattern) {
    Span text = cutter->text;
    for (size_t from = 0; from < text.length;) {
        size_t start;
        size_t end;
        TRY(pattern_find(cutter->encoder, pattern, text, from, &start, &end));
        if (start >= text.length)
            break;
        if (start > cutter->end)
            TRY(add_stretch(cutter, start, false));
        TRY(add_stretch(cutter, end, true));
        int32_t code;
        from = end > start ? end : end + utf8_first(span_slice(text, end, text.length), &code);
    }
    if (cutter->end < text.length)
        TRY(add_stretch(cutter, text.length, false));
    return flush_piece(cutter);
}

Status split_and_encode(Encoder *encoder, size_t step, Span text, bool first) {
    if (!text.length)
        return STATUS_OK;
    if (step == encoder->tokenizer->splitter_count)
        return bpe_encode(encoder, text);
    const Splitter *splitter = &encoder->tokenizer->splitters[step];
    if (splitter->pattern)
        return cut(&(TextCutter){.encoder = encoder, .step = step, .text = text, .first = first},
                   splitter->pattern);

    Bytes *respelled = &encoder->respelled[step];
    Span space = span_of(splitter->space);
    bool prefixed = splitter->prefix == PREFIX_ALWAYS || (splitter->prefix == PREFIX_FIRST && first);
    respelled->length = 0;
    if (prefixed && text.data[0] != ' ' && !span_starts(text, space))
        TRY(bytes_append(respelled, space));
    TRY(bytes_append_replacing(respelled, text, span_of(" "), space));
    return split_and_encode(encoder, step + 1, bytes_span(respelled), first);
}
