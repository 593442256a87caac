#include "runtime/programs/common/unnamed_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

int private_folder_open(char *path) {
    for (char *slash = path; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    return mkdir(path, 0700) == 0 || errno == EEXIST ? open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
}

int unnamed_files_folder(char path[PATH_MAX]) {
    const char *base = getenv("XDG_CACHE_HOME"), *below = "";
    if (!base || *base != '/') {
        base = getenv("HOME");
        below = "/.cache";
    }
    int length = snprintf(path, PATH_MAX / 2, "%s%s/offload", base ? base : "", below);
    errno = ENOENT;
    return *path == '/' && base && length < PATH_MAX / 2 ? private_folder_open(path) : -1;
}

/* Network file systems lack O_TMPFILE. The name is gone before anything is written. */
int unnamed_file_create(void) {
    char path[PATH_MAX];
    int folder = unnamed_files_folder(path);
    if (folder < 0)
        return -1;
    close(folder);
    snprintf(path + strlen(path), PATH_MAX / 2, "/unnamed-XXXXXX");
    int file = mkostemp(path, O_CLOEXEC);
    if (file >= 0)
        unlink(path);
    return file;
}
