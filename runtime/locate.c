#include "runtime/locate.h"

#include <stdlib.h>

#include "io/hub/hub.h"

Status locate_whole(const char *name, const Observer *observer, ModelSource **source) {
    if (!hub_is_spec(name))
        return source_open(name, SOURCE_WHOLE, source);
    char *path;
    TRY(hub_download(name, observer, &path));
    Status status = source_open(path, SOURCE_WHOLE, source);
    free(path);
    return status;
}

Status locate_headers(const char *name, SourceScope scope, ModelSource **source) {
    if (!hub_is_spec(name))
        return source_open(name, scope, source);
    Folder *folder;
    char *gguf_name;
    TRY(hub_open_remote(name, &folder, &gguf_name));
    Status status = source_open_in(folder, gguf_name, scope, source);
    free(gguf_name);
    return status;
}
