#include "runtime/programs/common/text_file.h"

#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/bytes.h"
#include "runtime/programs/common/console.h"

enum { MAX_TEXT_BYTES = 64 << 20, BLOCK_BYTES = 64 << 10 };

typedef struct {
    const char *path;
    FILE *stream;
    bool converts;
    iconv_t converter;
    char block[BLOCK_BYTES];
    size_t held;     /* bytes of the block that are not part of the text yet */
    size_t consumed; /* bytes of the file before those */
    char *text;
    size_t length;
} TextReader;

static void consume(TextReader *reader, size_t bytes) {
    reader->consumed += bytes;
    reader->held -= bytes;
    memmove(reader->block, reader->block + bytes, reader->held);
}

static int choose_encoding(TextReader *reader) {
    Span head = {reader->block, reader->held};
    const char *encoding = utf16_encoding(head);
    if (encoding) {
        reader->converter = iconv_open("UTF-8", encoding);
        if ((intptr_t)reader->converter == -1)
            return CONSOLE_FAIL("%s: this system cannot convert UTF-16; save the file as UTF-8",
                                reader->path);
        reader->converts = true;
    } else {
        consume(reader, head.length - span_without_bom(head).length);
    }
    return EXIT_DONE;
}

/* A character that the block cuts in two waits for the next block. */
static int convert_block(TextReader *reader, size_t room) {
    char *from = reader->block;
    char *to = reader->text + reader->length;
    size_t left = reader->held;
    bool failed = iconv(reader->converter, &from, &left, &to, &room) == (size_t)-1 &&
                  (errno != EINVAL || feof(reader->stream));
    consume(reader, reader->held - left);
    reader->length = (size_t)(to - reader->text);
    if (failed)
        return CONSOLE_FAIL("%s: not valid UTF-16 at byte %zu; save the file as UTF-8", reader->path,
                            reader->consumed);
    return EXIT_DONE;
}

static int read_block(TextReader *reader) {
    reader->held += fread(reader->block + reader->held, 1, BLOCK_BYTES - reader->held, reader->stream);
    if (ferror(reader->stream))
        return CONSOLE_FAIL("%s: cannot read: %s", reader->path, strerror(errno));
    if (reader->consumed + reader->held >= MAX_TEXT_BYTES)
        return CONSOLE_FAIL("%s: longer than the %d MiB allowed for a text", reader->path,
                            MAX_TEXT_BYTES >> 20);
    if (!reader->text && choose_encoding(reader) != EXIT_DONE)
        return EXIT_FAILED;
    /* Two bytes of UTF-16 become at most three of UTF-8. */
    size_t room = 2 * reader->held;
    char *larger = realloc(reader->text, reader->length + room + 1);
    if (!larger)
        return CONSOLE_FAIL("%s: out of memory", reader->path);
    reader->text = larger;
    int status = EXIT_DONE;
    if (reader->converts) {
        status = convert_block(reader, room);
    } else {
        memcpy(reader->text + reader->length, reader->block, reader->held);
        reader->length += reader->held;
        consume(reader, reader->held);
    }
    reader->text[reader->length] = '\0';
    return status;
}

static int read_stream(FILE *stream, const char *path, TextCheck *check, void *user, char **text,
                       size_t *length) {
    TextReader reader = {.path = path, .stream = stream};
    *text = NULL;
    *length = 0;
    if (!stream)
        return CONSOLE_FAIL("%s: cannot open: %s", path, strerror(errno));
    int status;
    do {
        size_t before = reader.length;
        status = read_block(&reader);
        if (status == EXIT_DONE && check && !feof(reader.stream))
            status = check(user, reader.text + before, reader.length - before);
    } while (status == EXIT_DONE && !feof(reader.stream));
    if (reader.stream != stdin)
        fclose(reader.stream);
    if (reader.converts)
        iconv_close(reader.converter);
    *text = reader.text;
    *length = reader.length;
    return status;
}

int text_file_read_checked(const char *path, TextCheck *check, void *user, char **text, size_t *length) {
    return read_stream(strcmp(path, "-") == 0 ? stdin : fopen(path, "rbe"), path, check, user, text, length);
}

int text_decode(void *bytes, size_t size, char **text, size_t *length) {
    return read_stream(fmemopen(bytes, size, "rb"), "an attached file", NULL, NULL, text, length);
}

int text_file_read(const char *path, char **text, size_t *length) {
    return text_file_read_checked(path, NULL, NULL, text, length);
}
