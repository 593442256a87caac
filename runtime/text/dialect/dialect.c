/* Marks the control tokens in a dialect's marks and in replies, and removes that marking again. */
#include "runtime/text/dialect/dialect.h"

#include <stdlib.h>

#include "io/base/basics.h"

Span mark_literal_start(Span mark) {
    size_t length = 0;
    while (length < mark.length && !is_blank(mark.data[length]) && !is_placeholder(mark.data[length]))
        length++;
    return span_slice(mark, 0, length);
}

Span dialect_think_end(const Dialect *dialect) {
    Mark mark = dialect_has(dialect, MARK_MESSAGE_BODY) ? MARK_MESSAGE_END : MARK_THINK_CLOSE;
    return span_trim(dialect_mark(dialect, mark));
}

Status append_control_token(Bytes *out, Span spelling) {
    TRY(bytes_append(out, (Span){&(char){CONTROL_OPEN}, 1}));
    TRY(bytes_append(out, spelling));
    return bytes_append(out, (Span){&(char){CONTROL_CLOSE}, 1});
}

Status append_plain(Bytes *out, Span text, bool spell_control) {
    TRY(bytes_reserve(out, text.length));
    bool hidden = false;
    for (size_t i = 0; i < text.length; i++) {
        char byte = text.data[i];
        if (byte == CONTROL_OPEN || byte == CONTROL_CLOSE)
            hidden = byte == CONTROL_OPEN && !spell_control;
        else if (!hidden)
            out->data[out->length++] = byte;
    }
    return STATUS_OK;
}

/* Appends the mark with its control tokens marked, and then a NUL. */
static Status spell_mark(Span mark, const Tokenizer *tokenizer, Bytes *out) {
    for (size_t length; mark.length; mark = span_from(mark, length)) {
        int32_t token = tokenizer_match_added(tokenizer, mark.data, mark.length, &length);
        length = max_u64(length, 1);
        Span piece = span_slice(mark, 0, length);
        TRY(tokenizer_is_control(tokenizer, token) ? append_control_token(out, piece)
                                                   : bytes_append(out, piece));
    }
    return bytes_append(out, (Span){"", 1});
}

Status dialect_spell(const Dialect *dialect, const Tokenizer *tokenizer, SpelledDialect *spelled) {
    *spelled = (SpelledDialect){.each = {*dialect}, .count = 1};
    for (size_t i = 0; i < MAX_RELATIVES && dialect_named(dialect->relatives[i]); i++)
        spelled->each[spelled->count++] = *dialect_named(dialect->relatives[i]);
    for (size_t i = 0; i < spelled->count; i++)
        for (Mark mark = 0; mark < MARK_COUNT; mark++)
            TRY(spell_mark(dialect_mark(&spelled->each[i], mark), tokenizer, &spelled->text));
    /* The buffer may move as it grows, so pointers into it are taken only now. */
    const char *next = spelled->text.data;
    for (size_t i = 0; i < spelled->count; i++)
        for (Mark mark = 0; mark < MARK_COUNT; mark++) {
            if (spelled->each[i].marks[mark])
                spelled->each[i].marks[mark] = next;
            next += strlen(next) + 1;
        }
    return STATUS_OK;
}

void spelled_dialect_release(SpelledDialect *spelled) {
    free(spelled->text.data);
}
