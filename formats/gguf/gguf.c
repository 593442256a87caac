/* Finds the parts of a split GGUF and checks that they belong together. */
#include "formats/gguf/gguf.h"

#include <limits.h>

#include "formats/gguf/header.h"
#include "formats/hub/quant.h"

static json_int_t integer(const json_t *metadata, const char *key) {
    return json_integer_value(json_object_get(metadata, key));
}

/* Checks that a file is the part that its name says, of the same model as the `first` part. */
static Status check_part(const File *file, const json_t *metadata, const json_t *first, unsigned part,
                         unsigned count) {
    if (integer(metadata, "split.no") == part && integer(metadata, "split.count") == count &&
        integer(metadata, "split.tensors.count") == integer(first, "split.tensors.count"))
        return STATUS_OK;
    return FAIL(STATUS_DAMAGED,
                "%s: its header does not say that it is part %u of %u of this model; fetch it again",
                file->path, part + 1, count);
}

static Status read_part(ModelSource *source, const GgufName *names, unsigned part, SourceScope scope) {
    char name[PATH_MAX];
    File *file;
    json_t *metadata;
    gguf_part_name(names, part + 1, name, sizeof name);
    Status status = source_add_file(source, name, &file);
    if (status == STATUS_NOT_FOUND)
        error_set("%s; it is part %u of %u, and all parts must be in one folder", error_message(), part + 1,
                  names->part_count);
    TRY(status);
    TRY(gguf_read_header(file, scope == SOURCE_WHOLE ? source : NULL, &metadata));
    if (part == 0)
        source->config = json_incref(metadata);
    status = check_part(file, metadata, source->config, part, names->part_count);
    json_decref(metadata);
    return status;
}

static Status read_parts(ModelSource *source, const GgufName *names, SourceScope scope) {
    /* All metadata is in the first part. */
    if (scope == SOURCE_VOCABULARY)
        return read_part(source, names, 0, scope);
    for (unsigned part = 0; part < names->part_count; part++)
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
    GgufName names;
    if (gguf_name_parse(name, &names) && names.part > 0 && names.part_count > 1)
        return read_parts(source, &names, scope);
    File *file;
    TRY(source_add_file(source, name, &file));
    TRY(gguf_read_header(file, scope == SOURCE_WHOLE ? source : NULL, &source->config));
    if (scope == SOURCE_WHOLE && integer(source->config, "split.count") > 1)
        return FAIL(STATUS_DAMAGED,
                    "%s: this is one of %lld parts, and the others are found by name; restore names like "
                    "model-00001-of-00003.gguf",
                    file->path, (long long)integer(source->config, "split.count"));
    return STATUS_OK;
}
