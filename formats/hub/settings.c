#include "formats/hub/settings.h"

#include <ctype.h>
#include <errno.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "formats/hub/hub.h"
#include "formats/hub/spec.h"
#include "io/file.h"

enum { DEFAULT_STALL_SECONDS = 60 };

/* A variable that is empty counts as unset. */
static const char *variable_or(const char *name, const char *fallback) {
    const char *value = getenv(name);
    return value && *value ? value : fallback;
}

/* Joins `folder` and `tail`. A leading ~ is expanded here, since env files and service managers leave it. */
static Status expand_path(char path[PATH_MAX], const char *folder, const char *tail) {
    const char *home = "";
    struct passwd entry;
    struct passwd *found = NULL;
    char buffer[4096];
    if (folder[0] == '~' && (folder[1] == '/' || folder[1] == '\0')) {
        folder++;
        home = variable_or("HOME", NULL);
        if (!home && getpwuid_r(getuid(), &entry, buffer, sizeof buffer, &found) == 0 && found)
            home = found->pw_dir;
        if (!home)
            return FAIL(STATUS_INVALID, "there is no home folder to keep downloads in; set HF_HOME");
    }
    if (snprintf(path, PATH_MAX, "%s%s%s", home, folder, tail) >= PATH_MAX)
        return FAIL_SYSTEM(ENAMETOOLONG, "%s", folder);
    return STATUS_OK;
}

/* Finds the path that `chosen` gives, or else `tail` under Hugging Face's home. That folder is shared with
 * huggingface_hub, so its rules apply here and not those of user_cache_path. */
static Status find_path(char path[PATH_MAX], const char *chosen, const char *tail) {
    if (chosen)
        return expand_path(path, chosen, "");
    if (variable_or("HF_HOME", NULL))
        return expand_path(path, variable_or("HF_HOME", ""), tail);
    char longer[32];
    snprintf(longer, sizeof longer, "/huggingface%s", tail);
    return expand_path(path, variable_or("XDG_CACHE_HOME", "~/.cache"), longer);
}

static Status keep_token(HubSettings *settings, const char *text, const char *origin) {
    text += strspn(text, " \t\r\n");
    size_t length = 0;
    while (isgraph((unsigned char)text[length]))
        length++;
    if (length >= sizeof settings->token || text[length + strspn(text + length, " \t\r\n")] != '\0')
        return FAIL(STATUS_INVALID, "%s does not hold an access token: a token is a single word", origin);
    memcpy(settings->token, text, length);
    return STATUS_OK;
}

static Status read_token(HubSettings *settings) {
    const char *token = variable_or("HF_TOKEN", variable_or("HUGGING_FACE_HUB_TOKEN", NULL));
    if (token)
        return keep_token(settings, token, "HF_TOKEN");
    char path[PATH_MAX];
    char *text;
    File *file;
    /* In a cache that several users share, the token file is often someone else's. */
    if (find_path(path, variable_or("HF_TOKEN_PATH", NULL), "/token") != STATUS_OK ||
        file_open(path, &file) != STATUS_OK)
        return STATUS_OK;
    Status status = file_read_all(file, sizeof settings->token, &text);
    if (status == STATUS_OK)
        status = keep_token(settings, text, path);
    free(text);
    file_close(file);
    return status;
}

static Status read_endpoint(HubSettings *settings) {
    const char *endpoint = variable_or("HF_ENDPOINT", "https://huggingface.co");
    size_t length = strlen(endpoint);
    while (length > 0 && endpoint[length - 1] == '/')
        length--;
    if (length < sizeof settings->endpoint)
        memcpy(settings->endpoint, endpoint, length);
    if (strncmp(settings->endpoint, "https://", 8) != 0 && strncmp(settings->endpoint, "http://", 7) != 0)
        return FAIL(STATUS_INVALID, "HF_ENDPOINT is '%s', which is not an https:// or http:// address",
                    endpoint);
    return STATUS_OK;
}

static bool is_true(const char *value) {
    return strcmp(value, "1") == 0 || strcasecmp(value, "true") == 0 || strcasecmp(value, "yes") == 0 ||
           strcasecmp(value, "on") == 0;
}

Status hub_cache_folder(char path[PATH_MAX]) {
    return find_path(path, variable_or("HF_HUB_CACHE", variable_or("HUGGINGFACE_HUB_CACHE", NULL)), "/hub");
}

Status hub_settings_read(const char *spec, HubSettings *settings) {
    double stall_seconds = strtod(variable_or("HF_HUB_DOWNLOAD_TIMEOUT", "0"), NULL);
    *settings = (HubSettings){
        .ca_file = variable_or("CURL_CA_BUNDLE",
                               variable_or("REQUESTS_CA_BUNDLE", variable_or("SSL_CERT_FILE", NULL))),
        .ca_folder = variable_or("SSL_CERT_DIR", NULL),
        .stall_seconds = stall_seconds > 0 ? stall_seconds : DEFAULT_STALL_SECONDS,
        .offline = is_true(variable_or("HF_HUB_OFFLINE", "")),
    };
    TRY(read_endpoint(settings));
    TRY(spec_parse(spec, settings));
    TRY(hub_cache_folder(settings->cache));
    return read_token(settings);
}

bool hub_names_only_repository(const char *name, char spec[HUB_BARE_SPEC_BYTES]) {
    HubSettings settings;
    if (!hub_is_spec(name) || hub_settings_read(name, &settings) != STATUS_OK || *settings.quant)
        return false;
    snprintf(spec, HUB_BARE_SPEC_BYTES, HUB_SPEC_PREFIX "%s", settings.repository);
    return true;
}
