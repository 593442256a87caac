/* Finds the parts of a split GGUF and checks that they belong together. */
#include "formats/gguf.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "formats/gguf_header.h"

#define PART_ENDING "-00001-of-00003.gguf"

typedef struct {
    const char *name;
    int stem_length;
    unsigned count;
} PartNames;

static unsigned five_digits(const char *text) {
    unsigned number = 0;
    for (int i = 0; i < 5; i++) {
        if (text[i] < '0' || text[i] > '9')
            return 0;
        number = number * 10 + (unsigned)(text[i] - '0');
    }
    return number;
}

/* The count is 0 unless the name is that of a part. */
static PartNames part_names(const char *name) {
    PartNames names = {.name = name, .stem_length = (int)strlen(name) - (int)strlen(PART_ENDING)};
    if (names.stem_length < 0)
        return names;
    const char *ending = name + names.stem_length;
    if (*ending == '-' && five_digits(ending + 1) && strncmp(ending + 6, "-of-", 4) == 0 &&
        strcmp(ending + 15, ".gguf") == 0)
        names.count = five_digits(ending + 10);
    return names;
}

static json_int_t integer(const json_t *metadata, const char *key) {
    return json_integer_value(json_object_get(metadata, key));
}

static Status check_part(const File *file, const json_t *metadata, const json_t *first, unsigned part,
                         unsigned count) {
    if (integer(metadata, "split.no") == part && integer(metadata, "split.count") == count &&
        integer(metadata, "split.tensors.count") == integer(first, "split.tensors.count"))
        return STATUS_OK;
    return FAIL(STATUS_DAMAGED,
                "%s: its header does not say that it is part %u of %u of this model; fetch it again",
                file->path, part + 1, count);
}

static Status read_part(ModelSource *source, PartNames names, unsigned part, SourceScope scope) {
    char name[PATH_MAX];
    File *file;
    json_t *metadata;
    snprintf(name, sizeof name, "%.*s-%05u-of-%05u.gguf", names.stem_length, names.name, part + 1,
             names.count);
    Status status = source_add_file(source, name, &file);
    if (status == STATUS_NOT_FOUND)
        error_set("%s; it is part %u of %u, and all parts must be in one folder", error_message(), part + 1,
                  names.count);
    TRY(status);
    TRY(gguf_read_header(file, scope == SOURCE_WHOLE ? source : NULL, &metadata));
    if (part == 0)
        source->config = json_incref(metadata);
    status = check_part(file, metadata, source->config, part, names.count);
    json_decref(metadata);
    return status;
}

static Status read_parts(ModelSource *source, PartNames names, SourceScope scope) {
    if (scope == SOURCE_VOCABULARY)
        return read_part(source, names, 0, scope);
    for (unsigned part = 0; part < names.count; part++)
        TRY(read_part(source, names, part, scope));
    json_int_t stated = integer(source->config, "split.tensors.count");
    if (stated != 0 && stated != (json_int_t)source->tensor_count)
        return FAIL(STATUS_DAMAGED,
                    "%s: the parts hold %zu tensors, not %lld; they come from different models", source->path,
                    source->tensor_count, (long long)stated);
    return STATUS_OK;
}

Status gguf_read(ModelSource *source, const char *name, SourceScope scope) {
    source->naming = NAMING_GGUF;
    PartNames names = part_names(name);
    if (names.count > 1)
        return read_parts(source, names, scope);
    File *file;
    TRY(source_add_file(source, name, &file));
    TRY(gguf_read_header(file, scope == SOURCE_WHOLE ? source : NULL, &source->config));
    if (scope == SOURCE_WHOLE && integer(source->config, "split.count") > 1)
        return FAIL(
            STATUS_DAMAGED,
            "%s: this is one of %lld parts, and the others are found by name; restore names like model%s",
            file->path, (long long)integer(source->config, "split.count"), PART_ENDING);
    return STATUS_OK;
}
