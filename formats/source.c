#include "formats/source.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "formats/assumed.h"
#include "formats/gguf/gguf.h"
#include "formats/gguf/layouts.h"
#include "formats/json.h"
#include "formats/pack/pack.h"
#include "formats/safetensors/safetensors.h"
#include "io/base/basics.h"
#include "kernels/types/types.h"

/* A file's kind is recognised from this many of its first bytes. */
enum { SNIFF_BYTES = 64 };

/* A fingerprint reads the start of about this many tensors. Stored files hold fingerprints, so neither number
 * may change. */
enum { SAMPLED_TENSORS = 64, SAMPLE_BYTES = 256 };

/* A format whose models are named by a file, and not by a folder. */
typedef struct {
    const char *magic;
    Status (*read)(ModelSource *source, const char *name, SourceScope scope);
} FileFormat;

static const FileFormat file_formats[] = {
    {GGUF_MAGIC, gguf_read},
    {PACK_MAGIC, pack_read},
    {PACK_UNFINISHED_MAGIC, pack_read},
};

static Status sniff(const File *file, char head[SNIFF_BYTES + 1]) {
    memset(head, 0, SNIFF_BYTES + 1);
    return file_read(file, 0, head, min_u64(file->size, SNIFF_BYTES));
}

Status source_fail_wrong_kind(const File *file, const char *expected) {
    char head[SNIFF_BYTES + 1];
    TRY(sniff(file, head));
    const char *text = head + strspn(head, " \t\r\n");
    const char *finding = "its first bytes are wrong";
    if (failed_download(head, file->size))
        finding = failed_download(head, file->size);
    else if (strncmp(head, GGUF_MAGIC, strlen(GGUF_MAGIC)) == 0)
        finding = "it is a GGUF file";
    else if (head[8] == '{' || *text == '{') /* safetensors, whose JSON follows its length, or plain JSON */
        finding = "for a Hugging Face model, name its folder";
    return FAIL(STATUS_DAMAGED, "%s: not %s: %s", file->path, expected, finding);
}

static bool is_config(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot && strcmp(dot, ".json") == 0;
}

static Status read_config(ModelSource *source, const File *file) {
    source->naming = NAMING_TRANSFORMERS;
    TRY(json_read_file(file, &source->config));
    return assumed_weights_start(source);
}

/* Returns the format whose magic number a file starts with, or NULL. */
static const FileFormat *find_format(const char *head) {
    for (size_t i = 0; i < COUNT_OF(file_formats); i++)
        if (strncmp(head, file_formats[i].magic, strlen(file_formats[i].magic)) == 0)
            return &file_formats[i];
    return NULL;
}

/* Recognises a file's format. A config that is named for a plan has none, and is read here. */
static Status examine_file(ModelSource *source, const File *file, SourceScope scope,
                           const FileFormat **format) {
    source->path = strdup(file->path);
    if (!source->path)
        return FAIL_NO_MEMORY();
    char head[SNIFF_BYTES + 1];
    TRY(sniff(file, head));
    *format = find_format(head);
    if (*format)
        return STATUS_OK;
    if (scope == SOURCE_PLAN && is_config(file->path))
        return read_config(source, file);
    return source_fail_wrong_kind(file, "a GGUF file or a pack");
}

static Status read_file_format(ModelSource *source, const char *name, SourceScope scope) {
    File *file;
    TRY(folder_open_file(source->folder, name, &file));
    const FileFormat *format = NULL;
    Status status = examine_file(source, file, scope, &format);
    file_close(file);
    if (status != STATUS_OK || !format)
        return status;
    return format->read(source, name, scope == SOURCE_PLAN ? SOURCE_WHOLE : scope);
}

static Status read_folder(ModelSource *source, SourceScope scope) {
    source->path = strdup(source->folder->path);
    return source->path ? safetensors_read_folder(source, scope) : FAIL_NO_MEMORY();
}

static int compare_tensors(const void *a, const void *b) {
    return strcmp(((const Tensor *)a)->name, ((const Tensor *)b)->name);
}

/* Sorts the tensors by name, for source_tensor, and refuses a name that occurs twice. */
static Status index_tensors(ModelSource *source) {
    if (source->tensor_count == 0)
        return STATUS_OK;
    qsort(source->tensors, source->tensor_count, sizeof(Tensor), compare_tensors);
    for (const Tensor *tensor = source->tensors + 1; tensor < source->tensors + source->tensor_count;
         tensor++)
        if (compare_tensors(tensor - 1, tensor) == 0)
            return FAIL(STATUS_DAMAGED, "%s: the tensor %s is stored twice (also in %s)",
                        tensor->data.file->path, tensor->name, tensor[-1].data.file->path);
    return STATUS_OK;
}

/* Undoes what a converter to GGUF did to the names, keys and matrices. */
static Status restore_plain_layout(ModelSource *source) {
    TRY(gguf_undo_ollama_layout(source));
    TRY(index_tensors(source));
    return gguf_split_stacked_matrices(source);
}

/* Hands over a source that has been read, or closes one that could not be. */
static Status finish_opening(ModelSource *source, Status status, ModelSource **out) {
    if (status == STATUS_OK && source->naming == NAMING_GGUF)
        status = restore_plain_layout(source);
    if (status == STATUS_OK)
        status = index_tensors(source);
    if (status == STATUS_OK)
        *out = source;
    else
        source_close(source);
    return status;
}

Status source_open_copies(const char *const *paths, size_t count, SourceScope scope, ModelSource **out) {
    *out = NULL;
    ModelSource *source = calloc(1, sizeof *source);
    if (!source)
        return FAIL_NO_MEMORY();
    return finish_opening(source, pack_read_copies(source, paths, count, scope), out);
}

Status source_open_in(Folder *folder, const char *name, SourceScope scope, ModelSource **out) {
    *out = NULL;
    ModelSource *source = calloc(1, sizeof *source);
    if (!source) {
        folder_close(folder);
        return FAIL_NO_MEMORY();
    }
    source->folder = folder;
    Status status = name ? read_file_format(source, name, scope) : read_folder(source, scope);
    return finish_opening(source, status, out);
}

Status source_open(const char *path, SourceScope scope, ModelSource **source) {
    struct stat info;
    Folder *folder;
    *source = NULL;
    if (*path == '\0')
        return FAIL(STATUS_INVALID, "the model's path is empty");
    if (stat(path, &info) == 0 && S_ISDIR(info.st_mode)) {
        TRY(folder_open_local(path, &folder));
        return source_open_in(folder, NULL, scope, source);
    }
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    if (!name_stays_inside(name))
        return FAIL(STATUS_NOT_FOUND, "%s: no such folder", path);
    char *parent = strndup(path, (size_t)(name - path));
    Status status = parent ? folder_open_local(parent, &folder) : FAIL_NO_MEMORY();
    free(parent);
    return status == STATUS_OK ? source_open_in(folder, name, scope, source) : status;
}

void source_free_tensors(ModelSource *source) {
    for (size_t i = 0; i < source->tensor_count; i++)
        free(source->tensors[i].name);
    free(source->tensors);
    source->tensors = NULL;
    source->tensor_count = 0;
    source->tensor_capacity = 0;
}

void source_close(ModelSource *source) {
    if (!source)
        return;
    source_free_tensors(source);
    for (size_t i = 0; i < source->file_count; i++)
        file_close(source->files[i]);
    folder_close(source->folder);
    json_decref(source->config);
    free(source->files);
    free(source->path);
    free(source);
}

const Tensor *source_tensor(const ModelSource *source, const char *name) {
    Tensor key = {.name = (char *)name};
    if (source->tensor_count == 0)
        return NULL;
    return bsearch(&key, source->tensors, source->tensor_count, sizeof key, compare_tensors);
}

Status source_fingerprint(const ModelSource *source, uint64_t *fingerprint) {
    size_t step = source->tensor_count / SAMPLED_TENSORS + 1;
    *fingerprint = source->stated_fingerprint;
    if (pack_segments(source))
        return STATUS_OK;
    for (size_t i = 0; i < source->tensor_count; i++) {
        const Tensor *tensor = &source->tensors[i];
        uint8_t sample[SAMPLE_BYTES];
        size_t size = i % step == 0 ? min_u64(sizeof sample, tensor->data.length) : 0;
        TRY(file_read(tensor->data.file, tensor->data.offset, sample, size));
        *fingerprint = XXH3_64bits_withSeed(tensor->name, strlen(tensor->name), *fingerprint);
        *fingerprint = XXH3_64bits_withSeed(sample, size, *fingerprint);
    }
    return STATUS_OK;
}

Status source_add_file(ModelSource *source, const char *name, File **file) {
    File **files = realloc(source->files, (source->file_count + 1) * sizeof *files);
    if (!files)
        return FAIL_NO_MEMORY();
    source->files = files;
    TRY(folder_open_file(source->folder, name, file));
    files[source->file_count] = *file;
    source->file_count++;
    return STATUS_OK;
}

Status source_add_tensor(ModelSource *source, const Tensor *tensor) {
    const Extent *data = &tensor->data;
    uint64_t end;
    if (__builtin_add_overflow(data->offset, data->length, &end))
        return FAIL(STATUS_DAMAGED, "%s: the tensor %s has an impossible offset", data->file->path,
                    tensor->name);
    if (end > data->file->size)
        return file_fail_truncated(data->file, end);
    if (source->tensor_count == source->tensor_capacity) {
        size_t capacity = source->tensor_capacity * 2 + 64;
        Tensor *tensors = realloc(source->tensors, capacity * sizeof *tensors);
        if (!tensors)
            return FAIL_NO_MEMORY();
        source->tensors = tensors;
        source->tensor_capacity = capacity;
    }
    Tensor *copy = &source->tensors[source->tensor_count];
    *copy = *tensor;
    copy->name = strdup(tensor->name);
    if (!copy->name)
        return FAIL_NO_MEMORY();
    source->tensor_count++;
    return STATUS_OK;
}

/* Returns the bytes of one value, for the plain types that need no kernel. Returns 0 for any other type. */
static uint32_t scalar_bytes(const char *type) {
    static const struct {
        const char *name;
        uint32_t bytes;
    } scalars[] = {{"BOOL", 1},    {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1},
                   {"F8_E8M0", 1}, {"U16", 2}, {"I16", 2}, {"U32", 4},     {"I32", 4},
                   {"U64", 8},     {"I64", 8}, {"F64", 8}};
    for (size_t i = 0; i < COUNT_OF(scalars); i++)
        if (strcmp(type, scalars[i].name) == 0)
            return scalars[i].bytes;
    return 0;
}

bool tensor_bytes(const Tensor *tensor, uint64_t *bytes) {
    TypeTraits traits = {.block_values = 1, .block_bytes = scalar_bytes(tensor->type)};
    WeightType type;
    if (traits.block_bytes == 0 && type_from_name(tensor->type, &type))
        traits = *type_traits(type);
    uint64_t values = 1;
    for (uint32_t i = 0; i < tensor->rank; i++)
        if (__builtin_mul_overflow(values, tensor->shape[i], &values))
            return false;
    uint64_t row = tensor->rank ? tensor->shape[tensor->rank - 1] : 1;
    return row % traits.block_values == 0 &&
           !__builtin_mul_overflow(values / traits.block_values, traits.block_bytes, bytes);
}
