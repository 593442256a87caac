#include "formats/hub/resolve.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "formats/hub/hub.h"
#include "formats/hub/quant.h"
#include "formats/hub/settings.h"
#include "formats/hub/small_files.h"
#include "formats/hub/store.h"
#include "io/base/basics.h"
#include "io/base/json.h"

#define CONFIG_NAME "config.json"
#define WEIGHTS_NAME "model.safetensors"
#define INDEX_NAME "model.safetensors.index.json"

/* These are fetched with the weights of a safetensors model, if the repository has them. */
static const char *const companions[] = {
    CONFIG_NAME,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
};

/* Adds a file to those that the model needs. One that is absent is an error only if it is `required`. */
static Status need_file(Repository *repository, const char *name, bool required) {
    RepositoryFile file;
    TRY(repository_find(repository, name, &file));
    if (file.name)
        return json_array_append_new(repository->needed, json_string_nocheck(name)) == 0 ? STATUS_OK
                                                                                         : FAIL_NO_MEMORY();
    if (!required)
        return STATUS_OK;
    return repository_blame(repository, name,
                            FAIL(STATUS_NOT_FOUND, "the model needs this file, but the repository lacks it"));
}

Status repository_needed_file(Repository *repository, size_t index, RepositoryFile *file) {
    return repository_find(repository, json_string_value(json_array_get(repository->needed, index)), file);
}

static Status load_index(Repository *repository, const RepositoryFile *file, json_t **index) {
    char path[PATH_MAX];
    if (file->size > MAX_JSON_BYTES)
        return FAIL(STATUS_DAMAGED, "too large for an index");
    if (store_locate(repository, file, path))
        return store_read_json(path, index);
    if (!repository->http)
        return FAIL(STATUS_NOT_FOUND, "not in the cache");
    char *text = calloc(file->size + 1, 1);
    Status status = text ? small_file_fetch(repository, file, text) : FAIL_NO_MEMORY();
    if (status == STATUS_OK)
        status = json_load_text(text, file->size, 0, index);
    free(text);
    return status;
}

/* Fills the object `shards` with each file name once. */
static Status collect_shards(json_t *index, json_t *shards) {
    const char *tensor;
    json_t *value;
    json_object_foreach(json_object_get(index, "weight_map"), tensor, value) {
        const char *name = json_string_value(value);
        if (!name || !is_plain_path(name))
            return FAIL(STATUS_DAMAGED, "it places %s outside the repository", tensor);
        if (json_object_set(shards, name, json_null()) != 0)
            return FAIL_NO_MEMORY();
    }
    return json_object_size(shards) ? STATUS_OK : FAIL(STATUS_DAMAGED, "it has no weight_map");
}

static Status need_shards(Repository *repository, const RepositoryFile *index_file) {
    json_t *index = NULL;
    json_t *shards = json_object();
    Status status = shards ? load_index(repository, index_file, &index) : FAIL_NO_MEMORY();
    if (status == STATUS_OK)
        status = collect_shards(index, shards);
    json_decref(index);
    status = repository_blame(repository, INDEX_NAME, status);
    if (status == STATUS_OK)
        status = need_file(repository, INDEX_NAME, true);
    for (void *at = json_object_iter(shards); at && status == STATUS_OK;
         at = json_object_iter_next(shards, at))
        status = need_file(repository, json_object_iter_key(at), true);
    json_decref(shards);
    return status;
}

static Status choose_gguf(Repository *repository) {
    const char **names;
    size_t count;
    TRY(repository_file_names(repository, &names, &count));
    const char *name;
    Status status = quant_choose(names, count, repository->settings.quant, &name);
    free(names);
    TRY(repository_blame(repository, NULL, status));
    repository->gguf = strdup(name);
    return repository->gguf ? STATUS_OK : FAIL_NO_MEMORY();
}

static Status need_gguf(Repository *repository) {
    TRY(choose_gguf(repository));
    TRY(need_file(repository, repository->gguf, true));
    GgufName first;
    gguf_name_parse(repository->gguf, &first);
    for (unsigned part = 2; part <= first.part_count; part++) {
        char name[PATH_MAX];
        gguf_part_name(&first, part, name, sizeof name);
        TRY(need_file(repository, name, true));
    }
    return STATUS_OK;
}

/* Fills `needed`: with a safetensors model if there is one and no quant was named, and otherwise with a GGUF.
 */
static Status choose_files(Repository *repository) {
    RepositoryFile config = {0};
    RepositoryFile index = {0};
    RepositoryFile weights = {0};
    if (!*repository->settings.quant)
        TRY(repository_find(repository, CONFIG_NAME, &config));
    if (config.name)
        TRY(repository_find(repository, INDEX_NAME, &index));
    if (config.name && !index.name)
        TRY(repository_find(repository, WEIGHTS_NAME, &weights));
    if (!index.name && !weights.name)
        return need_gguf(repository);
    for (size_t i = 0; i < COUNT_OF(companions); i++)
        TRY(need_file(repository, companions[i], false));
    return index.name ? need_shards(repository, &index) : need_file(repository, WEIGHTS_NAME, true);
}

static bool has_all_needed(Repository *repository) {
    if (choose_files(repository) != STATUS_OK)
        return false;
    for (size_t i = 0; i < json_array_size(repository->needed); i++) {
        RepositoryFile file;
        if (repository_needed_file(repository, i, &file) != STATUS_OK || !store_has_link(repository, &file))
            return false;
    }
    return true;
}

static bool load_recorded(Repository *repository, const char *commit) {
    return repository_reset(repository, commit) == STATUS_OK && store_load_listing(repository) == STATUS_OK;
}

/* Returns whether the cache has the whole model at this commit, going by the saved list of files. */
static bool use_recorded(Repository *repository, const char *commit) {
    return load_recorded(repository, commit) && has_all_needed(repository);
}

/* The same for a commit that another program fetched, going by what its snapshot holds. */
static bool use_snapshot(Repository *repository, const char *commit) {
    return repository_reset(repository, commit) == STATUS_OK &&
           store_list_snapshot(repository) == STATUS_OK && has_all_needed(repository);
}

/* Chooses the files at `commit`, or at the main branch if that is empty. A commit comes from the cache, which
 * would do without the hub, so then the requests are hurried. */
static Status ask_hub(Repository *repository, const char *commit, const Observer *observer) {
    const char *quant = repository->settings.quant;
    GgufName parsed;
    const char *expected_file = NULL;
    if (!*quant)
        expected_file = CONFIG_NAME;
    else if (gguf_name_parse(quant, &parsed))
        expected_file = quant;
    TRY(repository_reset(repository, commit));
    TRY(http_open(&repository->settings, observer, &repository->http));
    http_hurry(repository->http, *commit != '\0');
    TRY(repository_list(repository, expected_file));
    TRY(choose_files(repository));
    http_hurry(repository->http, false);
    return STATUS_OK;
}

/* Another program fetched these weights. Only the hub can tell whether it left out, say, the chat template.
 */
static Status complete_snapshot(Repository *repository, const char *commit, const Observer *observer) {
    char snapshot[PATH_MAX];
    TRY(store_snapshot_path(repository, NULL, snapshot));
    if (repository->settings.offline || access(snapshot, W_OK) != 0)
        return STATUS_OK;
    Status status = ask_hub(repository, commit, observer);
    if (status == STATUS_OK || status == STATUS_CANCELLED)
        return status;
    report_note("using the cached files as they are: %s", error_message());
    http_close(repository->http);
    repository->http = NULL;
    return use_snapshot(repository, commit) ? STATUS_OK : status;
}

/* Returns the name of a small file that lies in the snapshot but fails its check, or NULL. */
static const char *find_changed_file(Repository *repository) {
    const char *name;
    json_t *entry;
    json_object_foreach(repository->files, name, entry) {
        RepositoryFile file;
        char path[PATH_MAX];
        if (repository_find(repository, name, &file) == STATUS_OK && file.name && is_small_file(&file) &&
            store_snapshot_path(repository, name, path) == STATUS_OK && access(path, F_OK) == 0 &&
            !small_file_is_intact(&file, path))
            return name;
    }
    return NULL;
}

static Status resolve(Repository *repository, const Observer *observer) {
    char commit[COMMIT_DIGITS + 1];
    if (store_read_main(repository, commit)) {
        bool recorded = load_recorded(repository, commit);
        if (recorded && has_all_needed(repository))
            return STATUS_OK;
        /* This comes before use_snapshot, which knows no ids and would accept a file that failed its check.
         */
        const char *changed = recorded ? find_changed_file(repository) : NULL;
        if (changed && repository->settings.offline)
            return repository_blame(repository, changed,
                                    FAIL(STATUS_DAMAGED, "the cached file differs from the hub's; unset "
                                                         "HF_HUB_OFFLINE to fetch it again"));
        if (changed)
            return ask_hub(repository, commit, observer);
        if (!(recorded && repository->listed) && use_snapshot(repository, commit))
            return complete_snapshot(repository, commit, observer);
    }
    /* The reference moves on when another file is fetched; what was downloaded before still runs. */
    if (store_try_recorded(repository, use_recorded))
        return STATUS_OK;
    if (repository->settings.offline)
        return repository_blame(repository, NULL,
                                FAIL(STATUS_NOT_FOUND,
                                     "the model is not all in %s; unset HF_HUB_OFFLINE to download it",
                                     repository->settings.cache));
    return ask_hub(repository, "", observer);
}

Status repository_resolve(const char *spec, const Observer *observer, Repository **out) {
    *out = NULL;
    Repository *repository = calloc(1, sizeof *repository);
    if (!repository)
        return FAIL_NO_MEMORY();
    Status status = hub_settings_read(spec, &repository->settings);
    if (status == STATUS_OK)
        status = resolve(repository, observer);
    if (status == STATUS_OK)
        *out = repository;
    else
        repository_close(repository);
    return status;
}

/* Returns the revision that the cache holds whole, or NULL. */
static Repository *resolve_in_cache(const char *spec) {
    Repository *repository = calloc(1, sizeof *repository);
    if (!repository)
        return NULL;
    Status status = hub_settings_read(spec, &repository->settings);
    repository->settings.offline = true;
    if (status == STATUS_OK && resolve(repository, NULL) == STATUS_OK)
        return repository;
    repository_close(repository);
    return NULL;
}

bool hub_is_cached(const char *spec) {
    Repository *repository = resolve_in_cache(spec);
    bool cached = repository != NULL;
    repository_close(repository);
    return cached;
}

Status repository_find_draft_head(Repository *repository, RepositoryFile *head) {
    *head = (RepositoryFile){0};
    if (!repository->gguf)
        return STATUS_OK;
    const char **names;
    size_t count;
    TRY(repository_file_names(repository, &names, &count));
    const char *name = quant_choose_draft_head(names, count, repository->gguf);
    if (name)
        *head = repository_known_file(repository, name);
    free(names);
    return STATUS_OK;
}

static Status find_cached_head(Repository *repository, char **path) {
    RepositoryFile head;
    TRY(repository_find_draft_head(repository, &head));
    if (!head.name || !store_has_link(repository, &head))
        return STATUS_OK;
    char found[PATH_MAX];
    TRY(store_snapshot_path(repository, head.name, found));
    *path = strdup(found);
    return *path ? STATUS_OK : FAIL_NO_MEMORY();
}

Status hub_find_draft_head(const char *spec, char **path) {
    *path = NULL;
    Repository *repository = resolve_in_cache(spec);
    Status status = repository ? find_cached_head(repository, path) : STATUS_OK;
    repository_close(repository);
    return status;
}

static Status list_main_revision(Repository *repository) {
    if (!repository->settings.offline) {
        TRY(repository_reset(repository, ""));
        TRY(http_open(&repository->settings, NULL, &repository->http));
        return repository_list(repository, NULL);
    }
    char commit[COMMIT_DIGITS + 1];
    if (!store_read_main(repository, commit))
        return repository_blame(repository, NULL,
                                FAIL(STATUS_NOT_FOUND, "it is not in %s; unset HF_HUB_OFFLINE to ask the hub",
                                     repository->settings.cache));
    TRY(repository_reset(repository, commit));
    return store_list_snapshot(repository);
}

Status repository_open_listing(const char *spec, Repository **out) {
    *out = NULL;
    Repository *repository = calloc(1, sizeof *repository);
    if (!repository)
        return FAIL_NO_MEMORY();
    Status status = hub_settings_read(spec, &repository->settings);
    if (status == STATUS_OK)
        status = list_main_revision(repository);
    if (status == STATUS_OK)
        *out = repository;
    else
        repository_close(repository);
    return status;
}

void repository_close(Repository *repository) {
    if (!repository)
        return;
    http_close(repository->http);
    json_decref(repository->files);
    json_decref(repository->needed);
    free(repository->gguf);
    free(repository);
}
