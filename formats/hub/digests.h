/* The SHA-256 that a hub states for the large files of a model. */
#ifndef FORMATS_HUB_DIGESTS_H
#define FORMATS_HUB_DIGESTS_H

#include "formats/hub/sha256.h"
#include "io/folder.h"

typedef struct {
    char hex[SHA256_HEX_DIGITS + 1];
} Digest;

/* Finds the digests of files in the folder that hub_open_remote gave for `spec`. A digest is empty where the
 * hub states none, and for a file in the cache, which was checked when it came. */
Status hub_find_digests(const char *spec, const Folder *folder, File *const *files, size_t count,
                        Digest *digests);

#endif
