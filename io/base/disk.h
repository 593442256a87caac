/* Where offload keeps files of its own, how much room a disk has for them, and how many reads it can queue.
 */
#ifndef IO_BASE_DISK_H
#define IO_BASE_DISK_H

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "io/base/error.h"

/* Writes the path of `name` in offload's part of the user's cache folder, or of that part itself if `name` is
 * empty. Returns false if the user has no cache folder. */
bool user_cache_path(const char *name, char path[PATH_MAX]);

/* Creates every folder that the path names before its last slash. */
Status make_parent_folders_with_mode(const char *path, mode_t mode);
/* The same, with the permissions that the umask leaves. */
Status make_parent_folders(const char *path);

/* Finds the bytes that this user may still write to the disk of an open file or folder. Returns false if that
 * is unknown: some network and FUSE file systems report no size at all. */
bool disk_free_bytes(int descriptor, uint64_t *bytes);

/* A thread that hands the kernel more requests than a disk's queue holds is put to sleep until there is room.
 */
typedef struct {
    uint32_t requests;
    uint32_t request_bytes; /* a longer read may take several requests */
} DiskQueue;

/* Returns the queue of the block device with this number, as fstat gives it for a file. Where that is
 * unknown, as on Btrfs or an encrypted volume, it is taken to be a SATA disk's. `root` is "", or a folder
 * with a /sys of its own. */
DiskQueue disk_queue_of(const char *root, dev_t device);

#endif
