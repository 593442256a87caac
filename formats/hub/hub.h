/* Models named hf:OWNER/NAME[:QUANT]: fetched from a Hugging Face hub into the cache that
 * huggingface_hub uses, or read where they lie. docs/guide/downloads.md lists the environment variables. */
#ifndef FORMATS_HUB_HUB_H
#define FORMATS_HUB_HUB_H

#include <stdbool.h>

#include "io/base/report.h"
#include "io/folder.h"

/* Returns whether the name is a spec: one that starts with hf:, or a web address. */
bool hub_is_spec(const char *model);
/* Returns whether the name looks like a spec without its hf:, and not like a file's path. */
bool hub_resembles_repository(const char *name);
enum { HUB_BARE_SPEC_BYTES = 256 };
/* If the name is a spec that leaves the quant open, writes it as hf:OWNER/NAME and returns true. */
bool hub_names_only_repository(const char *name, char spec[HUB_BARE_SPEC_BYTES]);
/* Returns whether the cache has all that the model needs to run. It makes no request. */
bool hub_is_cached(const char *spec);

/* Fetches what the cache lacks, reporting STAGE_DOWNLOAD in bytes; a complete model needs no network.
 * *path is the snapshot folder of a safetensors model, or the (first) GGUF file. The caller frees it. */
Status hub_download(const char *spec, const Observer *observer, char **path);

/* Fetches the mtp-*.gguf that goes best with a GGUF model, if the repository has one and the cache does not
 * hold the whole model yet. */
Status hub_download_draft_head(const char *spec, const Observer *observer);
/* Gives the path of such a head in the cache, which the caller frees, or NULL. It makes no request. */
Status hub_find_draft_head(const char *spec, char **path);

/* Downloads nothing. The folder's files are the cached ones where there are any, and otherwise read by
 * HTTP range at one revision; any thread may read them. *gguf_name is the (first) GGUF's name within the
 * folder, which may include a subfolder, or NULL for a safetensors model. The caller frees it. */
Status hub_open_remote(const char *spec, Folder **folder, char **gguf_name);

/* A look at a model before it is downloaded. */
typedef struct {
    const Observer *observer; /* may cancel the requests */
    bool range_ignored;       /* is set when a read fails because the server sends only whole files */
} HubPreview;

/* The same as hub_open_remote. `preview` must outlive the folder and its files. */
Status hub_open_preview(const char *spec, HubPreview *preview, Folder **folder, char **gguf_name);

/* One GGUF model of a repository. */
typedef struct {
    char *name;     /* what selects it after the colon: a type such as Q4_K_M, or else a file's path */
    uint64_t bytes; /* of all its parts */
} HubQuant;

/* Lists the GGUF models of the spec's repository, smallest first, without side files. Any quant in the spec
 * is ignored. The list is empty for a repository without GGUF models. With HF_HUB_OFFLINE it has only what
 * the cache knows. Release it with hub_free_quants. */
Status hub_list_quants(const char *spec, HubQuant **quants, size_t *count);
void hub_free_quants(HubQuant *quants, size_t count);

/* Calls `visit` for each download in the cache, with the name that hub_remove_cached takes. */
Status hub_list_cached(void (*visit)(void *user, const char *name, uint64_t bytes), void *user);
/* Deletes one download from every revision, but no blob that another one uses. */
Status hub_remove_cached(const char *spec, uint64_t *freed_bytes);

#endif
