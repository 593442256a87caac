#include "io/base/json.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "io/base/big_integer.h"
#include "io/base/bytes.h"
#include "io/base/shortage.h"

/* ---- Loading ----
 *
 * jansson 2.14 drops a character when it cannot double its lexer's buffer, and then reads beyond that buffer
 * or aborts. So the first allocation that fails in a parse gets a spare block, large enough for any token,
 * and the input is cut off before the buffer can fill again. Every other failure stops jansson cleanly. */

/* The lexer's buffer starts with 16 bytes. One piece of input and a character that it holds back fit. */
enum { LEXER_START_BYTES = 16, PIECE_BYTES = 8 };

typedef struct {
    const char *text;
    size_t length;
    void *spare; /* NULL once jansson has it */
    size_t spare_bytes;
} JsonInput;

static _Thread_local JsonInput *parsing;

/* The allocator that jansson had before ours. A program and the shared library each hold a copy of this file,
 * so ours must wrap the earlier one for both copies to see a failure. */
static json_malloc_t inner_malloc;
static json_free_t inner_free;

static void *counting_malloc(size_t size) {
    void *block = inner_malloc(size);
    if (block)
        return block;
    shortage_note();
    if (parsing && size <= parsing->spare_bytes) {
        block = parsing->spare;
        parsing->spare = NULL;
    }
    return block;
}

__attribute__((constructor)) static void watch_jansson(void) {
    json_get_alloc_funcs(&inner_malloc, &inner_free);
    json_set_alloc_funcs(counting_malloc, inner_free);
}

__attribute__((destructor)) static void stop_watching_jansson(void) {
    json_malloc_t allocate;
    json_get_alloc_funcs(&allocate, NULL);
    if (allocate == counting_malloc)
        json_set_alloc_funcs(inner_malloc, inner_free);
}

/* Returns the longest distance between two quotes, which bounds the length of any token. */
static size_t longest_between_quotes(const char *text, size_t length) {
    size_t longest = 0;
    size_t start = 0;
    for (size_t at = 0; at < length; at += text[at] == '\\' ? 2 : 1) {
        if (text[at] == '"') {
            longest = max_u64(longest, at - start);
            start = at;
        }
    }
    return max_u64(longest, length - start);
}

static size_t read_piece(void *buffer, size_t capacity, void *user) {
    JsonInput *input = user;
    size_t size = input->spare ? min_u64(min_u64(capacity, PIECE_BYTES), input->length) : 0;
    memcpy(buffer, input->text, size);
    input->text += size;
    input->length -= size;
    return size;
}

Status json_load_text(const char *text, size_t length, size_t flags, json_t **json) {
    uint64_t shortages = shortage_count();
    size_t spare_bytes = 2 * (longest_between_quotes(text, length) + LEXER_START_BYTES);
    JsonInput input = {
        .text = text, .length = length, .spare = inner_malloc(spare_bytes), .spare_bytes = spare_bytes};
    json_error_t error;
    *json = NULL;
    if (!input.spare)
        return FAIL_NO_MEMORY();
    parsing = &input;
    json_t *parsed = json_load_callback(read_piece, &input, flags, &error);
    parsing = NULL;
    if (input.spare)
        inner_free(input.spare);
    Status status = STATUS_OK;
    if (!parsed)
        status = FAIL(STATUS_DAMAGED, "not valid JSON at line %d, column %d: %s", error.line, error.column,
                      error.text);
    status = unless_short_of_memory(shortages, status);
    if (status == STATUS_OK)
        *json = parsed;
    else
        json_decref(parsed);
    return status;
}

/* ---- Repairs ---- */

size_t json_quoted_length(const char *text, size_t length) {
    size_t end = 1;
    while (end < length && text[end] != '"')
        end += text[end] == '\\' ? 2 : 1;
    return min_u64(end + 1, length);
}

static bool is_part_of_word(char byte) {
    return isalnum((unsigned char)byte) || byte == '.' || byte == '+' || byte == '-';
}

/* Returns the string, number, word or single other byte that the text starts with. */
static Span first_token(Span text) {
    if (text.data[0] == '"')
        return span_slice(text, 0, json_quoted_length(text.data, text.length));
    size_t length = 0;
    while (length < text.length && is_part_of_word(text.data[length]))
        length++;
    return span_slice(text, 0, max_u64(length, 1));
}

static Span respell_python_value(Span token) {
    if (span_equal(token, span_of("NaN")) || span_equal(token, span_of("Infinity")) ||
        span_equal(token, span_of("-Infinity")))
        return span_of("null");
    if (is_big_integer(token))
        return span_of(token.data[0] == '-' ? "-1e30" : "1e30");
    return token;
}

/* Returns the length of the copy with the piece added. */
static size_t copy_piece(char *to, size_t written, Span piece) {
    if (to)
        memcpy(to + written, piece.data, piece.length);
    return written + piece.length;
}

size_t json_repair(char *to, const char *text, size_t length, JsonRepair repair) {
    size_t written = 0;
    Span rest = {text, length};
    while (rest.length > 0) {
        Span token = first_token(rest);
        rest = span_from(rest, token.length);
        if (repair == REPAIR_PYTHON) {
            written = copy_piece(to, written, respell_python_value(token));
        } else if (is_big_integer(token)) {
            written = copy_piece(to, written, span_of("\"" BIG_INTEGER_TAG));
            written = copy_piece(to, written, token);
            written = copy_piece(to, written, span_of("\""));
        } else {
            written = copy_piece(to, written, token);
        }
    }
    return written;
}

enum { UNICODE_ESCAPE_LENGTH = 6 };

typedef enum { NO_SURROGATE, HIGH_SURROGATE, LOW_SURROGATE } Surrogate;

/* The high half of a pair is escaped as D800 to DBFF, and the low half as DC00 to DFFF. */
static Surrogate surrogate_at(const char *at, const char *end) {
    if (end - at < UNICODE_ESCAPE_LENGTH || at[0] != '\\' || at[1] != 'u' ||
        tolower((unsigned char)at[2]) != 'd')
        return NO_SURROGATE;
    for (int i = 3; i < UNICODE_ESCAPE_LENGTH; i++)
        if (!isxdigit((unsigned char)at[i]))
            return NO_SURROGATE;
    if (at[3] < '8')
        return NO_SURROGATE;
    return tolower((unsigned char)at[3]) < 'c' ? HIGH_SURROGATE : LOW_SURROGATE;
}

void json_repair_surrogates(char *text, size_t length) {
    static const char replacement[] = {'f', 'f', 'f', 'd'};
    const char *end = text + length;
    for (size_t i = 0; i < length; i++) {
        if (text[i] != '\\')
            continue;
        Surrogate surrogate = surrogate_at(text + i, end);
        if (surrogate == HIGH_SURROGATE &&
            surrogate_at(text + i + UNICODE_ESCAPE_LENGTH, end) == LOW_SURROGATE)
            i += UNICODE_ESCAPE_LENGTH;
        else if (surrogate != NO_SURROGATE)
            memcpy(text + i + 2, replacement, sizeof replacement);
        i++; /* The escaped character may be a backslash itself. */
    }
}

/* Most texts need no repair, so the copy is made only once the text has been refused. */
static Status load_repairing(const char *text, size_t length, size_t flags, JsonRepair repair,
                             json_t **json) {
    Status status = json_load_text(text, length, flags, json);
    if (status != STATUS_DAMAGED)
        return status;
    char *repaired = malloc(json_repair(NULL, text, length, repair) + 1);
    if (!repaired)
        return FAIL_NO_MEMORY();
    size_t repaired_length = json_repair(repaired, text, length, repair);
    status = json_load_text(repaired, repaired_length, flags, json);
    free(repaired);
    return status;
}

Status json_parse(const char *name, const char *text, size_t length, json_t **json) {
    *json = NULL;
    Span content = span_without_bom((Span){text, length});
    if (content.length == 0)
        return FAIL(STATUS_DAMAGED, "%s: not valid JSON: it is empty", name);
    Status status = load_repairing(content.data, content.length, JSON_ALLOW_NUL, REPAIR_PYTHON, json);
    if (status == STATUS_DAMAGED)
        error_prefix("%s", name);
    return status;
}

json_t *json_parse_exactly(const char *text, size_t length) {
    json_t *json;
    load_repairing(text, length, JSON_DECODE_ANY | JSON_ALLOW_NUL, REPAIR_BIG_INTEGERS, &json);
    return json;
}
