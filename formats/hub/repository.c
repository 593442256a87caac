#include "formats/hub/repository.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats/hub/settings.h"
#include "io/base/basics.h"
#include "io/base/json.h"

#define URL_SAFE_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_"
/* With these, the sizes of a whole repository add up without overflow. */
#define MAX_FILE_BYTES (128 * KIB * GIB)
enum { MAX_FILES = 100000, MAX_PAGES = 1000, MAX_PAGE_BYTES = 32 << 20, MAX_PATH_LENGTH = 1024 };

bool is_hex_word(const char *text, size_t digits) {
    return text && strspn(text, "0123456789abcdef") == digits && text[digits] == '\0';
}

bool is_plain_path(const char *name) {
    for (const char *at = name; *at; at++)
        if ((uint8_t)*at < ' ' || at - name >= MAX_PATH_LENGTH)
            return false;
    for (;; name++) {
        size_t length = strcspn(name, "/");
        if (length <= 2 && strspn(name, ".") == length)
            return false;
        name += length;
        if (*name == '\0')
            return true;
    }
}

static bool is_blob_name(const char *id) {
    return id && *id && strlen(id) < HEADER_WORD_BYTES && id[strspn(id, URL_SAFE_CHARACTERS)] == '\0';
}

Status repository_blame(const Repository *repository, const char *name, Status status) {
    if (status != STATUS_OK && status != STATUS_CANCELLED)
        error_prefix(HUB_SPEC_PREFIX "%s%s%s", repository->settings.repository, name ? "/" : "",
                     name ? name : "");
    return status;
}

Status repository_reset(Repository *repository, const char *commit) {
    json_decref(repository->files);
    json_decref(repository->needed);
    free(repository->gguf);
    repository->files = json_object();
    repository->needed = json_array();
    repository->gguf = NULL;
    repository->listed = false;
    repository->is_main = false;
    snprintf(repository->commit, sizeof repository->commit, "%s", commit);
    return repository->files && repository->needed ? STATUS_OK : FAIL_NO_MEMORY();
}

Status repository_add(Repository *repository, const char *name, uint64_t size, const char *id) {
    if (size > MAX_FILE_BYTES)
        return FAIL(STATUS_DAMAGED, "the hub gives no usable size for %s", name);
    if (json_object_size(repository->files) >= MAX_FILES)
        return FAIL(STATUS_UNSUPPORTED, "the repository has more than %d files", MAX_FILES);
    json_t *entry = json_pack("{sIss*}", "size", (json_int_t)size, "id", is_blob_name(id) ? id : NULL);
    return json_object_set_new_nocheck(repository->files, name, entry) == 0 ? STATUS_OK : FAIL_NO_MEMORY();
}

static const char *revision_name(const Repository *repository) {
    return *repository->commit ? repository->commit : "main";
}

Status repository_url(const Repository *repository, const char *name, char url[URL_BYTES]) {
    if (!is_plain_path(name))
        return FAIL(STATUS_DAMAGED, "the name is not a plain path inside the repository");
    /* The limits on the endpoint and on a path leave room for every byte to be escaped. */
    url += sprintf(url, "%s/%s/resolve/%s/", repository->settings.endpoint, repository->settings.repository,
                   revision_name(repository));
    for (; *name; name++) {
        if (strchr(URL_SAFE_CHARACTERS "./", *name))
            url += sprintf(url, "%c", *name);
        else
            url += sprintf(url, "%%%02X", (uint8_t)*name);
    }
    return STATUS_OK;
}

static Status pin_commit(Repository *repository, const char *commit) {
    if (!is_hex_word(commit, COMMIT_DIGITS))
        return FAIL(STATUS_DAMAGED,
                    "%s does not name the revision as a Hugging Face hub does; check HF_ENDPOINT",
                    repository->settings.endpoint);
    memcpy(repository->commit, commit, sizeof repository->commit);
    repository->is_main = true;
    return STATUS_OK;
}

/* Records one file's size and id, or its absence, from a HEAD request. */
static Status ask_by_name(Repository *repository, const char *name) {
    char url[URL_BYTES];
    HttpResponse response;
    TRY(repository_url(repository, name, url));
    Status status = http_fetch(repository->http, &(HttpRequest){.kind = HTTP_HEAD, .url = url}, &response);
    if (status != STATUS_OK && response.code == 404)
        return json_object_set_new_nocheck(repository->files, name, json_null()) == 0 ? STATUS_OK
                                                                                      : FAIL_NO_MEMORY();
    TRY(status);
    if (!*repository->commit)
        TRY(pin_commit(repository, response.commit));
    if (!is_blob_name(response.id))
        return FAIL(STATUS_DAMAGED, "the hub gives no usable ETag for the file; check HF_ENDPOINT");
    return repository_add(repository, name, response.size, response.id);
}

RepositoryFile repository_known_file(const Repository *repository, const char *name) {
    void *place = json_object_iter_at(repository->files, name);
    const json_t *entry = json_object_iter_value(place);
    if (!json_is_object(entry))
        return (RepositoryFile){0};
    return (RepositoryFile){.name = json_object_iter_key(place),
                            .id = json_string_value(json_object_get(entry, "id")),
                            .size = (uint64_t)json_integer_value(json_object_get(entry, "size"))};
}

Status repository_file_names(const Repository *repository, const char ***names, size_t *count) {
    *count = 0;
    *names = calloc(json_object_size(repository->files) + 1, sizeof **names);
    if (!*names)
        return FAIL_NO_MEMORY();
    const char *name;
    json_t *entry;
    json_object_foreach(repository->files, name, entry) {
        if (json_is_null(entry))
            continue;
        (*names)[*count] = name;
        *count += 1;
    }
    return STATUS_OK;
}

Status repository_find(Repository *repository, const char *name, RepositoryFile *file) {
    *file = repository_known_file(repository, name);
    bool unknown = !repository->listed && !json_object_get(repository->files, name);
    if (!repository->http)
        return unknown ? FAIL(STATUS_NOT_FOUND, "%s is not in the cache", name) : STATUS_OK;
    /* The listing of a gated repository hides the ids; asking by name brings the explanation. */
    if (unknown || (file->name && !file->id)) {
        TRY(repository_blame(repository, name, ask_by_name(repository, name)));
        *file = repository_known_file(repository, name);
    }
    return STATUS_OK;
}

static Status fetch_json(Repository *repository, const char *url, json_t **json, HttpResponse *response) {
    char *text;
    TRY(http_fetch_text(repository->http, url, MAX_PAGE_BYTES, &text, response));
    Status status = json_load_text(text, strlen(text), 0, json);
    free(text);
    if (status == STATUS_DAMAGED)
        error_set("%s does not answer in JSON as a Hugging Face hub does; check HF_ENDPOINT",
                  repository->settings.endpoint);
    return status;
}

static Status add_page(Repository *repository, const json_t *page) {
    if (!json_is_array(page))
        return FAIL(STATUS_DAMAGED, "the hub's list of files is not a list");
    for (size_t i = 0; i < json_array_size(page); i++) {
        json_t *entry = json_array_get(page, i);
        json_t *large = json_object_get(entry, "lfs");
        const char *type;
        const char *name;
        json_int_t size;
        if (json_unpack(entry, "{sssssI}", "type", &type, "path", &name, "size", &size) != 0)
            continue;
        /* A large file's own "oid" is that of the pointer which git keeps in its place. */
        const char *id = json_string_value(json_object_get(json_is_object(large) ? large : entry, "oid"));
        if (strcmp(type, "file") == 0 && is_plain_path(name))
            TRY(repository_add(repository, name, (uint64_t)size, id));
    }
    return STATUS_OK;
}

static Status list_files(Repository *repository, HttpResponse *response) {
    const HubSettings *settings = &repository->settings;
    char url[URL_BYTES];
    json_t *json;
    if (!*repository->commit) {
        snprintf(url, sizeof url, "%s/api/models/%s/revision/main", settings->endpoint, settings->repository);
        TRY(fetch_json(repository, url, &json, response));
        Status status = pin_commit(repository, json_string_value(json_object_get(json, "sha")));
        json_decref(json);
        TRY(status);
    }
    int length = snprintf(url, sizeof url, "%s/api/models/%s/tree/%s?recursive=true&expand=false",
                          settings->endpoint, settings->repository, repository->commit);
    char *query = memrchr(url, '?', (size_t)length);
    for (int page = 0; page < MAX_PAGES; page++) {
        TRY(fetch_json(repository, url, &json, response));
        Status status = add_page(repository, json);
        json_decref(json);
        /* Only the link's query is used: a mirror's links often point at the hub that it mirrors. */
        const char *next_query = strchr(response->next_page, '?');
        if (status != STATUS_OK || !next_query)
            return status;
        snprintf(query, sizeof url - (size_t)(query - url), "%s", next_query);
    }
    return FAIL(STATUS_DAMAGED, "the hub's list of files does not end");
}

Status repository_list(Repository *repository, const char *expected_file) {
    HttpResponse response;
    Status status = list_files(repository, &response);
    repository->listed = status == STATUS_OK;
    if (status == STATUS_OK || status == STATUS_CANCELLED || response.unreachable || !expected_file)
        return repository_blame(repository, NULL, status);
    char cause[1024];
    snprintf(cause, sizeof cause, "%s", error_message());
    json_object_clear(repository->files);
    TRY(repository_blame(repository, NULL, ask_by_name(repository, expected_file)));
    return repository_known_file(repository, expected_file).name
               ? STATUS_OK
               : repository_blame(repository, NULL, FAIL(status, "%s", cause));
}
