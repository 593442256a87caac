/* Ids to text, a token at a time. As in Python and browsers, each longest prefix of a character that is
 * not completed becomes one U+FFFD. */
#include "runtime/text/tokenizer/internal.h"

void detokenizer_start(Detokenizer *stream, const Tokenizer *tokenizer, unsigned flags) {
    stream->tokenizer = tokenizer;
    stream->flags = tokenizer->prefixes_space ? flags : flags & ~(unsigned)DECODE_TEXT_START;
    stream->held_count = 0;
}

/* Returns the length of the UTF-8 character that starts with this byte, or 0 if none does. */
static unsigned character_length(uint8_t lead) {
    if (lead < 0x80)
        return 1;
    if (lead < 0xC2)
        return 0;
    if (lead < 0xE0)
        return 2;
    if (lead < 0xF0)
        return 3;
    return lead < 0xF5 ? 4 : 0;
}

static bool continues(const Detokenizer *stream, uint8_t byte) {
    /* The second byte's range rules out overlong forms, surrogates and anything beyond U+10FFFF. */
    uint8_t lead = stream->held_count == 1 ? stream->held[0] : 0;
    switch (lead) {
    case 0xE0: return byte >= 0xA0 && byte <= 0xBF;
    case 0xED: return byte >= 0x80 && byte <= 0x9F;
    case 0xF0: return byte >= 0x90 && byte <= 0xBF;
    case 0xF4: return byte >= 0x80 && byte <= 0x8F;
    default: return byte >= 0x80 && byte <= 0xBF;
    }
}

/* Writes U+FFFD in place of an unfinished character, if there is one, and returns the new end of the
 * output. */
static char *discard_held(Detokenizer *stream, char *out) {
    if (!stream->held_count)
        return out;
    stream->held_count = 0;
    return stpcpy(out, "\xEF\xBF\xBD");
}

static const char *finish(Detokenizer *stream, char *end, size_t *length) {
    *end = '\0';
    if (length)
        *length = (size_t)(end - stream->text);
    return stream->text;
}

const char *detokenizer_push(Detokenizer *stream, int32_t id, size_t *length) {
    size_t count;
    size_t at = 0;
    const char *bytes = tokenizer_bytes(stream->tokenizer, id, &count);
    if (tokenizer_is_control(stream->tokenizer, id)) {
        if (!(stream->flags & DECODE_SHOW_CONTROL))
            count = 0;
    } else if (count && (stream->flags & DECODE_TEXT_START)) {
        stream->flags &= ~(unsigned)DECODE_TEXT_START;
        if (bytes[0] == ' ')
            at = 1;
    }
    char *out = stream->text;
    for (; at < count; at++) {
        uint8_t byte = (uint8_t)bytes[at];
        if (!continues(stream, byte))
            out = discard_held(stream, out);
        stream->held[stream->held_count++] = byte;
        unsigned needed = character_length(stream->held[0]);
        if (!needed) {
            out = discard_held(stream, out);
        } else if (stream->held_count == needed) {
            out = mempcpy(out, stream->held, needed);
            stream->held_count = 0;
        }
    }
    return finish(stream, out, length);
}

const char *detokenizer_flush(Detokenizer *stream, size_t *length) {
    return finish(stream, discard_held(stream, stream->text), length);
}
