/* Reads the small text files under /proc and /sys. Nothing here allocates, so it is safe while tokens are
 * generated. */
#ifndef IO_BASE_KERNEL_FILES_H
#define IO_BASE_KERNEL_FILES_H

#include <stdint.h>

enum { KERNEL_FILE_BYTES = 16 << 10 };

/* Leaves an empty text if there is no such file. */
void kernel_file_read(const char *folder, const char *name, char text[KERNEL_FILE_BYTES]);
/* Finds the first line that starts with `key`, and returns the number in word `index` after the key. A
 * missing file or key, "max" and "-1" all give `fallback`. */
uint64_t kernel_file_word(const char *folder, const char *name, const char *key, int index,
                          uint64_t fallback);

static inline uint64_t kernel_file_number(const char *folder, const char *name, const char *key,
                                          uint64_t fallback) {
    return kernel_file_word(folder, name, key, 0, fallback);
}

#endif
