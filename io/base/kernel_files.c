#include "io/base/kernel_files.h"

#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void kernel_file_read(const char *folder, const char *name, char text[KERNEL_FILE_BYTES]) {
    char path[PATH_MAX];
    bool fits = snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path;
    int descriptor = fits ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    ssize_t length = 0;
    if (descriptor >= 0) {
        length = read(descriptor, text, KERNEL_FILE_BYTES - 1);
        close(descriptor);
    }
    text[length > 0 ? length : 0] = '\0';
}

uint64_t kernel_file_word(const char *folder, const char *name, const char *key, int index,
                          uint64_t fallback) {
    char text[KERNEL_FILE_BYTES];
    kernel_file_read(folder, name, text);
    char *lines = text;
    while (lines) {
        char *line = strsep(&lines, "\n");
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        char *rest;
        char *word = strtok_r(line + strlen(key), " \t", &rest);
        for (; word && index > 0; index--)
            word = strtok_r(NULL, " \t", &rest);
        return word && *word >= '0' && *word <= '9' ? strtoull(word, NULL, 10) : fallback;
    }
    return fallback;
}
