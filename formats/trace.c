#include "formats/trace.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#include "io/base/bytes.h"

enum {
    BUFFER_BYTES = 1 << 16,
    HEADER_BYTES = 1024,
    MOST_LAYERS = 1024,
    MOST_EXPERTS = 16384,
    MOST_TOP_K = 256,
    BYTES_PER_ID = 8, /* five digits and a separator, with room to spare */
};

struct TraceReader {
    char *path;
    FILE *file;
    TraceHeader header;

    ZSTD_DStream *zstd; /* NULL for plain text */
    ZSTD_inBuffer packed;
    bool inside_frame;
    char packed_bytes[BUFFER_BYTES];

    size_t text_start, text_end;
    char text[BUFFER_BYTES];

    uint64_t line_number;
    char *line;
    size_t line_capacity;

    bool inside_conversation;
    uint16_t *routes;
    bool *chosen; /* for each expert; all false between layers */
};

static Status at_line(const TraceReader *reader, Status status) {
    error_prefix("%s: line %" PRIu64, reader->path, reader->line_number);
    return status;
}

#define FAIL_LINE(reader, ...) at_line((reader), FAIL(STATUS_DAMAGED, __VA_ARGS__))

static Status read_bytes(TraceReader *reader, char *buffer, size_t *size) {
    *size = fread(buffer, 1, BUFFER_BYTES, reader->file);
    return ferror(reader->file) ? FAIL_SYSTEM(errno, "cannot read %s", reader->path) : STATUS_OK;
}

/* Leaves the text empty at the end of the file. */
static Status refill_text(TraceReader *reader) {
    reader->text_start = reader->text_end = 0;
    if (!reader->zstd)
        return read_bytes(reader, reader->text, &reader->text_end);
    ZSTD_outBuffer out = {reader->text, BUFFER_BYTES, 0};
    while (out.pos == 0) {
        if (reader->packed.pos == reader->packed.size) {
            reader->packed.pos = 0;
            TRY(read_bytes(reader, reader->packed_bytes, &reader->packed.size));
        }
        bool drained = reader->packed.size == 0;
        if (drained && !reader->inside_frame)
            break;
        size_t result = ZSTD_decompressStream(reader->zstd, &out, &reader->packed);
        if (ZSTD_isError(result))
            return FAIL_LINE(reader, "the zstd data is damaged (%s); copy the trace again",
                             ZSTD_getErrorName(result));
        reader->inside_frame = result != 0;
        if (drained && out.pos == 0 && reader->inside_frame)
            return FAIL_LINE(reader, "the zstd data ends early; copy the trace again");
    }
    reader->text_end = out.pos;
    return STATUS_OK;
}

static Status detect_compression(TraceReader *reader) {
    TRY(refill_text(reader));
    const unsigned char *start = (const unsigned char *)reader->text;
    if (reader->text_end < 4)
        return STATUS_OK;
    uint32_t magic = start[0] | start[1] << 8 | start[2] << 16 | (uint32_t)start[3] << 24;
    if (utf16_encoding((Span){reader->text, sizeof magic}))
        return FAIL(STATUS_DAMAGED, "%s: line 1: the text is UTF-16; save it as UTF-8", reader->path);
    if (magic != ZSTD_MAGICNUMBER && (magic & ZSTD_MAGIC_SKIPPABLE_MASK) != ZSTD_MAGIC_SKIPPABLE_START)
        return STATUS_OK;
    memcpy(reader->packed_bytes, reader->text, reader->text_end);
    reader->packed = (ZSTD_inBuffer){reader->packed_bytes, reader->text_end, 0};
    reader->text_end = 0;
    reader->zstd = ZSTD_createDStream();
    return reader->zstd ? STATUS_OK : FAIL_NO_MEMORY();
}

/* Reads a line without its ending and trailing white space. */
static Status read_line(TraceReader *reader, bool *found) {
    size_t length = 0;
    bool ended = false;
    reader->line_number++;
    while (!ended) {
        if (reader->text_start == reader->text_end)
            TRY(refill_text(reader));
        const char *start = reader->text + reader->text_start;
        size_t size = reader->text_end - reader->text_start;
        if (size == 0)
            break;
        const char *newline = memchr(start, '\n', size);
        ended = newline != NULL;
        size = ended ? (size_t)(newline - start) : size;
        if (memchr(start, '\0', size))
            return FAIL_LINE(reader, "this is binary data; a trace is text, plain or compressed with zstd");
        if (length + size >= reader->line_capacity)
            return FAIL_LINE(reader, "the line is too long for a trace; lines must end with LF or CRLF");
        memcpy(reader->line + length, start, size);
        length += size;
        reader->text_start += size + ended;
    }
    *found = ended || length > 0;
    while (length > 0 && strchr(" \t\r", reader->line[length - 1]))
        length--;
    reader->line[length] = '\0';
    return STATUS_OK;
}

/* Stops before the value can overflow, which leaves a digit for the caller to stumble on. */
static bool take_number(const char **cursor, uint32_t *value) {
    const char *start = *cursor;
    for (*value = 0; **cursor >= '0' && **cursor <= '9' && *value < UINT32_MAX / 10; ++*cursor)
        *value = *value * 10 + (uint32_t)(**cursor - '0');
    return *cursor != start;
}

static Status parse_count(const TraceReader *reader, const char *name, uint32_t most, uint32_t *value) {
    const char *field = strstr(reader->line, name);
    if (!field)
        return FAIL_LINE(reader, "the header lacks%sN", name);
    const char *cursor = field + strlen(name);
    if (!take_number(&cursor, value) || (*cursor && *cursor != ' ') || *value < 1 || *value > most)
        return FAIL_LINE(reader, "'%.*s' must be a whole number from 1 to %u", (int)strcspn(field + 1, " "),
                         field + 1, most);
    return STATUS_OK;
}

static Status parse_header(TraceReader *reader) {
    static const char BOM[] = "\xef\xbb\xbf", MARK[] = "# offload-trace ", MODEL[] = " model=";
    const char *cursor = reader->line;
    if (strncmp(cursor, BOM, strlen(BOM)) == 0)
        cursor += strlen(BOM);
    uint32_t version;
    bool marked = strncmp(cursor, MARK, strlen(MARK)) == 0;
    cursor += marked ? strlen(MARK) : 0;
    if (!marked || !take_number(&cursor, &version))
        return FAIL_LINE(reader, "a trace starts with '%s1 model=NAME layers=L experts=E top_k=K'", MARK);
    if (version != 1)
        return at_line(reader, FAIL(STATUS_UNSUPPORTED,
                                    "this is a version %u trace; this offload reads version 1", version));
    if (strchr(cursor, '\r'))
        return FAIL_LINE(reader, "lines must end with LF or CRLF, not with CR alone");

    TraceHeader *header = &reader->header;
    TRY(parse_count(reader, " layers=", MOST_LAYERS, &header->layers));
    TRY(parse_count(reader, " experts=", MOST_EXPERTS, &header->experts));
    TRY(parse_count(reader, " top_k=", header->experts < MOST_TOP_K ? header->experts : MOST_TOP_K,
                    &header->top_k));
    const char *model = strstr(cursor, MODEL);
    if (!model)
        return FAIL_LINE(reader, "the header lacks%sNAME", MODEL);
    model += strlen(MODEL);
    const char *end = strstr(model, " layers="); /* a name may hold spaces */
    snprintf(header->model, sizeof header->model, "%.*s",
             (int)(end ? (size_t)(end - model) : strcspn(model, " ")), model);
    return STATUS_OK;
}

static Status reserve_line(TraceReader *reader, size_t capacity) {
    free(reader->line);
    reader->line = malloc(capacity);
    reader->line_capacity = capacity;
    return reader->line ? STATUS_OK : FAIL_NO_MEMORY();
}

static Status start_reading(TraceReader *reader, const char *path) {
    reader->path = strdup(path);
    if (!reader->path)
        return FAIL_NO_MEMORY();
    reader->file = fopen(path, "rbe");
    if (!reader->file) {
        int number = errno;
        error_set_system(number, "cannot open %s", path);
        return number == ENOENT ? STATUS_NOT_FOUND : STATUS_IO;
    }
    bool found;
    TRY(detect_compression(reader));
    TRY(reserve_line(reader, HEADER_BYTES));
    TRY(read_line(reader, &found));
    TRY(parse_header(reader));

    size_t ids = (size_t)reader->header.layers * reader->header.top_k;
    TRY(reserve_line(reader, HEADER_BYTES + ids * BYTES_PER_ID));
    reader->routes = calloc(ids, sizeof *reader->routes);
    reader->chosen = calloc(reader->header.experts, sizeof *reader->chosen);
    return reader->routes && reader->chosen ? STATUS_OK : FAIL_NO_MEMORY();
}

Status trace_open(const char *path, TraceReader **reader) {
    *reader = calloc(1, sizeof **reader);
    if (!*reader)
        return FAIL_NO_MEMORY();
    Status status = start_reading(*reader, path);
    if (status != STATUS_OK) {
        trace_close(*reader);
        *reader = NULL;
    }
    return status;
}

const TraceHeader *trace_header(const TraceReader *reader) {
    return &reader->header;
}

/* The cursor starts on the layer's tab and ends on the next one, or at the end of the line. */
static Status parse_layer(TraceReader *reader, const char **cursor, uint32_t layer) {
    const TraceHeader *header = &reader->header;
    uint16_t *routes = reader->routes + (size_t)layer * header->top_k;
    uint32_t count = 0;
    do {
        const char *start = ++*cursor;
        uint32_t id;
        if (!take_number(cursor, &id) || (**cursor && **cursor != ',' && **cursor != '\t') ||
            id >= header->experts) {
            size_t length = strcspn(start, ",\t");
            return FAIL_LINE(reader, "layer %u: '%.*s' is not an expert id from 0 to %u", layer,
                             length < 24 ? (int)length : 24, start, header->experts - 1);
        }
        if (reader->chosen[id])
            return FAIL_LINE(reader, "layer %u names expert %u twice", layer, id);
        if (count < header->top_k) {
            reader->chosen[id] = true;
            routes[count] = (uint16_t)id;
        }
        count++;
    } while (**cursor == ',');
    if (count != header->top_k)
        return FAIL_LINE(reader, "layer %u has %u expert ids, but the header says top_k=%u", layer, count,
                         header->top_k);
    for (uint32_t rank = 0; rank < count; rank++)
        reader->chosen[routes[rank]] = false;
    return STATUS_OK;
}

static Status parse_token(TraceReader *reader) {
    const char *line = reader->line;
    if ((line[0] != 'p' && line[0] != 'd') || line[1] != '\t')
        return FAIL_LINE(reader, "a token's line starts with 'p' or 'd' and a tab");
    uint32_t layers = 0;
    for (const char *cursor = line; *cursor; cursor++)
        layers += *cursor == '\t';
    if (layers != reader->header.layers)
        return FAIL_LINE(reader, "the token has %u layers, but the header says layers=%u", layers,
                         reader->header.layers);
    const char *cursor = line + 1;
    for (uint32_t layer = 0; layer < layers; layer++)
        TRY(parse_layer(reader, &cursor, layer));
    return STATUS_OK;
}

Status trace_next(TraceReader *reader, TraceToken *token) {
    *token = (TraceToken){0};
    for (;;) {
        bool found;
        TRY(read_line(reader, &found));
        if (!found)
            return STATUS_OK;
        if (reader->line[0])
            break;
        reader->inside_conversation = false;
    }
    TRY(parse_token(reader));
    *token = (TraceToken){.routes = reader->routes,
                          .prompt = reader->line[0] == 'p',
                          .starts_conversation = !reader->inside_conversation};
    reader->inside_conversation = true;
    return STATUS_OK;
}

void trace_close(TraceReader *reader) {
    if (!reader)
        return;
    if (reader->file)
        fclose(reader->file);
    ZSTD_freeDStream(reader->zstd);
    free(reader->path);
    free(reader->line);
    free(reader->routes);
    free(reader->chosen);
    free(reader);
}
