/* Preloaded into the server, makes each layer of a state or checkpoint take longer to write than the server
 * gives to saving between two passes. It reports each such write on stderr. */
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Smaller writes are headers, or the tokens of a short conversation. */
enum { LEAST_LAYER_BYTES = 4096, MICROSECONDS_PER_LAYER = 60000 };

/* The main thread saves into files that have no names. Other threads keep long replies in such files too. */
static bool is_being_saved(FILE *stream) {
    char link[32];
    char path[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fileno(stream));
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, "(deleted)") && gettid() == getpid();
}

size_t fwrite(const void *ptr, size_t size, size_t n, FILE *s) {
    if (size * n >= LEAST_LAYER_BYTES && is_being_saved(s)) {
        /* A trace that goes to stderr then shows which tokens came before this write. */
        fflush(NULL);
        dprintf(STDERR_FILENO, "slow-saves: a layer\n");
        usleep(MICROSECONDS_PER_LAYER);
    }
    flockfile(s);
    size_t written = fwrite_unlocked(ptr, size, n, s);
    funlockfile(s);
    return written;
}
