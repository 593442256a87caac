#include "formats/hub/small_files.h"

#include <nettle/base16.h>
#include <nettle/sha1.h>
#include <nettle/version.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats/hub/sha256.h"
#include "io/file.h"

enum { GIT_ID_DIGITS = 2 * SHA1_DIGEST_SIZE, ATTEMPTS = 3 };

static bool has_suffix(const char *name, const char *suffix) {
    const char *dot = strrchr(name, '.');
    return dot && strcasecmp(dot, suffix) == 0;
}

bool is_small_file(const RepositoryFile *file) {
    return file->size <= MAX_SMALL_FILE_BYTES && !has_suffix(file->name, ".gguf") &&
           !has_suffix(file->name, ".safetensors");
}

/* Git names a file by the SHA-1 of "blob", its size, a NUL and its content. */
static void compute_git_id(const void *data, uint64_t size, char hex[GIT_ID_DIGITS + 1]) {
    char header[32];
    int length = snprintf(header, sizeof header, "blob %llu", (unsigned long long)size);
    struct sha1_ctx hash;
    uint8_t digest[SHA1_DIGEST_SIZE];
    sha1_init(&hash);
    sha1_update(&hash, (size_t)length + 1, (const uint8_t *)header);
    sha1_update(&hash, size, data);
#if NETTLE_VERSION_MAJOR >= 4
    sha1_digest(&hash, digest);
#else
    sha1_digest(&hash, sizeof digest, digest);
#endif
    base16_encode_update(hex, sizeof digest, digest);
    hex[GIT_ID_DIGITS] = '\0';
}

static bool matches_id(const RepositoryFile *file, const void *data) {
    char hex[SHA256_HEX_DIGITS + 1];
    if (is_hex_word(file->id, GIT_ID_DIGITS)) {
        compute_git_id(data, file->size, hex);
    } else if (is_hex_word(file->id, SHA256_HEX_DIGITS)) {
        Sha256 hash;
        sha256_start(&hash);
        sha256_add(&hash, data, file->size);
        sha256_finish(&hash, hex);
    } else {
        return true;
    }
    return strcmp(hex, file->id) == 0;
}

bool small_file_is_intact(const RepositoryFile *file, const char *path) {
    File *stored;
    char *data = NULL;
    if (!file->id)
        return true;
    if (file_open(path, &stored) != STATUS_OK)
        return false;
    bool intact = stored->size == file->size &&
                  file_read_all(stored, MAX_SMALL_FILE_BYTES, &data) == STATUS_OK && matches_id(file, data);
    free(data);
    file_close(stored);
    return intact;
}

static Status copy_piece(void *destination, uint64_t offset, const void *data, size_t size) {
    memcpy((char *)destination + offset, data, size);
    return STATUS_OK;
}

Status small_file_fetch(const Repository *repository, const RepositoryFile *file, void *data) {
    char url[URL_BYTES];
    TRY(repository_url(repository, file->name, url));
    HttpRequest request = {.kind = HTTP_RESUME,
                           .url = url,
                           .end = file->size,
                           .file_size = file->size,
                           .write = copy_piece,
                           .user = data};
    for (int attempt = 1;; attempt++) {
        HttpResponse response;
        if (file->size > 0)
            TRY(http_fetch(repository->http, &request, &response));
        if (matches_id(file, data))
            return STATUS_OK;
        if (attempt == ATTEMPTS)
            return FAIL(STATUS_DAMAGED,
                        "what arrived did not have the hub's checksum %s, %d times in a row; check any proxy "
                        "or mirror",
                        file->id, ATTEMPTS);
        report_note("%s arrived damaged; fetching it again", file->name);
    }
}
