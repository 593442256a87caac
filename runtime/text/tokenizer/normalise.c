/* The rewriting that a tokenizer applies to text before it splits it. */
#include <stdlib.h>
#include <utf8proc.h>

#include "runtime/text/tokenizer/internal.h"

/* utf8proc sorts a run of combining marks in quadratic time, so a longer run than any language has is
 * normalised in parts. */
enum { MAX_MARK_RUN = 256, UNICODE_BATCH_BYTES = 4096 };

Status normaliser_add(Tokenizer *tokenizer, Normaliser normaliser) {
    if (tokenizer->normaliser_count == MAX_STEPS)
        return FAIL(STATUS_UNSUPPORTED, "more than %d normalizers are not supported", MAX_STEPS);
    tokenizer->normalisers[tokenizer->normaliser_count++] = normaliser;
    return STATUS_OK;
}

Status normaliser_add_unicode(Tokenizer *tokenizer, const char *name) {
    int form = UTF8PROC_STABLE | (strchr(name, 'C') ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
               (strchr(name, 'K') ? UTF8PROC_COMPAT : 0);
    return normaliser_add(tokenizer, (Normaliser){.kind = NORMALISE_UNICODE, .form = form});
}

/* Returns the length of a prefix that can be normalised on its own, and says whether it is all ASCII. A batch
 * ends before an ASCII character, since that never combines with what precedes it. */
static size_t next_batch(Span text, bool *ascii) {
    size_t at = 0;
    size_t marks = 0;
    *ascii = true;
    while (at < text.length && marks < MAX_MARK_RUN) {
        int32_t code;
        size_t step = utf8_first(span_slice(text, at, text.length), &code);
        if (step == 1 && at >= UNICODE_BATCH_BYTES)
            break;
        *ascii &= step == 1;
        utf8proc_category_t category = step > 1 ? utf8proc_category(code) : UTF8PROC_CATEGORY_CC;
        marks = category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC ? marks + 1 : 0;
        at += step ? step : 1;
    }
    return at;
}

static Status append_unicode_form(Bytes *out, Span text, int form) {
    while (text.length) {
        bool ascii;
        Span batch = span_slice(text, 0, next_batch(text, &ascii));
        text = span_slice(text, batch.length, text.length);
        uint8_t *mapped = NULL;
        if (!ascii) {
            utf8proc_ssize_t length =
                utf8proc_map((const uint8_t *)batch.data, (utf8proc_ssize_t)batch.length, &mapped,
                             (utf8proc_option_t)form);
            if (length < 0)
                return FAIL(STATUS_NO_MEMORY, "cannot normalise the text: %s", utf8proc_errmsg(length));
            batch = (Span){(const char *)mapped, (size_t)length};
        }
        Status status = bytes_append(out, batch);
        free(mapped);
        TRY(status);
    }
    return STATUS_OK;
}

static Status apply(const Normaliser *normaliser, Span text, bool starts_segment, Bytes *out) {
    if (normaliser->kind == NORMALISE_UNICODE)
        return append_unicode_form(out, text, normaliser->form);
    if (normaliser->kind == NORMALISE_REPLACE)
        return bytes_append_replacing(out, text, span_of(normaliser->from), span_of(normaliser->to));
    if (starts_segment && text.length)
        TRY(bytes_append(out, span_of(normaliser->to)));
    return bytes_append(out, text);
}

Status normalise(const Tokenizer *tokenizer, Span text, bool starts_segment, Bytes *out) {
    out->length = 0;
    Status status = bytes_append(out, text);
    for (size_t i = 0; i < tokenizer->normaliser_count && status == STATUS_OK; i++) {
        Bytes next = {0};
        status = apply(&tokenizer->normalisers[i], bytes_span(out), starts_segment, &next);
        free(out->data);
        *out = next;
    }
    return status;
}
