#include "runtime/programs/serve/api/file_parts.h"

#include <nettle/base64.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "runtime/programs/common/console.h"
#include "runtime/programs/common/text_file.h"
#include "runtime/programs/serve/api/messages.h"

static const char *text_member(const json_t *object, const char *name) {
    const char *text = json_string_value(json_object_get(object, name));
    return text ? text : "";
}

static bool names_text(const char *media_type, size_t length) {
    static const char *const words[] = {"text/", "/json", "+json",  "/xml", "+xml",
                                        "yaml",  "toml",  "script", "/sql", "/x-sh"};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (memmem(media_type, length, words[i], strlen(words[i])))
            return true;
    return false;
}

static bool is_text(const TextPart *file) {
    json_t *string = json_stringn(file->text, file->length);
    json_decref(string);
    return string && !memchr(file->text, '\0', file->length) && strncmp(file->text, "%PDF-", 5) != 0;
}

static bool decode(const char *encoded, TextPart *file) {
    size_t length = BASE64_DECODE_LENGTH(strlen(encoded));
    uint8_t *bytes = malloc(length + 1);
    struct base64_decode_ctx decoder;
    base64_decode_init(&decoder);
    bool decoded = bytes && base64_decode_update(&decoder, &length, bytes, strlen(encoded), encoded) &&
                   text_decode(bytes, length, &file->text, &file->length) == EXIT_DONE && is_text(file);
    free(bytes);
    if (!decoded)
        free(file->text);
    return decoded;
}

bool file_part_read(Request *request, const json_t *part, TextPart *file) {
    const json_t *source = json_object_get(part, "source");
    const json_t *holder = json_object_get(part, "file") ? json_object_get(part, "file") : part;
    const char *data = source ? text_member(source, "data") : text_member(holder, "file_data");
    const char *media_type = text_member(source, "media_type");
    size_t type_length = strlen(media_type);
    if (strncmp(data, "data:", 5) == 0 && strchr(data, ',')) {
        media_type = data + 5;
        type_length = strcspn(media_type, ";,");
        data = strchr(data, ',') + 1;
    }
    bool declared = names_text(media_type, type_length);
    bool unknown = type_length == 0 || memmem(media_type, type_length, "octet-stream", 12);
    *file = (TextPart){.name = source ? text_member(part, "title") : text_member(holder, "filename")};
    if (!*data || (!declared && !unknown))
        return false;
    /* Four characters of base64 are three bytes, which in UTF-16 are at least one and a half of text. */
    if (strlen(data) / 3 > request->rules->text_bytes)
        return declared && request_refuse_text(request, strlen(data) / 4 * 3);
    if (decode(data, file))
        return true;
    if (declared)
        REQUEST_REFUSE(request, "the file '%.100s' must be text in UTF-8 or UTF-16, encoded as base64",
                       file->name);
    return false;
}
