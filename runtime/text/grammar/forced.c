#include "runtime/text/grammar/forced.h"

#include "io/base/basics.h"

/* Encodes the control token that the text starts with. Returns NO_TOKEN if the text ends inside it. */
static int32_t take_control_token(const Tokenizer *tokenizer, Span *text) {
    size_t close = span_find(*text, (Span){&(char){CONTROL_CLOSE}, 1});
    if (close == text->length)
        return NO_TOKEN;
    size_t matched;
    int32_t token = tokenizer_match_added(tokenizer, text->data + 1, close - 1, &matched);
    *text = span_from(*text, close + 1);
    return token;
}

size_t forced_tokens(Matcher *matcher, const Tokenizer *tokenizer, int32_t *tokens, size_t capacity) {
    char bytes[MAX_FRAGMENT_BYTES];
    ForcedText forced = matcher_forced_text(matcher, bytes, sizeof bytes);
    Span text = {bytes, forced.length};
    /* Every token has at least one byte, so these all fit. */
    int32_t all[MAX_FRAGMENT_BYTES];
    size_t count = 0;
    while (text.length > 0) {
        if (text.data[0] == CONTROL_OPEN) {
            all[count] = take_control_token(tokenizer, &text);
            if (all[count] == NO_TOKEN)
                break;
            count++;
            continue;
        }
        Span plain = span_slice(text, 0, span_find(text, (Span){&(char){CONTROL_OPEN}, 1}));
        size_t encoded;
        bool whole = tokenizer_encode_fragment(tokenizer, plain, all + count, &encoded);
        count += encoded;
        text = span_from(text, plain.length);
        if (!whole)
            break;
        /* Where "get_" is forced and "time" or "weather" follows, the model will write "_time" as one token.
         */
        if (text.length == 0 && !forced.may_end_word)
            count--;
    }
    count = min_u64(count, capacity);
    memcpy(tokens, all, count * sizeof *tokens);
    return count;
}
