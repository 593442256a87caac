#include "formats/json.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "formats/json_load.h"
#include "io/base/basics.h"
#include "io/base/big_integer.h"

#define JSON_FILE_LIMIT (256 * MIB)

static void overwrite(char *text, size_t length, const char *replacement) {
    memset(text, ' ', length);
    for (size_t i = 0; replacement[i]; i++)
        text[i] = replacement[i];
}

static bool word_is(const char *word, size_t length, const char *expected) {
    return length == strlen(expected) && memcmp(word, expected, length) == 0;
}

static bool is_huge_integer(const char *word, size_t length) {
    static const char largest[] = "9223372036854775807";
    for (size_t i = 0; i < length; i++)
        if (!isdigit((unsigned char)word[i]))
            return false;
    return length > strlen(largest) || (length == strlen(largest) && memcmp(word, largest, length) > 0);
}

/* Copies the text, respelling what jansson refuses. `to` needs a third more room: NaN becomes null. */
static size_t respell_python_values(char *to, const char *text, size_t length) {
    size_t written = 0;
    for (size_t at = 0; at < length;) {
        size_t end = at + 1;
        if (text[at] == '"') {
            while (end < length && text[end] != '"')
                end += text[end] == '\\' ? 2 : 1;
            end = min_u64(end + 1, length);
        } else if (isalnum((unsigned char)text[at]) || text[at] == '-') {
            while (end < length && (isalnum((unsigned char)text[end]) || text[end] == '.'))
                end++;
        }
        const char *word = text + at;
        size_t size = end - at;
        if (word_is(word, size, "NaN") || word_is(word, size, "Infinity") || word_is(word, size, "-Infinity"))
            overwrite(to + written, size = 4, "null");
        else if (is_huge_integer(word, size))
            overwrite(to + written, size, "1e30");
        else
            memcpy(to + written, word, size);
        written += size;
        at = end;
    }
    return written;
}

static Status load_respelt(const char *text, size_t length, json_t **json) {
    char *respelt = malloc(length + length / 3 + 4);
    if (!respelt)
        return FAIL_NO_MEMORY();
    Status status =
        json_load_text(respelt, respell_python_values(respelt, text, length), JSON_ALLOW_NUL, json);
    free(respelt);
    return status;
}

Status json_parse(const char *name, const char *text, size_t length, json_t **json) {
    *json = NULL;
    if (length >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0) {
        text += 3;
        length -= 3;
    }
    if (length == 0)
        return FAIL(STATUS_DAMAGED, "%s: not valid JSON: it is empty", name);
    Status status = json_load_text(text, length, JSON_ALLOW_NUL, json);
    if (status == STATUS_DAMAGED)
        status = load_respelt(text, length, json);
    if (status == STATUS_DAMAGED)
        error_prefix("%s", name);
    return status;
}

json_t *json_parse_exactly(const char *text, size_t length) {
    json_t *json = NULL;
    char *quoted = malloc(big_integers_quote(NULL, text, length) + 1);
    if (quoted)
        json_load_text(quoted, big_integers_quote(quoted, text, length), JSON_DECODE_ANY | JSON_ALLOW_NUL,
                       &json);
    else
        (void)FAIL_NO_MEMORY();
    free(quoted);
    return json;
}

Status json_read_file(const File *file, json_t **json) {
    char *text;
    *json = NULL;
    TRY(file_read_all(file, JSON_FILE_LIMIT, &text));
    Status status = json_parse(file->path, text, file->size, json);
    free(text);
    if (status == STATUS_OK && !json_is_object(*json)) {
        json_decref(*json);
        *json = NULL;
        return FAIL(STATUS_DAMAGED, "%s: holds a JSON list where an object is expected", file->path);
    }
    return status;
}

Status json_read_named(Folder *folder, const char *name, json_t **json) {
    File *file;
    *json = NULL;
    TRY(folder_open_file(folder, name, &file));
    Status status = json_read_file(file, json);
    file_close(file);
    return status;
}
