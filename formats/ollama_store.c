/* A store has a JSON manifest for each model, at manifests/HOST/OWNER/NAME/TAG. The manifest lists the
 * model's files by their digests, and each file lies at blobs/sha256-DIGEST. */
#include "formats/ollama_store.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats/json.h"

#define SPEC_PREFIX "ollama:"
#define DIGEST_PREFIX "sha256:"
#define GGUF_MEDIA_TYPE "application/vnd.ollama.image.model"
/* Where the service that Ollama's Linux installer sets up keeps its models. */
#define SERVICE_STORE "/usr/share/ollama/.ollama/models"

enum { DIGEST_DIGITS = 64 };

bool ollama_is_spec(const char *model) {
    return strncmp(model, SPEC_PREFIX, strlen(SPEC_PREFIX)) == 0;
}

/* Writes the manifest's path within a store, with Ollama's defaults for the parts that the name leaves out.
 */
static Status manifest_name(const char *spec, char manifest[PATH_MAX]) {
    static const char *const defaults[] = {"registry.ollama.ai/library/", "registry.ollama.ai/", ""};
    const char *name = spec + strlen(SPEC_PREFIX);
    const char *last_part = name;
    size_t slashes = 0;
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(last_part, '/')) {
        last_part = slash + 1;
        slashes++;
    }
    const char *end = last_part + strcspn(last_part, ":");
    const char *tag = *end == ':' ? end + 1 : "latest";
    if (slashes <= 2 && end > last_part && *tag) {
        int length = snprintf(manifest, PATH_MAX, "manifests/%s%.*s/%s", defaults[slashes], (int)(end - name),
                              name, tag);
        if (length < PATH_MAX && name_stays_inside(manifest))
            return STATUS_OK;
    }
    return FAIL(STATUS_INVALID, "%s: a model of Ollama's is named ollama:NAME:TAG, as `ollama list` shows it",
                spec);
}

static Status gguf_in_manifest(const char *spec, const char *store, const json_t *manifest, char **path) {
    const json_t *files = json_object_get(manifest, "layers");
    const json_t *gguf = NULL;
    for (size_t i = 0; i < json_array_size(files); i++) {
        const json_t *file = json_array_get(files, i);
        const char *type = json_string_value(json_object_get(file, "mediaType"));
        if (type && strcmp(type, "application/vnd.ollama.image.adapter") == 0)
            return FAIL(STATUS_UNSUPPORTED, "%s: the model has a LoRA adapter, which is not supported", spec);
        if (!gguf && type && strcmp(type, GGUF_MEDIA_TYPE) == 0)
            gguf = file;
    }
    if (!gguf)
        return FAIL(STATUS_UNSUPPORTED,
                    "%s: its manifest lists no GGUF; Ollama's cloud and MLX models are not supported", spec);
    const char *digest = json_string_value(json_object_get(gguf, "digest"));
    bool has_prefix = digest && strncmp(digest, DIGEST_PREFIX, strlen(DIGEST_PREFIX)) == 0;
    const char *digits = has_prefix ? digest + strlen(DIGEST_PREFIX) : "";
    if (strlen(digits) != DIGEST_DIGITS || strspn(digits, "0123456789abcdefABCDEF") != DIGEST_DIGITS)
        return FAIL(STATUS_DAMAGED,
                    "%s: its manifest has no SHA-256 digest for the GGUF; pull the model again", spec);
    return asprintf(path, "%s/blobs/sha256-%s", store, digits) < 0 ? FAIL_NO_MEMORY() : STATUS_OK;
}

/* Returns STATUS_NOT_FOUND if there is no such store, or no such model in it. */
static Status find_in_store(const char *spec, const char *store, const char *manifest_path, char **path) {
    Folder *folder;
    TRY(folder_open_local(store, &folder));
    json_t *manifest;
    Status status = json_read_named(folder, manifest_path, &manifest);
    folder_close(folder);
    TRY(status);
    status = gguf_in_manifest(spec, store, manifest, path);
    json_decref(manifest);
    return status;
}

Status ollama_find_gguf(const char *spec, char **path) {
    char manifest[PATH_MAX];
    TRY(manifest_name(spec, manifest));

    const char *chosen = getenv("OLLAMA_MODELS");
    bool is_chosen = chosen && *chosen;
    const char *home = getenv("HOME");
    char own_store[PATH_MAX];
    snprintf(own_store, sizeof own_store, "%s/.ollama/models", home ? home : "");
    const char *store = is_chosen ? chosen : own_store;

    Status status = find_in_store(spec, store, manifest, path);
    if (status == STATUS_NOT_FOUND && !is_chosen)
        status = find_in_store(spec, SERVICE_STORE, manifest, path);
    if (status == STATUS_NOT_FOUND)
        error_set(
            "%s: there is no such model in %s%s; run `ollama pull %s`, or set OLLAMA_MODELS to Ollama's "
            "folder of models",
            spec, store, is_chosen ? "" : " or " SERVICE_STORE, spec + strlen(SPEC_PREFIX));
    return status;
}
