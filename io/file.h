/* Read-only files, local or remote, and the few ways in which the project writes small ones. */
#ifndef IO_FILE_H
#define IO_FILE_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "io/base/disk.h"
#include "io/base/error.h"

/* Offsets, lengths and addresses of direct reads are multiples of this. */
enum { DIRECT_ALIGNMENT = 4096 };
/* A read fails once it has ended this many times in a row with EINTR or EAGAIN. */
enum { MAX_READ_TRIES = 64 };

typedef struct File File;
typedef struct SegmentMap SegmentMap;

/* How a file that is not on this machine is read. */
typedef struct {
    Status (*read)(const File *file, uint64_t offset, void *data, size_t size);
    void (*close)(File *file);
} RemoteFileOps;

struct File {
    char *path; /* for messages */
    uint64_t size;
    int64_t modified_ns;
    int fd;         /* -1 when remote or segmented */
    int direct_fd;  /* -1 unless file_enable_direct succeeded */
    bool direct;    /* whether the read queue uses direct_fd */
    DiskQueue disk; /* of a local file */
    const RemoteFileOps *remote;
    void *remote_state;
    SegmentMap *segments; /* NULL unless its bytes are the checked segments of other files */
};

/* A run of bytes in a file. */
typedef struct {
    File *file;
    uint64_t offset, length;
} Extent;

Status file_open(const char *path, File **file);
/* On success the file owns `state` and passes it to ops->close. */
Status file_open_remote(const char *name, uint64_t size, const RemoteFileOps *ops, void *state, File **file);
/* Opens the file that a map's segments make up. The map must be sealed, and the file keeps a reference to it.
 */
Status file_open_segmented(const char *name, SegmentMap *map, File **file);
void file_close(File *file);

/* Reads exactly `size` bytes through the page cache. */
Status file_read(const File *file, uint64_t offset, void *data, size_t size);
/* The same for aligned blocks of a local file, but around the page cache if the file is direct. */
Status file_read_aligned(const File *file, uint64_t offset, void *data, size_t size);
/* Reads a whole text of at most `limit` bytes, and adds a NUL. Refuses UTF-16, and what a failed download
 * leaves. The caller frees *text. */
Status file_read_all(const File *file, uint64_t limit, char **text);
/* Sets and returns the error for a file that ends before `needed` bytes. */
Status file_fail_truncated(const File *file, uint64_t needed);
/* What a failed download has left in place of a file, in words that include the remedy; else NULL. `head`
 * holds the file's first bytes and a NUL. */
const char *failed_download(const char *head, uint64_t size);
/* Whether a local file has been written to since it was opened. Ask after reading: a write moves the file's
 * time before its bytes. Renaming another file over it, or deleting it, changes nothing. */
bool file_has_changed(const File *file);
Status file_fail_changed(const File *file);

/* Opens direct_fd if O_DIRECT works here and returns what a buffered read does. */
bool file_enable_direct(File *file);

/* Writes under a temporary name, syncs and renames: a reader sees the old content or the new. */
Status file_replace(const char *path, const void *data, size_t size);

#endif
