#include "runtime/programs/serve/api/blob.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* A small buffer counts as part of its connection, so that errors and /health never want for memory. */
enum { LEAST_CAPACITY = 256, FREE_CAPACITY = 1024 };

static atomic_size_t allowance = SIZE_MAX / 2;

static size_t whole_allowance = SIZE_MAX / 2;

void allowance_set(size_t bytes) {
    allowance = bytes;
    whole_allowance = bytes;
}

size_t allowance_total(void) {
    return whole_allowance;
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

static bool grow(Blob *blob, size_t capacity) {
    size_t more = charge_for(capacity) - charge_for(blob->capacity);
    if (!allowance_take(more))
        return false;
    char *data = realloc(blob->data, capacity);
    if (!data) {
        allowance_give_back(more);
        return false;
    }
    blob->data = data;
    blob->capacity = capacity;
    return true;
}

bool blob_reserve(Blob *blob, size_t length) {
    if (!blob->failed && length >= blob->capacity) {
        size_t roomy = blob->capacity + blob->capacity / 4 + LEAST_CAPACITY;
        blob->failed = !grow(blob, length < roomy ? roomy : length + 1);
    }
    return !blob->failed;
}

void blob_add(Blob *blob, const void *data, size_t length) {
    if (!blob_reserve(blob, blob->length + length))
        return;
    if (length > 0)
        memcpy(blob->data + blob->length, data, length);
    blob->length += length;
    blob->data[blob->length] = '\0';
}

void blob_add_text(Blob *blob, const char *text) {
    blob_add(blob, text, strlen(text));
}

void blob_printf(Blob *blob, const char *format, ...) {
    va_list args;
    va_start(args, format);
    size_t length = (size_t)vsnprintf(NULL, 0, format, args);
    va_end(args);
    if (!blob_reserve(blob, blob->length + length))
        return;
    va_start(args, format);
    vsnprintf(blob->data + blob->length, length + 1, format, args);
    va_end(args);
    blob->length += length;
}

static int add_dumped(const char *text, size_t length, void *user) {
    Blob *blob = user;
    blob_add(blob, text, length);
    return blob->failed ? -1 : 0;
}

void blob_add_json(Blob *blob, json_t *value) {
    if (!value || json_dump_callback(value, add_dumped, blob, JSON_COMPACT | JSON_ENCODE_ANY) != 0)
        blob->failed = true;
    json_decref(value);
}

void blob_add_open_object(Blob *blob, json_t *object) {
    blob_add_json(blob, object);
    if (blob->failed)
        return;
    blob->length--;
    blob->data[blob->length] = '\0';
}

void blob_add_member(Blob *blob, const char *name, json_t *value) {
    blob_printf(blob, ",\"%s\":", name);
    blob_add_json(blob, value);
}

void blob_free(Blob *blob) {
    free(blob->data);
    allowance_give_back(charge_for(blob->capacity));
    *blob = (Blob){0};
}

json_t *lossy_string(const char *text, size_t length) {
    json_t *string = json_stringn(length ? text : "", length);
    if (string || length == 0)
        return string;
    static const char replacement[] = "\xef\xbf\xbd";
    char *mended = malloc(strlen(replacement) * length);
    if (!mended)
        return NULL;
    char *end = mended;
    for (size_t i = 0; i < length; i++) {
        bool is_ascii = (text[i] & 0x80) == 0;
        end = is_ascii ? mempcpy(end, text + i, 1) : mempcpy(end, replacement, strlen(replacement));
    }
    string = json_stringn(mended, (size_t)(end - mended));
    free(mended);
    return string;
}

json_t *byte_array(const char *bytes, size_t length) {
    json_t *values = json_array();
    for (size_t i = 0; i < length; i++)
        json_array_append_new(values, json_integer((unsigned char)bytes[i]));
    return values;
}
