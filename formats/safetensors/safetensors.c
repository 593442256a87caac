#include "formats/safetensors/safetensors.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats/assumed.h"
#include "formats/json.h"

#define INDEX_NAME "model.safetensors.index.json"
#define SINGLE_NAME "model.safetensors"

/* A file starts with the length of its JSON header. The limit on that is the safetensors library's. */
enum { LENGTH_BYTES = 8, MAX_HEADER_BYTES = 100 * 1000 * 1000 };

static bool read_size(const json_t *list, size_t index, uint64_t *size) {
    const json_t *value = json_array_get(list, index);
    *size = (uint64_t)json_integer_value(value);
    return json_is_integer(value) && json_integer_value(value) >= 0;
}

/* Fills a tensor from its entry in the header. Returns false if the entry is malformed or contradicts itself.
 */
static bool describe_tensor(const json_t *entry, uint64_t data_start, Tensor *tensor) {
    const char *type = json_string_value(json_object_get(entry, "dtype"));
    const json_t *shape = json_object_get(entry, "shape");
    const json_t *offsets = json_object_get(entry, "data_offsets");
    uint64_t begin;
    uint64_t end;
    if (!type || !json_is_array(shape) || json_array_size(shape) > MAX_TENSOR_RANK ||
        !read_size(offsets, 0, &begin) || !read_size(offsets, 1, &end) || end < begin)
        return false;
    snprintf(tensor->type, sizeof tensor->type, "%s", type);
    tensor->rank = (uint32_t)json_array_size(shape);
    for (uint32_t i = 0; i < tensor->rank; i++)
        if (!read_size(shape, i, &tensor->shape[i]))
            return false;
    tensor->data.offset = data_start + begin;
    tensor->data.length = end - begin;
    uint64_t bytes;
    return tensor_bytes(tensor, &bytes) && (bytes == 0 || bytes == end - begin);
}

static Status read_header(const File *file, json_t **header, uint64_t *data_start) {
    struct {
        uint64_t length;
        char first;
    } start = {0};
    if (file->size > LENGTH_BYTES)
        TRY(file_read(file, 0, &start, LENGTH_BYTES + 1));
    if (start.first != '{' || start.length > MAX_HEADER_BYTES)
        return source_fail_wrong_kind(file, "a safetensors file");
    *data_start = LENGTH_BYTES + start.length;
    if (*data_start > file->size)
        return file_fail_truncated(file, *data_start);
    char *text = malloc(start.length + 1);
    Status status = text ? file_read(file, LENGTH_BYTES, text, start.length) : FAIL_NO_MEMORY();
    if (status == STATUS_OK)
        status = json_parse(file->path, text, start.length, header);
    free(text);
    return status;
}

static Status add_tensors(ModelSource *source, File *file, json_t *header, uint64_t data_start) {
    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry) {
        if (strcmp(name, "__metadata__") == 0)
            continue;
        Tensor tensor = {.name = (char *)name, .data.file = file};
        if (!describe_tensor(entry, data_start, &tensor))
            return FAIL(STATUS_DAMAGED,
                        "%s: the type, shape and offsets of the tensor %s do not agree; fetch the file again",
                        file->path, name);
        TRY(source_add_tensor(source, &tensor));
    }
    return STATUS_OK;
}

static Status read_shard(ModelSource *source, const char *name) {
    File *file;
    json_t *header = NULL;
    uint64_t data_start = 0;
    TRY(source_add_file(source, name, &file));
    TRY(read_header(file, &header, &data_start));
    Status status = add_tensors(source, file, header, data_start);
    json_decref(header);
    return status;
}

/* Reads each shard that the index names. `seen` is an empty object, which is used as the set of those read.
 */
static Status read_indexed_shards(ModelSource *source, json_t *weight_map, json_t *seen) {
    const char *tensor;
    json_t *shard;
    if (json_object_size(weight_map) == 0)
        return FAIL(STATUS_DAMAGED, "%s: " INDEX_NAME " has no weight_map", source->path);
    json_object_foreach(weight_map, tensor, shard) {
        const char *name = json_string_value(shard);
        if (!name)
            return FAIL(STATUS_DAMAGED, "%s: " INDEX_NAME " names no file for %s", source->path, tensor);
        if (json_object_get(seen, name))
            continue;
        if (json_object_set_new(seen, name, json_true()) != 0)
            return FAIL_NO_MEMORY();
        Status status = read_shard(source, name);
        if (status == STATUS_NOT_FOUND)
            error_set("%s, but " INDEX_NAME " lists it; fetch that shard", error_message());
        TRY(status);
    }
    return STATUS_OK;
}

static Status read_weights(ModelSource *source, SourceScope scope) {
    /* As in transformers, a single file wins over an index that an earlier save left behind. */
    Status status = read_shard(source, SINGLE_NAME);
    if (status != STATUS_NOT_FOUND)
        return status;
    json_t *index;
    status = json_read_named(source->folder, INDEX_NAME, &index);
    if (status == STATUS_NOT_FOUND && scope == SOURCE_PLAN)
        return assumed_weights_start(source);
    if (status == STATUS_NOT_FOUND)
        error_set("%s: the folder has neither " SINGLE_NAME " nor " INDEX_NAME
                  "; PyTorch .bin weights are not supported",
                  source->path);
    TRY(status);
    json_t *seen = json_object();
    status =
        seen ? read_indexed_shards(source, json_object_get(index, "weight_map"), seen) : FAIL_NO_MEMORY();
    json_decref(seen);
    json_decref(index);
    return status;
}

Status safetensors_read_folder(ModelSource *source, SourceScope scope) {
    source->naming = NAMING_TRANSFORMERS;
    if (scope == SOURCE_VOCABULARY)
        return STATUS_OK;
    Status status = json_read_named(source->folder, "config.json", &source->config);
    if (status == STATUS_NOT_FOUND)
        error_set("%s; a folder must hold a Hugging Face model, so for a GGUF name the file itself",
                  error_message());
    TRY(status);
    return read_weights(source, scope);
}
