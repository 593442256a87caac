/* Growing buffers, and the allowance that all requests in flight share. Whatever a client can make large is
 * charged to the allowance, which is how the server stays inside its part of the budget. */
#ifndef RUNTIME_PROGRAMS_SERVE_API_BLOB_H
#define RUNTIME_PROGRAMS_SERVE_API_BLOB_H

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Sets the size of the allowance. There is no limit until this is called. */
void allowance_set(size_t bytes);
size_t allowance_total(void);
bool allowance_take(size_t bytes);
void allowance_give_back(size_t bytes);

/* Starts zeroed. Once memory is refused, `failed` is set and nothing more is added. */
typedef struct {
    char *data; /* NUL-terminated, unless it is NULL */
    size_t length, capacity;
    bool failed;
} Blob;

bool blob_reserve(Blob *blob, size_t length);
void blob_add(Blob *blob, const void *data, size_t length);
void blob_add_text(Blob *blob, const char *text);
void blob_printf(Blob *blob, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* These take over the reference. NULL, from a constructor that failed, fails the buffer. */
void blob_add_json(Blob *blob, json_t *value);
/* Adds an object without its closing brace, so that members which are already text can follow. */
void blob_add_open_object(Blob *blob, json_t *object);
/* Adds a comma and one more member to such an object. The name must need no escapes. */
void blob_add_member(Blob *blob, const char *name, json_t *value);
void blob_free(Blob *blob);

/* These are for a buffer that holds token ids. */
static inline const int32_t *blob_tokens(const Blob *blob) {
    return (const int32_t *)(const void *)blob->data;
}

static inline size_t blob_token_count(const Blob *blob) {
    return blob->length / sizeof(int32_t);
}

/* Returns a JSON string. If the text is not UTF-8, each of its bytes beyond ASCII becomes U+FFFD. */
json_t *lossy_string(const char *text, size_t length);
/* Returns a JSON array with a number for each byte. */
json_t *byte_array(const char *bytes, size_t length);

#endif
