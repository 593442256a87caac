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
    NEWEST_VERSION = 2,
    MOST_LAYERS = 1024,
    MOST_EXPERTS = 16384,
    MOST_TOP_K = 256,
    SCORE_UNIT = 1000, /* scores are written in thousandths */
    MOST_SCORE = 1000000000,
    /* The longest line that is accepted follows from these. */
    BYTES_PER_NUMBER = 16,
    SPARE_LINE_BYTES = 1024,
};

#define MOST_EXPERT_BYTES ((uint64_t)1 << 40)

struct TraceReader {
    char *path;
    FILE *file;
    uint64_t version;
    TraceHeader header;
    uint64_t expert_bytes[MOST_LAYERS];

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
    TraceDetail *details;
    float *scores; /* layers x scores_per_layer */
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

/* Replaces the buffered text with the next part of the file. At the end of the file it is left empty. */
static Status refill_text(TraceReader *reader) {
    reader->text_start = 0;
    reader->text_end = 0;
    if (!reader->zstd)
        return read_bytes(reader, reader->text, &reader->text_end);
    ZSTD_outBuffer out = {.dst = reader->text, .size = BUFFER_BYTES};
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
    reader->packed = (ZSTD_inBuffer){.src = reader->packed_bytes, .size = reader->text_end};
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
        if (ended)
            size = (size_t)(newline - start);
        if (memchr(start, '\0', size))
            return FAIL_LINE(reader, "this is binary data; a trace is text, plain or compressed with zstd");
        if (length + size >= reader->line_capacity)
            return FAIL_LINE(reader, "the line is too long for a trace; lines must end with LF or CRLF");
        memcpy(reader->line + length, start, size);
        length += size;
        reader->text_start += ended ? size + 1 : size;
    }
    *found = ended || length > 0;
    while (length > 0 && strchr(" \t\r", reader->line[length - 1]))
        length--;
    reader->line[length] = '\0';
    return STATUS_OK;
}

/* Reads a whole number and moves the cursor past it. A number too large to hold is read only in part, so the
 * caller finds a digit where it expects a separator, and refuses it. */
static bool take_number(const char **cursor, uint64_t *value) {
    const char *start = *cursor;
    *value = 0;
    while (**cursor >= '0' && **cursor <= '9' && *value < UINT64_MAX / 10) {
        *value = *value * 10 + (uint64_t)(**cursor - '0');
        ++*cursor;
    }
    return *cursor != start;
}

/* Moves the cursor past `text`, if that is what stands there. */
static bool take_text(const char **cursor, const char *text) {
    if (strncmp(*cursor, text, strlen(text)) != 0)
        return false;
    *cursor += strlen(text);
    return true;
}

static Status parse_count(const TraceReader *reader, const char *name, uint32_t most, uint32_t *count) {
    const char *field = strstr(reader->line, name);
    if (!field)
        return FAIL_LINE(reader, "the header lacks%sN", name);
    const char *cursor = field + strlen(name);
    uint64_t value;
    if (!take_number(&cursor, &value) || (*cursor && *cursor != ' ') || value < 1 || value > most)
        return FAIL_LINE(reader, "'%.*s' must be a whole number from 1 to %u", (int)strcspn(field + 1, " "),
                         field + 1, most);
    *count = (uint32_t)value;
    return STATUS_OK;
}

/* The field is optional. It gives one size for all layers, or one for each. */
static Status parse_expert_bytes(TraceReader *reader) {
    static const char NAME[] = " expert_bytes=";
    const char *cursor = strstr(reader->line, NAME);
    if (!cursor)
        return STATUS_OK;
    cursor += strlen(NAME);
    uint32_t layers = reader->header.layers;
    uint32_t count = 0;
    bool valid;
    do {
        uint64_t bytes = 0;
        valid = count < layers && take_number(&cursor, &bytes) && bytes > 0 && bytes <= MOST_EXPERT_BYTES;
        if (valid)
            reader->expert_bytes[count++] = bytes;
    } while (valid && take_text(&cursor, ","));
    if (!valid || (*cursor && *cursor != ' ') || (count != 1 && count != layers))
        return FAIL_LINE(
            reader, "expert_bytes must be one size from 1 to 2^40, or one for each of the %u layers", layers);
    for (uint32_t layer = count; layer < layers; layer++)
        reader->expert_bytes[layer] = reader->expert_bytes[0];
    return STATUS_OK;
}

static Status parse_header(TraceReader *reader) {
    static const char BOM[] = "\xef\xbb\xbf";
    static const char MARK[] = "# offload-trace ";
    static const char MODEL[] = " model=";
    const char *cursor = reader->line;
    if (strncmp(cursor, BOM, strlen(BOM)) == 0)
        cursor += strlen(BOM);
    bool marked = strncmp(cursor, MARK, strlen(MARK)) == 0;
    if (marked)
        cursor += strlen(MARK);
    if (!marked || !take_number(&cursor, &reader->version))
        return FAIL_LINE(reader, "a trace starts with '%s2 model=NAME layers=L experts=E top_k=K'", MARK);
    if (reader->version < 1 || reader->version > NEWEST_VERSION)
        return at_line(reader,
                       FAIL(STATUS_UNSUPPORTED,
                            "this is a version %" PRIu64 " trace; this offload reads versions 1 and 2",
                            reader->version));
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
    size_t length = end ? (size_t)(end - model) : strcspn(model, " ");
    snprintf(header->model, sizeof header->model, "%.*s", (int)length, model);
    return reader->version == 1 ? STATUS_OK : parse_expert_bytes(reader);
}

static Status reserve_line(TraceReader *reader, size_t capacity) {
    free(reader->line);
    reader->line = malloc(capacity);
    reader->line_capacity = capacity;
    return reader->line ? STATUS_OK : FAIL_NO_MEMORY();
}

static size_t scores_per_layer(const TraceHeader *header) {
    return header->top_k + TRACE_MOST_EXTRAS;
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
    TRY(reserve_line(reader, SPARE_LINE_BYTES + MOST_LAYERS * BYTES_PER_NUMBER));
    TRY(read_line(reader, &found));
    TRY(parse_header(reader));

    const TraceHeader *header = &reader->header;
    /* A layer has an id and a score for each ranked expert, and its guesses. */
    size_t numbers = header->layers * (2 * scores_per_layer(header) + TRACE_MOST_EXTRAS);
    TRY(reserve_line(reader, SPARE_LINE_BYTES + numbers * BYTES_PER_NUMBER));
    reader->routes = calloc((size_t)header->layers * header->top_k, sizeof *reader->routes);
    reader->details = calloc(header->layers, sizeof *reader->details);
    reader->scores = calloc(header->layers * scores_per_layer(header), sizeof *reader->scores);
    return reader->routes && reader->details && reader->scores ? STATUS_OK : FAIL_NO_MEMORY();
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

uint64_t trace_expert_bytes(const TraceReader *reader, uint32_t layer) {
    return reader->expert_bytes[layer];
}

/* Reads one item of a layer's lists: a number from 0 to `most`. `what` names it in the message. */
static Status parse_item(const TraceReader *reader, const char **cursor, uint32_t layer, const char *what,
                         uint32_t most, uint64_t *value) {
    enum { MOST_QUOTED = 24 };
    const char *separators = reader->version == 1 ? ",\t" : ",\t;";
    const char *start = *cursor;
    if (take_number(cursor, value) && (!**cursor || strchr(separators, **cursor)) && *value <= most)
        return STATUS_OK;
    size_t length = strcspn(start, separators);
    return FAIL_LINE(reader, "layer %u: '%.*s' is not %s from 0 to %u", layer,
                     length < MOST_QUOTED ? (int)length : MOST_QUOTED, start, what, most);
}

/* Reads expert ids joined by commas. It counts all of them, but stores no more than `room`. */
static Status parse_ids(const TraceReader *reader, const char **cursor, uint32_t layer, uint16_t *ids,
                        uint32_t room, uint32_t *count) {
    *count = 0;
    do {
        uint64_t id;
        TRY(parse_item(reader, cursor, layer, "an expert id", reader->header.experts - 1, &id));
        if (*count < room)
            ids[*count] = (uint16_t)id;
        ++*count;
    } while (take_text(cursor, ","));
    return STATUS_OK;
}

static Status parse_scores(TraceReader *reader, const char **cursor, uint32_t layer) {
    TraceDetail *detail = &reader->details[layer];
    float *scores = reader->scores + layer * scores_per_layer(&reader->header);
    uint32_t expected = reader->header.top_k + detail->runner_up_count;
    uint32_t count = 0;
    do {
        uint64_t score;
        TRY(parse_item(reader, cursor, layer, "a score", MOST_SCORE, &score));
        if (count < expected)
            scores[count] = (float)score / SCORE_UNIT;
        count++;
    } while (take_text(cursor, ","));
    if (count != expected)
        return FAIL_LINE(reader, "layer %u has %u scores for %u experts and runners-up", layer, count,
                         expected);
    detail->scores = scores;
    return STATUS_OK;
}

/* Reads the optional lists that follow a layer's chosen experts. */
static Status parse_detail(TraceReader *reader, const char **cursor, uint32_t layer) {
    TraceDetail *detail = &reader->details[layer];
    detail->scores = NULL;
    detail->runner_up_count = 0;
    detail->guess_count = 0;
    if (**cursor != ';')
        return STATUS_OK;
    if (take_text(cursor, ";r="))
        TRY(parse_ids(reader, cursor, layer, detail->runners_up, TRACE_MOST_EXTRAS,
                      &detail->runner_up_count));
    if (detail->runner_up_count > TRACE_MOST_EXTRAS)
        return FAIL_LINE(reader, "layer %u has more than %d runners-up", layer, TRACE_MOST_EXTRAS);
    if (take_text(cursor, ";s="))
        TRY(parse_scores(reader, cursor, layer));
    else if (detail->runner_up_count > 0)
        return FAIL_LINE(reader, "layer %u has runners-up, but ';s=' and the scores do not follow", layer);
    if (take_text(cursor, ";g="))
        TRY(parse_ids(reader, cursor, layer, detail->guesses, TRACE_MOST_EXTRAS, &detail->guess_count));
    if (detail->guess_count > TRACE_MOST_EXTRAS)
        return FAIL_LINE(reader, "layer %u has more than %d guesses", layer, TRACE_MOST_EXTRAS);
    if (**cursor == ';')
        return FAIL_LINE(
            reader, "layer %u: only ';r=', ';s=' and ';g=' may follow the experts, in that order", layer);
    return STATUS_OK;
}

/* The cursor starts on the layer's tab and ends on the next one, or at the end of the line. */
static Status parse_layer(TraceReader *reader, const char **cursor, uint32_t layer) {
    uint32_t top_k = reader->header.top_k;
    uint32_t count;
    ++*cursor;
    TRY(parse_ids(reader, cursor, layer, reader->routes + (size_t)layer * top_k, top_k, &count));
    if (count != top_k)
        return FAIL_LINE(reader, "layer %u has %u expert ids, but the header says top_k=%u", layer, count,
                         top_k);
    return parse_detail(reader, cursor, layer);
}

static Status parse_token(TraceReader *reader) {
    const char *line = reader->line;
    if ((line[0] != 'p' && line[0] != 'd') || line[1] != '\t')
        return FAIL_LINE(reader, "a token's line starts with 'p' or 'd' and a tab");
    uint32_t layers = 0;
    for (const char *cursor = line; *cursor; cursor++)
        if (*cursor == '\t')
            layers++;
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
                          .details = reader->details,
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
    free(reader->details);
    free(reader->scores);
    free(reader);
}
