#include "formats/hub/spec.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats/hub/hub.h"
#include "formats/hub/quant.h"
#include "formats/hub/settings.h"
#include "io/base/basics.h"

enum { MAX_NAME_LENGTH = 96 }; /* as in huggingface_hub's validate_repo_id */

/* Returns what follows `prefix`, or NULL if the text does not start with it. */
static const char *after(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

static bool is_url(const char *text) {
    return after(text, "https://") || after(text, "http://");
}

bool hub_is_spec(const char *model) {
    return after(model, HUB_SPEC_PREFIX) || is_url(model);
}

/* Returns the length of the owner or model name that `text` starts with, or 0 if the hub would not allow it.
 */
static size_t name_length(const char *text) {
    size_t length = strspn(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-");
    bool allowed = length <= MAX_NAME_LENGTH && *text != '.' && *text != '-' &&
                   !memmem(text, length, "--", 2) && !memmem(text, length, "..", 2);
    return allowed ? length : 0;
}

/* Returns the length of the OWNER/NAME that `text` starts with, or 0. */
static size_t repository_length(const char *text) {
    size_t owner = name_length(text);
    if (owner == 0 || text[owner] != '/')
        return 0;
    size_t name = name_length(text + owner + 1);
    return name > 0 ? owner + 1 + name : 0;
}

bool hub_resembles_repository(const char *name) {
    static const char *const file_endings[] = {".gguf", ".safetensors", ".pack", ".json"};
    size_t length = repository_length(name);
    if (length == 0 || name[length] != '\0')
        return length > 0 && name[length] == ':';
    const char *ending = strrchr(name, '.');
    for (size_t i = 0; ending && i < COUNT_OF(file_endings); i++)
        if (strcasecmp(ending, file_endings[i]) == 0)
            return false;
    return true;
}

/* Reads OWNER/NAME[:QUANT]. */
static bool parse_plain_name(const char *text, HubSettings *settings) {
    size_t length = repository_length(text);
    if (length == 0)
        return false;
    const char *quant = after(text + length, ":");
    if (text[length] != '\0' && (!quant || !*quant || strlen(quant) >= sizeof settings->quant))
        return false;
    snprintf(settings->repository, sizeof settings->repository, "%.*s", (int)length, text);
    snprintf(settings->quant, sizeof settings->quant, "%s", quant ? quant : "");
    return true;
}

/* Returns what follows the hub's own part of an address, or NULL if it is another site's. */
static const char *path_at_hub(const char *url, const char *endpoint) {
    const char *const sites[] = {endpoint,        "https://huggingface.co", "https://www.huggingface.co",
                                 "https://hf.co", "http://huggingface.co",  "http://hf.co"};
    for (size_t i = 0; i < COUNT_OF(sites); i++) {
        const char *rest = after(url, sites[i]);
        if (rest && *rest == '/')
            return rest + 1;
    }
    return NULL;
}

/* Undoes the %XX escapes, and drops the query, the fragment and a final slash. Returns false if it is too
 * long.
 */
static bool decode_path(const char *text, char *path, size_t size) {
    size_t end = strcspn(text, "?#");
    if (end >= size)
        return false;
    size_t length = 0;
    for (size_t at = 0; at < end; at++) {
        path[length] = text[at];
        if (text[at] == '%' && isxdigit((uint8_t)text[at + 1]) && isxdigit((uint8_t)text[at + 2])) {
            char digits[] = {text[at + 1], text[at + 2], '\0'};
            path[length] = (char)strtoul(digits, NULL, 16);
            at += 2;
        }
        length++;
    }
    if (length > 0 && path[length - 1] == '/')
        length--;
    path[length] = '\0';
    return true;
}

/* Turns the file or folder that a page shows into a quant. A GGUF file stands for its model, a folder for the
 * type that it is named after, and any other file at the top for the repository's default model. */
static void choose_by_page(const char *shown, bool is_folder, HubSettings *settings) {
    GgufName gguf;
    const char *slash = strrchr(shown, '/');
    bool is_gguf = gguf_name_parse(shown, &gguf);
    if (is_gguf && gguf.part > 1)
        gguf_part_name(&gguf, 1, settings->quant, sizeof settings->quant);
    else if (is_folder && slash)
        snprintf(settings->quant, sizeof settings->quant, "%s", slash + 1);
    else if (is_gguf || is_folder || slash)
        snprintf(settings->quant, sizeof settings->quant, "%s", shown);
}

/* Reads SITE/OWNER/NAME[/VIEW/REVISION[/PATH]]. */
static Status parse_url(const char *url, HubSettings *settings) {
    static const char *const views[] = {"/tree/", "/blob/", "/resolve/", "/raw/"};
    const char *encoded = path_at_hub(url, settings->endpoint);
    if (!encoded)
        return FAIL(STATUS_INVALID, "%s: this is not an address at %s; download the file, or set HF_ENDPOINT",
                    url, settings->endpoint);
    char path[sizeof settings->quant];
    if (!decode_path(encoded, path, sizeof path))
        return FAIL(STATUS_INVALID, "%s: the address is too long", url);
    if (parse_plain_name(path, settings))
        return STATUS_OK;
    size_t length = repository_length(path);
    const char *revision = NULL;
    for (size_t i = 0; length > 0 && !revision && i < COUNT_OF(views); i++)
        revision = after(path + length, views[i]);
    if (!revision)
        return FAIL(STATUS_INVALID, "%s: this is not the address of a model, or of a file or folder in one",
                    url);
    const char *shown = after(revision, "main/");
    if (!shown && strcmp(revision, "main") != 0)
        return FAIL(STATUS_UNSUPPORTED,
                    "%s: only the branch main can be fetched; get another with `hf download --revision`",
                    url);
    snprintf(settings->repository, sizeof settings->repository, "%.*s", (int)length, path);
    if (shown)
        choose_by_page(shown, after(path + length, "/tree/") != NULL, settings);
    return STATUS_OK;
}

Status spec_parse(const char *spec, HubSettings *settings) {
    const char *name = after(spec, HUB_SPEC_PREFIX);
    if (is_url(spec))
        return parse_url(spec, settings);
    /* The flag -hf puts the prefix before whatever it is given. */
    if (name && is_url(name))
        return parse_url(name, settings);
    if (name && parse_plain_name(name, settings))
        return STATUS_OK;
    return FAIL(STATUS_INVALID, "%s: a model on the hub is named hf:OWNER/NAME or hf:OWNER/NAME:QUANT", spec);
}
