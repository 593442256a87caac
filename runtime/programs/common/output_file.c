#include "runtime/programs/common/output_file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/programs/common/console.h"

/* Whether the file starts like a GGUF, a pack or a safetensors file. A slip of the hand must not cost a
 * download of many gigabytes. */
static bool holds_a_model(const char *path) {
    struct stat info;
    char head[10];
    FILE *file = stat(path, &info) == 0 && S_ISREG(info.st_mode) ? fopen(path, "rbe") : NULL;
    if (!file)
        return false;
    bool whole = fread(head, sizeof head, 1, file) == 1;
    fclose(file);
    return whole && (memcmp(head, "GGUF", 4) == 0 || memcmp(head, "OFFLPACK", 8) == 0 ||
                     memcmp(head + 4, "\0\0\0\0{\"", 6) == 0);
}

static bool is_same_file(int descriptor, const struct stat *other) {
    struct stat own;
    return fstat(descriptor, &own) == 0 && own.st_dev == other->st_dev && own.st_ino == other->st_ino;
}

/* Returns the descriptor through which the parent lets us write to this file, or -1. Opening /dev/stdout anew
 * would give a position of its own, at the start of whatever the shell has pointed it at. All of our own are
 * close-on-exec. */
static int find_inherited(const char *path) {
    struct stat wanted;
    DIR *descriptors = stat(path, &wanted) == 0 ? opendir("/proc/self/fd") : NULL;
    if (!descriptors)
        return -1;
    int found = -1;
    for (const struct dirent *entry; found < 0 && (entry = readdir(descriptors));) {
        int descriptor = entry->d_name[0] == '.' ? -1 : (int)strtol(entry->d_name, NULL, 10);
        if (is_same_file(descriptor, &wanted) && fcntl(descriptor, F_GETFD) == 0 &&
            (fcntl(descriptor, F_GETFL) & O_ACCMODE) != O_RDONLY)
            found = descriptor;
    }
    closedir(descriptors);
    return found;
}

int output_open(const char *path, Output *output) {
    *output = (Output){.path = path};
    if (!path)
        return EXIT_DONE;
    if (holds_a_model(path))
        return CONSOLE_FAIL("%s: this is a model file, and will not be overwritten", path);
    int inherited = find_inherited(path);
    output->created = access(path, F_OK) != 0;
    int descriptor = inherited >= 0 ? fcntl(inherited, F_DUPFD_CLOEXEC, 0)
                                    : open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    struct stat info = {0};
    if (descriptor >= 0 && fstat(descriptor, &info) == 0)
        output->stream = fdopen(descriptor, "wb");
    if (!output->stream)
        return CONSOLE_FAIL("%s: cannot write: %s", path, strerror(errno));
    output->replaces = inherited < 0 && S_ISREG(info.st_mode);
    return EXIT_DONE;
}

int output_protect(const Output *output, const char *path, const char *role) {
    struct stat other;
    if (!output->replaces || !path)
        return EXIT_DONE;
    bool exists = (strcmp(path, "-") == 0 ? fstat(STDIN_FILENO, &other) : stat(path, &other)) == 0;
    if (exists && is_same_file(fileno(output->stream), &other))
        return CONSOLE_FAIL("%s: this is %s, and will not be overwritten", output->path, role);
    return EXIT_DONE;
}

int output_start(Output *output) {
    output->started = true;
    if (output->replaces && ftruncate(fileno(output->stream), 0) != 0)
        return CONSOLE_FAIL("%s: cannot write: %s", output->path, strerror(errno));
    return EXIT_DONE;
}

int output_close(const Output *output) {
    if (!output->stream)
        return EXIT_DONE;
    if (output->created && !output->started)
        unlink(output->path);
    bool failed_earlier = ferror(output->stream);
    if (fclose(output->stream) != 0)
        return CONSOLE_FAIL("%s: cannot write: %s", output->path, strerror(errno));
    return failed_earlier ? CONSOLE_FAIL("%s: cannot write all of it; is the disk full?", output->path)
                          : EXIT_DONE;
}
