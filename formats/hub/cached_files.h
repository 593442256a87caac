/* Finds the files that one repository has in the cache, and sorts them into downloads. A download is one GGUF
 * with all its parts, or all the other files together, or the unfinished ones; in each case of every
 * revision.
 */
#ifndef FORMATS_HUB_CACHED_FILES_H
#define FORMATS_HUB_CACHED_FILES_H

#include <sys/stat.h>

#include "formats/hub/repository.h"

/* A GGUF's download is known by the name of its first part, and the two other kinds by these. */
#define OTHER_FILES ""
#define UNFINISHED_FILES "incomplete"

typedef struct {
    char *path;          /* in a snapshot; or among the blobs, if it is unfinished */
    char *download;      /* which one it belongs to */
    char *blob;          /* the blob of this repository that it links to, or NULL */
    size_t root_length;  /* of the part of `path` that is its snapshot's folder */
    struct stat content; /* of what `path` leads to; all zero for a broken link */
} CachedFile;

typedef struct {
    CachedFile *files;
    size_t count, capacity;
    const char **downloads; /* each one once, sorted */
    size_t download_count;
} CachedFiles;

/* Fails if a folder cannot be read, since a link in it may share a blob. Release the list on failure too. */
Status cached_files_find(const Repository *repository, CachedFiles *cached);
void cached_files_release(CachedFiles *cached);

/* Returns whether two files lead to the same bytes on disk. */
bool cached_files_share_content(const CachedFile *first, const CachedFile *second);

#endif
