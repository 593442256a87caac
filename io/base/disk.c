#include "io/base/disk.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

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
