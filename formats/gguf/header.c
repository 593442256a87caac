#include "formats/gguf/header.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats/gguf/gguf.h"
#include "io/base/basics.h"

enum {
    WINDOW_BYTES = 1 << 20, /* the header is read in pieces of this size, since its length is not stated */
    MAX_STRING_BYTES = 64 << 20, /* some files embed a whole tokenizer.json */
    MAX_NAME_BYTES = 1024,
    MAX_VALUES = 4 << 20, /* four arrays for the largest vocabulary take about a million */
    MAX_TENSORS = 1 << 20,
    MAX_NESTING = 4,
    LEAST_TENSOR_BYTES = 24, /* the entry of a tensor with no name and no dimensions */
    DEFAULT_ALIGNMENT = 32,
};

/* The types of metadata values, in the order of their numbers in the file. */
typedef enum {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    BOOL,
    STRING,
    ARRAY,
    U64,
    I64,
    F64,
    VALUE_KINDS
} GgufValueKind;

/* The bytes of a value of each kind. A string or an array has at least this many. */
static const uint8_t value_bytes[VALUE_KINDS] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

static const char *const tensor_types[] = {
    [0] = "F32",     [1] = "F16",    [2] = "Q4_0",     [3] = "Q4_1",    [6] = "Q5_0",     [7] = "Q5_1",
    [8] = "Q8_0",    [9] = "Q8_1",   [10] = "Q2_K",    [11] = "Q3_K",   [12] = "Q4_K",    [13] = "Q5_K",
    [14] = "Q6_K",   [15] = "Q8_K",  [16] = "IQ2_XXS", [17] = "IQ2_XS", [18] = "IQ3_XXS", [19] = "IQ1_S",
    [20] = "IQ4_NL", [21] = "IQ3_S", [22] = "IQ2_S",   [23] = "IQ4_XS", [24] = "I8",      [25] = "I16",
    [26] = "I32",    [27] = "I64",   [28] = "F64",     [29] = "IQ1_M",  [30] = "BF16",    [34] = "TQ1_0",
    [35] = "TQ2_0",  [39] = "MXFP4", [40] = "NVFP4",   [41] = "Q1_0",   [42] = "Q2_0",    [43] = "F8_E4M3",
};

typedef struct {
    File *file;
    uint64_t at;                       /* the offset of the next byte to read */
    uint64_t window_start, window_end; /* the part of the file that `window` holds */
    uint8_t *window;
    char *text; /* the last string read */
    size_t text_capacity;
    uint64_t values_left;
} HeaderReader;

static Status fail_damaged(const HeaderReader *reader, const char *what) {
    return FAIL(STATUS_DAMAGED,
                "%s: the GGUF header is damaged near byte %" PRIu64 ": %s; fetch the file again",
                reader->file->path, reader->at, what);
}

/* Refuses a count before anything is allocated for it. */
static Status check_count(const HeaderReader *reader, uint64_t count, uint64_t bytes_each, uint64_t limit) {
    if (count > limit)
        return fail_damaged(reader, "a count or length is impossibly large");
    if (count * bytes_each > reader->file->size - reader->at)
        return file_fail_truncated(reader->file, reader->at + count * bytes_each);
    return STATUS_OK;
}

static Status read_bytes(HeaderReader *reader, void *data, size_t size) {
    TRY(check_count(reader, size, 1, MAX_STRING_BYTES));
    for (size_t done = 0; done < size;) {
        if (reader->at == reader->window_end) {
            size_t length = min_u64(WINDOW_BYTES, reader->file->size - reader->at);
            TRY(file_read(reader->file, reader->at, reader->window, length));
            reader->window_start = reader->at;
            reader->window_end = reader->at + length;
        }
        size_t piece = min_u64(size - done, reader->window_end - reader->at);
        memcpy((char *)data + done, reader->window + (reader->at - reader->window_start), piece);
        reader->at += piece;
        done += piece;
    }
    return STATUS_OK;
}

static Status read_unsigned(HeaderReader *reader, size_t bytes, uint64_t *value) {
    *value = 0;
    return read_bytes(reader, value, bytes);
}

static Status read_string(HeaderReader *reader, uint64_t limit, uint64_t *length) {
    TRY(read_unsigned(reader, 8, length));
    TRY(check_count(reader, *length, 1, limit));
    if (*length >= reader->text_capacity) {
        char *text = realloc(reader->text, *length + 1);
        if (!text)
            return FAIL_NO_MEMORY();
        reader->text = text;
        reader->text_capacity = *length + 1;
    }
    reader->text[*length] = '\0';
    return read_bytes(reader, reader->text, *length);
}

static Status read_kind(HeaderReader *reader, GgufValueKind *kind) {
    uint64_t number;
    TRY(read_unsigned(reader, 4, &number));
    if (number >= VALUE_KINDS)
        return fail_damaged(reader, "a value has an unknown type");
    *kind = (GgufValueKind)number;
    return STATUS_OK;
}

/* Converts a number or a flag. JSON has no infinities or NaNs, so those become null. */
static json_t *number_value(GgufValueKind kind, uint64_t bits) {
    float single;
    double real;
    switch (kind) {
    case I8: return json_integer((int8_t)bits);
    case I16: return json_integer((int16_t)bits);
    case I32: return json_integer((int32_t)bits);
    case BOOL: return json_boolean(bits);
    case F32:
        memcpy(&single, &bits, sizeof single);
        real = single;
        break;
    case F64: memcpy(&real, &bits, sizeof real); break;
    default: return json_integer((json_int_t)bits);
    }
    return isfinite(real) ? json_real(real) : json_null();
}

/* On failure *value may hold part of an array, which the caller releases. */
static Status read_value(HeaderReader *reader, GgufValueKind kind, unsigned depth, json_t **value) {
    uint64_t number;
    *value = NULL;
    if (reader->values_left == 0 || depth > MAX_NESTING)
        return fail_damaged(reader, "it has too many values");
    reader->values_left--;
    if (kind == STRING) {
        TRY(read_string(reader, MAX_STRING_BYTES, &number));
        *value = json_stringn_nocheck(reader->text, number);
    } else if (kind != ARRAY) {
        TRY(read_unsigned(reader, value_bytes[kind], &number));
        *value = number_value(kind, number);
    } else {
        TRY(read_kind(reader, &kind));
        TRY(read_unsigned(reader, 8, &number));
        TRY(check_count(reader, number, value_bytes[kind], MAX_VALUES));
        *value = json_array();
        for (uint64_t i = 0; *value && i < number; i++) {
            json_t *element;
            Status status = read_value(reader, kind, depth + 1, &element);
            if (json_array_append_new(*value, element) != 0 && status == STATUS_OK)
                status = FAIL_NO_MEMORY();
            TRY(status);
        }
    }
    return *value ? STATUS_OK : FAIL_NO_MEMORY();
}

static Status read_entry(HeaderReader *reader, json_t *metadata) {
    char key[MAX_NAME_BYTES + 1];
    uint64_t length;
    GgufValueKind kind;
    json_t *value;
    TRY(read_string(reader, MAX_NAME_BYTES, &length));
    memcpy(key, reader->text, length + 1);
    if (json_object_get(metadata, key))
        return fail_damaged(reader, "a key appears twice");
    TRY(read_kind(reader, &kind));
    Status status = read_value(reader, kind, 0, &value);
    if (json_object_set_new_nocheck(metadata, key, value) != 0 && status == STATUS_OK)
        status = FAIL_NO_MEMORY();
    return status;
}

/* Reads one entry of the list of tensors. The name is borrowed from the reader, and its offset counts from
 * the start of the data. */
static Status read_tensor(HeaderReader *reader, Tensor *tensor) {
    uint64_t number;
    TRY(read_string(reader, MAX_NAME_BYTES, &number));
    TRY(read_unsigned(reader, 4, &number));
    if (number > MAX_TENSOR_RANK)
        return fail_damaged(reader, "a tensor has too many dimensions");
    *tensor = (Tensor){.name = reader->text, .rank = (uint32_t)number, .data.file = reader->file};
    /* GGUF lists the innermost dimension first. */
    for (uint32_t i = tensor->rank; i > 0; i--)
        TRY(read_unsigned(reader, 8, &tensor->shape[i - 1]));
    TRY(read_unsigned(reader, 4, &number));
    if (number < COUNT_OF(tensor_types) && tensor_types[number])
        snprintf(tensor->type, sizeof tensor->type, "%s", tensor_types[number]);
    else
        snprintf(tensor->type, sizeof tensor->type, "#%" PRIu32, (uint32_t)number);
    if (!tensor_bytes(tensor, &tensor->data.length))
        return FAIL(STATUS_DAMAGED, "%s: the shape of the tensor %s is impossible for its type %s",
                    reader->file->path, tensor->name, tensor->type);
    return read_unsigned(reader, 8, &tensor->data.offset);
}

static Status read_tensors(HeaderReader *reader, uint64_t count, const json_t *metadata,
                           ModelSource *source) {
    const json_t *stated = json_object_get(metadata, "general.alignment");
    json_int_t alignment = stated ? json_integer_value(stated) : DEFAULT_ALIGNMENT;
    if (alignment < 1 || alignment > (json_int_t)GIB)
        return fail_damaged(reader, "general.alignment is out of range");
    TRY(check_count(reader, count, LEAST_TENSOR_BYTES, MAX_TENSORS));

    /* The data starts after the list, so the list is read twice: first to find its end. */
    Tensor tensor;
    uint64_t list_start = reader->at;
    for (uint64_t i = 0; i < count; i++)
        TRY(read_tensor(reader, &tensor));
    uint64_t data_start = round_up(reader->at, (uint64_t)alignment);
    reader->at = list_start;
    /* If the window has moved past the list's start, this makes the next read fill it again. */
    if (list_start < reader->window_start)
        reader->window_end = list_start;
    for (uint64_t i = 0; i < count; i++) {
        TRY(read_tensor(reader, &tensor));
        if (tensor.data.offset % (uint64_t)alignment != 0 || tensor.data.offset > INT64_MAX)
            return fail_damaged(reader, "a tensor's offset is impossible");
        tensor.data.offset += data_start;
        TRY(source_add_tensor(source, &tensor));
    }
    return STATUS_OK;
}

static Status read_version(HeaderReader *reader) {
    char magic[4] = "";
    uint64_t version;
    if (reader->file->size >= sizeof magic)
        TRY(read_bytes(reader, magic, sizeof magic));
    if (memcmp(magic, GGUF_MAGIC, sizeof magic) != 0)
        return source_fail_wrong_kind(reader->file, "a GGUF file");
    TRY(read_unsigned(reader, 4, &version));
    /* In the other byte order, a small version has only its highest byte set. */
    if (version != 0 && version % (1 << 24) == 0)
        return FAIL(STATUS_UNSUPPORTED, "%s: a big-endian GGUF is not supported; use the little-endian file",
                    reader->file->path);
    if (version != 2 && version != 3)
        return FAIL(STATUS_UNSUPPORTED,
                    "%s: GGUF version %" PRIu64 " is not supported, only versions 2 and 3",
                    reader->file->path, version);
    return STATUS_OK;
}

static Status read_header(HeaderReader *reader, ModelSource *source, json_t *metadata) {
    uint64_t tensors;
    uint64_t entries;
    TRY(read_version(reader));
    TRY(read_unsigned(reader, 8, &tensors));
    TRY(read_unsigned(reader, 8, &entries));
    TRY(check_count(reader, entries, 1, MAX_VALUES));
    for (uint64_t i = 0; i < entries; i++)
        TRY(read_entry(reader, metadata));
    return source ? read_tensors(reader, tensors, metadata, source) : STATUS_OK;
}

Status gguf_read_header(File *file, ModelSource *source, json_t **metadata) {
    HeaderReader reader = {.file = file, .window = malloc(WINDOW_BYTES), .values_left = MAX_VALUES};
    *metadata = json_object();
    Status status = reader.window && *metadata ? read_header(&reader, source, *metadata) : FAIL_NO_MEMORY();
    free(reader.window);
    free(reader.text);
    if (status != STATUS_OK) {
        json_decref(*metadata);
        *metadata = NULL;
    }
    return status;
}
