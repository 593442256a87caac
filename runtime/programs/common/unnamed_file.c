#include "runtime/programs/common/unnamed_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "io/base/disk.h"

int private_folder_open(const char *path) {
    /* If a parent cannot be made, the next call fails too, and sets errno. */
    make_parent_folders_with_mode(path, 0700);
    return mkdir(path, 0700) == 0 || errno == EEXIST ? open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
}

int unnamed_files_folder(char path[PATH_MAX]) {
    if (!user_cache_path("", path)) {
        snprintf(path, PATH_MAX, "~/.cache/offload"); /* for the caller's message */
        errno = ENOENT;
        return -1;
    }
    return private_folder_open(path);
}

/* Network file systems lack O_TMPFILE. The name is gone before anything is written. */
int unnamed_file_create(void) {
    char path[PATH_MAX];
    int folder = unnamed_files_folder(path);
    if (folder < 0)
        return -1;
    close(folder);
    if (!user_cache_path("unnamed-XXXXXX", path)) {
        errno = ENAMETOOLONG;
        return -1;
    }
    int file = mkostemp(path, O_CLOEXEC);
    if (file >= 0)
        unlink(path);
    return file;
}
