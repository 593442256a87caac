/* Strings of UTF-8. Every operation keeps track of which bytes are foreign. */
#include <utf8proc.h>

#include "runtime/text/jinja/value.h"

Text text_slice(Text text, size_t start, size_t end) {
    text.data += start;
    if (text.foreign)
        text.foreign += start;
    text.length = (uint32_t)(end - start);
    return text;
}

Text text_copy(JinjaRun *run, Text text) {
    char *copy = run_allocate(run, (size_t)text.length + 1);
    memcpy(copy, text.data, text.length);
    text.data = copy;
    return text;
}

bool text_has_at(Text text, size_t at, Text part) {
    return at <= text.length && part.length <= text.length - at &&
           memcmp(text.data + at, part.data, part.length) == 0;
}

int64_t text_find(JinjaRun *run, Text text, Text part, size_t from) {
    const char *found = memmem(text.data + from, text.length - from, part.data, part.length);
    size_t end = found ? (size_t)(found - text.data) : text.length;
    run_charge(run, 1 + (end - from) / SEARCHED_BYTES_PER_STEP);
    return found ? (int64_t)end : -1;
}

size_t text_next(Text text, size_t at, int32_t *code) {
    utf8proc_ssize_t length = utf8proc_iterate((const uint8_t *)text.data + at, text.length - at, code);
    if (length <= 0)
        *code = 0xFFFD;
    return at + (length > 0 ? (size_t)length : 1);
}

/* Decodes the character that ends at `end`, and returns its offset. */
static size_t text_previous(Text text, size_t end, int32_t *code) {
    size_t start = end - 1;
    while (start && end - start < 4 && (text.data[start] & 0xC0) == 0x80)
        start--;
    if (text_next(text, start, code) == end)
        return start;
    *code = 0xFFFD;
    return end - 1;
}

size_t text_characters(JinjaRun *run, Text text) {
    size_t count = 0;
    int32_t code;
    run_charge(run, text.length / STEP_BYTES);
    for (size_t at = 0; at < text.length; at = text_next(text, at, &code))
        count++;
    return count;
}

size_t text_offset(JinjaRun *run, Text text, size_t index) {
    size_t at = 0;
    for (int32_t code; index && at < text.length; index--)
        at = text_next(text, at, &code);
    run_charge(run, at / STEP_BYTES);
    return at;
}

bool is_python_space(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= 0x1F) || code == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

static bool is_stripped(JinjaRun *run, Text character, int32_t code, const Text *set) {
    run_charge(run, 1);
    return set ? text_find(run, *set, character, 0) >= 0 : is_python_space(code);
}

Text text_strip(JinjaRun *run, Text text, const Text *set, int sides) {
    int32_t code;
    while ((sides & STRIP_LEFT) && text.length) {
        size_t next = text_next(text, 0, &code);
        if (!is_stripped(run, text_slice(text, 0, next), code, set))
            break;
        text = text_slice(text, next, text.length);
    }
    while ((sides & STRIP_RIGHT) && text.length) {
        size_t last = text_previous(text, text.length, &code);
        if (!is_stripped(run, text_slice(text, last, text.length), code, set))
            break;
        text = text_slice(text, 0, last);
    }
    return text;
}

/* Python's title() starts a word after anything but a cased letter; Jinja's, only after these. */
static bool starts_word(LetterCase style, int32_t previous) {
    if (style == CASE_TITLE_WORDS)
        return is_python_space(previous) || (previous && previous < 0x80 && strchr("-({[<", previous));
    utf8proc_category_t category = utf8proc_category(previous);
    return style == CASE_TITLE && (category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_LT);
}

Text text_recase(JinjaRun *run, Text text, LetterCase style) {
    enum { SHARP_S = 0xDF };
    StringBuilder out = {.run = run};
    int32_t previous = 0;
    int32_t code;
    for (size_t at = 0, next; at < text.length; at = next, previous = code) {
        next = text_next(text, at, &code);
        bool upper = style == CASE_UPPER || (style != CASE_LOWER && at == 0) || starts_word(style, previous);
        if (upper && code == SHARP_S)
            builder_add_string(&out, style == CASE_UPPER ? "SS" : "Ss", text_is_foreign(text, at));
        else
            builder_add_code(&out, upper ? utf8proc_toupper(code) : utf8proc_tolower(code),
                             text_is_foreign(text, at));
    }
    return builder_text(&out);
}

Text text_replace(JinjaRun *run, Text text, Text old, Text replacement, int64_t count) {
    StringBuilder out = {.run = run};
    size_t done = 0;
    for (size_t from = 0; count != 0 && from <= text.length; count--) {
        int64_t found = text_find(run, text, old, from);
        if (found < 0)
            break;
        builder_add(&out, text_slice(text, done, (size_t)found));
        builder_add(&out, replacement);
        int32_t code;
        done = (size_t)found + old.length;
        from = old.length ? done : text_next(text, done, &code);
    }
    if (!done && !out.length)
        return text;
    builder_add(&out, text_slice(text, done, text.length));
    return builder_text(&out);
}

Text text_escape_html(JinjaRun *run, Text text) {
    static const char *const entities[128] = {
        ['&'] = "&amp;", ['<'] = "&lt;", ['>'] = "&gt;", ['"'] = "&#34;", ['\''] = "&#39;"};
    if (text.markup)
        return text;
    StringBuilder out = {.run = run};
    for (size_t at = 0; at < text.length; at++) {
        uint8_t byte = (uint8_t)text.data[at];
        if (byte < COUNT_OF(entities) && entities[byte])
            builder_add_string(&out, entities[byte], text_is_foreign(text, at));
        else
            builder_add(&out, text_slice(text, at, at + 1));
    }
    Text escaped = builder_text(&out);
    escaped.markup = true;
    return escaped;
}

void builder_reserve(StringBuilder *builder, size_t extra) {
    if (builder->data && extra <= builder->capacity - builder->length)
        return;
    if (extra > JINJA_MAX_TEXT - builder->length)
        run_fail(builder->run, STATUS_INVALID, "the text grows beyond %d MiB", JINJA_MAX_TEXT >> 20);
    size_t capacity = min_u64(max_u64(builder->length + extra, 2 * builder->capacity + 16), JINJA_MAX_TEXT);
    /* One allocation holds the bytes, and then their foreign flags. */
    char *data = run_allocate(builder->run, 2 * capacity);
    if (builder->data) {
        memcpy(data, builder->data, builder->length);
        memcpy(data + capacity, builder->foreign, builder->length);
    }
    builder->data = data;
    builder->foreign = (uint8_t *)data + capacity;
    builder->capacity = capacity;
}

void builder_add(StringBuilder *builder, Text text) {
    builder_reserve(builder, text.length);
    memcpy(builder->data + builder->length, text.data, text.length);
    if (text.foreign)
        memcpy(builder->foreign + builder->length, text.foreign, text.length);
    else
        memset(builder->foreign + builder->length, text.all_foreign, text.length);
    builder->length += text.length;
}

void builder_add_string(StringBuilder *builder, const char *string, bool foreign) {
    Text text = text_of(string);
    text.all_foreign = foreign;
    builder_add(builder, text);
}

void builder_add_code(StringBuilder *builder, int32_t code, bool foreign) {
    uint8_t bytes[4];
    uint32_t length = (uint32_t)utf8proc_encode_char(code, bytes);
    builder_add(builder, (Text){.data = (const char *)bytes, .length = length, .all_foreign = foreign});
}

void builder_repeat(StringBuilder *builder, Text text, int64_t count) {
    if (count <= 0 || !text.length)
        return;
    builder_reserve(builder, min_u64((uint64_t)count, UINT32_MAX) * text.length);
    while (count--)
        builder_add(builder, text);
}

Text builder_text(const StringBuilder *builder) {
    return (Text){.data = builder->data ? builder->data : "",
                  .foreign = builder->foreign,
                  .length = (uint32_t)builder->length};
}
