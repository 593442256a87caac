/* --cache-list and --cache-remove: shows and deletes downloaded models. */
#include "io/base/report.h"
#include "runtime/programs/run/run.h"

static void print_download(void *user, const char *name, uint64_t bytes) {
    (void)user;
    printf("%11s  %s\n", size_text(bytes).text, name);
}

int run_downloads(const RunFlags *flags) {
    if (flags->cache_list)
        return console_check(offload_download_list(print_download, NULL));
    uint64_t freed_bytes;
    int status = console_check(offload_download_remove(flags->cache_remove, &freed_bytes));
    if (status == EXIT_DONE)
        printf("removed %s, which freed %s\n", flags->cache_remove, size_text(freed_bytes).text);
    return status;
}
