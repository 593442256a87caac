/* jansson 2.14 drops a character when it cannot double its lexer's buffer, and then reads beyond that buffer
 * or aborts. So the first allocation that fails in a parse gets a spare block, large enough for any token,
 * and the input is cut off before the buffer can fill again. Every other failure stops jansson cleanly. */
#include "formats/json_load.h"

#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "io/base/shortage.h"

/* The lexer's buffer starts with 16 bytes. One piece of input and a character that it holds back fit. */
enum { LEXER_START_BYTES = 16, PIECE_BYTES = 8 };

typedef struct {
    const char *text;
    size_t length;
    void *spare; /* NULL once jansson has it */
    size_t spare_bytes;
} JsonInput;

static _Thread_local JsonInput *parsing;

static void *counting_malloc(size_t size) {
    void *block = malloc(size);
    if (block)
        return block;
    shortage_note();
    if (parsing && size <= parsing->spare_bytes) {
        block = parsing->spare;
        parsing->spare = NULL;
    }
    return block;
}

/* A program that gives jansson an allocator of its own keeps it. */
__attribute__((constructor)) static void watch_jansson(void) {
    json_malloc_t allocate;
    json_get_alloc_funcs(&allocate, NULL);
    if (allocate == malloc)
        json_set_alloc_funcs(counting_malloc, free);
}

__attribute__((destructor)) static void stop_watching_jansson(void) {
    json_malloc_t allocate;
    json_get_alloc_funcs(&allocate, NULL);
    if (allocate == counting_malloc)
        json_set_alloc_funcs(malloc, free);
}

/* Apart from its quotes, no token is longer. */
static size_t longest_between_quotes(const char *text, size_t length) {
    size_t longest = 0, start = 0;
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
    JsonInput input = {text, length, malloc(spare_bytes), spare_bytes};
    json_error_t error;
    *json = NULL;
    if (!input.spare)
        return FAIL_NO_MEMORY();
    parsing = &input;
    json_t *parsed = json_load_callback(read_piece, &input, flags, &error);
    parsing = NULL;
    free(input.spare);
    Status status = unless_short_of_memory(
        shortages,
        parsed ? STATUS_OK : FAIL(STATUS_DAMAGED, "not valid JSON at line %d: %s", error.line, error.text));
    if (status == STATUS_OK)
        *json = parsed;
    else
        json_decref(parsed);
    return status;
}
