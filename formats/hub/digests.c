#include "formats/hub/digests.h"

#include <string.h>

#include "formats/hub/resolve.h"

Status hub_find_digests(const char *spec, const Folder *folder, File *const *files, size_t count,
                        Digest *digests) {
    Repository *repository = NULL;
    Status status = STATUS_OK;
    for (size_t i = 0; i < count && status == STATUS_OK; i++) {
        RepositoryFile found;
        digests[i] = (Digest){0};
        if (!files[i]->remote)
            continue;
        if (!repository)
            TRY(repository_resolve(spec, NULL, &repository));
        status = repository_find(repository, files[i]->path + strlen(folder->path) + 1, &found);
        if (status == STATUS_OK && found.name && found.id && is_hex_word(found.id, SHA256_HEX_DIGITS))
            memcpy(digests[i].hex, found.id, SHA256_HEX_DIGITS);
    }
    if (repository)
        repository_close(repository);
    return status;
}
