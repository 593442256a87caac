#include "runtime/cli/text_file.h"

#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/cli/console.h"

enum { MAX_TEXT_BYTES = 64 << 20, SNIFFED_BYTES = 512 };

static int read_stream(FILE *stream, const char *path, char **text, size_t *length) {
    for (size_t capacity = 1 << 16;; capacity *= 2) {
        char *larger = realloc(*text, capacity + 1);
        if (!larger)
            return CONSOLE_FAIL("%s: out of memory", path);
        *text = larger;
        *length += fread(larger + *length, 1, capacity - *length, stream);
        larger[*length] = '\0';
        if (ferror(stream))
            return CONSOLE_FAIL("%s: cannot read: %s", path, strerror(errno));
        if (*length < capacity)
            return EXIT_DONE;
        if (capacity >= MAX_TEXT_BYTES)
            return CONSOLE_FAIL("%s: longer than the %d MiB allowed for a text", path, MAX_TEXT_BYTES >> 20);
    }
}

/* Without a BOM, UTF-16 shows as zeros in every other byte, which no text in UTF-8 has. */
static const char *utf16_encoding(const char *text, size_t length) {
    if (length >= 2 && (memcmp(text, "\xFF\xFE", 2) == 0 || memcmp(text, "\xFE\xFF", 2) == 0))
        return "UTF-16";
    size_t zeros[2] = {0, 0}, sniffed = length < SNIFFED_BYTES ? length : SNIFFED_BYTES;
    for (size_t i = 0; i < sniffed; i++)
        zeros[i % 2] += text[i] == '\0';
    if (length % 2 != 0 || zeros[0] + zeros[1] <= sniffed / 4)
        return NULL;
    return zeros[1] > 4 * zeros[0] ? "UTF-16LE" : zeros[0] > 4 * zeros[1] ? "UTF-16BE" : NULL;
}

static int convert(const char *encoding, const char *path, char **text, size_t *length) {
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return CONSOLE_FAIL("%s: this system cannot convert UTF-16; save the file as UTF-8", path);
    size_t left = *length, room = *length * 2;
    char *converted = malloc(room + 1), *from = *text, *to = converted;
    bool done = converted && iconv(converter, &from, &left, &to, &room) != (size_t)-1;
    iconv_close(converter);
    size_t offset = *length - left;
    free(*text);
    *text = converted;
    if (!converted)
        return CONSOLE_FAIL("%s: out of memory", path);
    if (!done)
        return CONSOLE_FAIL("%s: not valid UTF-16 at byte %zu; save the file as UTF-8", path, offset);
    *to = '\0';
    *length = (size_t)(to - converted);
    return EXIT_DONE;
}

int text_file_read(const char *path, char **text, size_t *length) {
    *text = NULL;
    *length = 0;
    FILE *stream = strcmp(path, "-") == 0 ? stdin : fopen(path, "rbe");
    if (!stream)
        return CONSOLE_FAIL("%s: cannot open: %s", path, strerror(errno));
    int status = read_stream(stream, path, text, length);
    if (stream != stdin)
        fclose(stream);
    if (status != EXIT_DONE)
        return status;
    const char *encoding = utf16_encoding(*text, *length);
    if (encoding)
        return convert(encoding, path, text, length);
    if (*length >= 3 && memcmp(*text, "\xEF\xBB\xBF", 3) == 0)
        memmove(*text, *text + 3, (*length -= 3) + 1);
    return EXIT_DONE;
}
