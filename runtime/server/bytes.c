#include "runtime/server/bytes.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* A small buffer counts as part of its connection, so that errors and /health never want for memory. */
enum { LEAST_CAPACITY = 256, FREE_CAPACITY = 1024 };

static atomic_size_t allowance = SIZE_MAX / 2;

void allowance_set(size_t bytes) {
    allowance = bytes;
}

bool allowance_take(size_t bytes) {
    for (size_t left = allowance; left >= bytes;)
        if (atomic_compare_exchange_weak(&allowance, &left, left - bytes))
            return true;
    return false;
}

void allowance_give_back(size_t bytes) {
    allowance += bytes;
}

static size_t charge_for(size_t capacity) {
    return capacity > FREE_CAPACITY ? capacity : 0;
}

static bool grow(Bytes *bytes, size_t capacity) {
    size_t more = charge_for(capacity) - charge_for(bytes->capacity);
    if (!allowance_take(more))
        return false;
    char *data = realloc(bytes->data, capacity);
    if (!data) {
        allowance_give_back(more);
        return false;
    }
    bytes->data = data;
    bytes->capacity = capacity;
    return true;
}

bool bytes_reserve(Bytes *bytes, size_t length) {
    if (!bytes->failed && length >= bytes->capacity) {
        size_t roomy = bytes->capacity + bytes->capacity / 4 + LEAST_CAPACITY;
        bytes->failed = !grow(bytes, length < roomy ? roomy : length + 1);
    }
    return !bytes->failed;
}

void bytes_add(Bytes *bytes, const void *data, size_t length) {
    if (!bytes_reserve(bytes, bytes->length + length))
        return;
    if (length > 0)
        memcpy(bytes->data + bytes->length, data, length);
    bytes->length += length;
    bytes->data[bytes->length] = '\0';
}

void bytes_add_text(Bytes *bytes, const char *text) {
    bytes_add(bytes, text, strlen(text));
}

void bytes_printf(Bytes *bytes, const char *format, ...) {
    va_list args;
    va_start(args, format);
    size_t length = (size_t)vsnprintf(NULL, 0, format, args);
    va_end(args);
    if (!bytes_reserve(bytes, bytes->length + length))
        return;
    va_start(args, format);
    vsnprintf(bytes->data + bytes->length, length + 1, format, args);
    va_end(args);
    bytes->length += length;
}

static int add_dumped(const char *text, size_t length, void *user) {
    Bytes *bytes = user;
    bytes_add(bytes, text, length);
    return bytes->failed ? -1 : 0;
}

void bytes_add_json(Bytes *bytes, json_t *value) {
    if (!value || json_dump_callback(value, add_dumped, bytes, JSON_COMPACT | JSON_ENCODE_ANY) != 0)
        bytes->failed = true;
    json_decref(value);
}

void bytes_add_open_object(Bytes *bytes, json_t *object) {
    bytes_add_json(bytes, object);
    if (!bytes->failed)
        bytes->data[--bytes->length] = '\0';
}

void bytes_free(Bytes *bytes) {
    free(bytes->data);
    allowance_give_back(charge_for(bytes->capacity));
    *bytes = (Bytes){0};
}

json_t *lossy_string(const char *text, size_t length) {
    json_t *string = json_stringn(length ? text : "", length);
    if (string || length == 0)
        return string;
    char *mended = malloc(3 * length), *end = mended;
    for (size_t i = 0; mended && i < length; i++)
        end = text[i] & 0x80 ? mempcpy(end, "\xef\xbf\xbd", 3) : mempcpy(end, text + i, 1);
    string = mended ? json_stringn(mended, (size_t)(end - mended)) : NULL;
    free(mended);
    return string;
}
