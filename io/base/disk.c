#include "io/base/disk.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "io/base/basics.h"
#include "io/base/kernel_files.h"

bool user_cache_path(const char *name, char path[PATH_MAX]) {
    const char *base = getenv("XDG_CACHE_HOME");
    const char *below = "";
    /* The XDG specification says to ignore a relative path. */
    if (!base || *base != '/') {
        base = getenv("HOME");
        below = "/.cache";
    }
    if (!base || *base != '/')
        return false;
    return snprintf(path, PATH_MAX, "%s%s/offload%s%s", base, below, *name ? "/" : "", name) < PATH_MAX;
}

Status make_parent_folders_with_mode(const char *path, mode_t mode) {
    char folder[PATH_MAX];
    if (snprintf(folder, sizeof folder, "%s", path) >= (int)sizeof folder)
        return FAIL_SYSTEM(ENAMETOOLONG, "%s", path);
    char *below_root = folder + strspn(folder, "/");
    for (char *slash = strchr(below_root, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(folder, mode) != 0 && errno != EEXIST)
            return FAIL_SYSTEM(errno, "%s: cannot create the folder", folder);
        *slash = '/';
    }
    return STATUS_OK;
}

Status make_parent_folders(const char *path) {
    return make_parent_folders_with_mode(path, 0777);
}

bool disk_free_bytes(int descriptor, uint64_t *bytes) {
    struct statvfs disk;
    if (fstatvfs(descriptor, &disk) != 0 || disk.f_blocks == 0)
        return false;
    *bytes = (uint64_t)disk.f_bavail * disk.f_frsize;
    return true;
}

/* A SATA disk takes 32 commands at once. The size is cautious, so that it holds for most controllers. */
static const DiskQueue SATA_QUEUE = {.requests = 32, .request_bytes = 512 << 10};

/* Only a device that takes requests itself has the folder "mq". A volume passes its reads on to others. */
static bool read_disk_queue(const char *disk, DiskQueue *queue) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/mq", disk) >= (int)sizeof path || access(path, F_OK) != 0)
        return false;
    uint64_t requests = kernel_file_number(disk, "queue/nr_requests", "", 0);
    /* At worst, each page of a buffer is a segment of its own. */
    uint64_t page_bytes = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t bytes = min_u64(kernel_file_number(disk, "queue/max_sectors_kb", "", 0) * KIB,
                             kernel_file_number(disk, "queue/max_segments", "", 0) * page_bytes);
    *queue =
        (DiskQueue){.requests = min_u64(requests, UINT32_MAX), .request_bytes = min_u64(bytes, UINT32_MAX)};
    return requests > 0 && bytes > 0;
}

DiskQueue disk_queue_of(const char *root, dev_t device) {
    /* A partition's folder lies in that of its disk. */
    static const char *const places[] = {".", ".."};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        char disk[PATH_MAX];
        DiskQueue queue;
        int length = snprintf(disk, sizeof disk, "%s/sys/dev/block/%u:%u/%s", root, major(device),
                              minor(device), places[i]);
        if (length < (int)sizeof disk && read_disk_queue(disk, &queue))
            return queue;
    }
    return SATA_QUEUE;
}
