/* Knows which files make up a model, so that they can be copied into a pack and are never overwritten. */
#include <sys/stat.h>

#include "formats/source.h"

const char *const FOLDER_FILES[] = {
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tiktoken.model",
    "tokenizer.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    NULL,
};

static bool is_same_file(const File *file, const struct stat *other) {
    struct stat own;
    return fstat(file->fd, &own) == 0 && own.st_dev == other->st_dev && own.st_ino == other->st_ino;
}

/* Returns whether the folder's file `name` is the file that `other` describes. */
static bool folder_file_is(Folder *folder, const char *name, const struct stat *other) {
    File *file;
    bool same = folder_open_file(folder, name, &file) == STATUS_OK && is_same_file(file, other);
    file_close(file);
    return same;
}

bool source_has_file(const ModelSource *source, int descriptor) {
    struct stat other;
    if (fstat(descriptor, &other) != 0)
        return false;
    for (size_t i = 0; i < source->file_count; i++)
        if (is_same_file(source->files[i], &other))
            return true;
    if (source->naming == NAMING_GGUF)
        return false;
    for (const char *const *name = FOLDER_FILES; *name; name++)
        if (folder_file_is(source->folder, *name, &other))
            return true;
    return folder_file_is(source->folder, "model.safetensors.index.json", &other);
}
