#include "formats/locate.h"

#include <stdlib.h>
#include <unistd.h>

#include "formats/ollama_store.h"

static Status open_path(const char *path, SourceScope scope, ModelSource **source) {
    Status status = source_open(path, scope, source);
    if (status == STATUS_NOT_FOUND && hub_resembles_repository(path) && access(path, F_OK) != 0)
        error_set("%s; for the model of that name on Hugging Face, write hf:%s", error_message(), path);
    return status;
}

/* Opens a model that is on this machine: a path, or a name in Ollama's store. */
static Status open_local(const char *name, SourceScope scope, ModelSource **source) {
    if (!ollama_is_spec(name))
        return open_path(name, scope, source);
    char *path;
    TRY(ollama_find_gguf(name, &path));
    Status status = source_open(path, scope, source);
    free(path);
    return status;
}

Status locate_whole(const char *name, const Observer *observer, ModelSource **source) {
    if (!hub_is_spec(name))
        return open_local(name, SOURCE_WHOLE, source);
    char *path;
    TRY(hub_download(name, observer, &path));
    Status status = source_open(path, SOURCE_WHOLE, source);
    free(path);
    return status;
}

Status locate_headers(const char *name, SourceScope scope, ModelSource **source) {
    if (!hub_is_spec(name))
        return open_local(name, scope, source);
    Folder *folder;
    char *gguf_name;
    TRY(hub_open_remote(name, &folder, &gguf_name));
    Status status = source_open_in(folder, gguf_name, scope, source);
    free(gguf_name);
    return status;
}

Status locate_preview(const char *spec, HubPreview *preview, ModelSource **source) {
    Folder *folder;
    char *gguf_name;
    TRY(hub_open_preview(spec, preview, &folder, &gguf_name));
    Status status = source_open_in(folder, gguf_name, SOURCE_WHOLE, source);
    free(gguf_name);
    return status;
}

Status locate_copies(const char *name, const char *const *mirrors, const char *paths[MAX_COPIES],
                     size_t *count) {
    paths[0] = name;
    *count = 1;
    for (; mirrors && *mirrors; mirrors++) {
        if (*count == MAX_COPIES)
            return FAIL(STATUS_INVALID, "a pack can have at most %d mirrors", MAX_COPIES - 1);
        paths[*count] = *mirrors;
        *count += 1;
    }
    return STATUS_OK;
}

Status locate_mirrored(const char *name, const char *const *mirrors, ModelSource **source) {
    const char *paths[MAX_COPIES];
    size_t count;
    if (hub_is_spec(name) || ollama_is_spec(name))
        return FAIL(STATUS_INVALID, "%s: only packs can be mirrored; make them with offload-pack --mirror",
                    name);
    TRY(locate_copies(name, mirrors, paths, &count));
    return source_open_copies(paths, count, SOURCE_WHOLE, source);
}
