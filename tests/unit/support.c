#include "tests/unit/support.h"

#include <float.h>
#include <ftw.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "io/file.h"

typedef struct KeptPath {
    struct KeptPath *next;
    char text[];
} KeptPath;

static KeptPath *kept_paths;
static char scratch_folder[] = "offload-test-XXXXXX";

void check_status(Status actual, Status expected, const char *words, const char *file, int line) {
    if (actual == expected && (actual == STATUS_OK || strstr(error_message(), words)))
        return;
    print_error("status %d (%s), expected %d (%s)\n", actual, actual ? error_message() : "", expected, words);
    _fail(file, line);
}

void check_near(float actual, float expected, float tolerance, const char *file, int line) {
    if (isfinite(expected) && fabsf(actual - expected) <= fmaxf(tolerance, FLT_EPSILON * fabsf(expected)))
        return;
    print_error("%g is not within %g of %g\n", actual, tolerance, expected);
    _fail(file, line);
}

static const char *keep_path(const char *folder, const char *name) {
    size_t size = strlen(folder) + strlen(name) + 2;
    KeptPath *path = malloc(sizeof *path + size);
    if (!path)
        abort();
    snprintf(path->text, size, "%s/%s", folder, name);
    path->next = kept_paths;
    kept_paths = path;
    return path->text;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static void remove_scratch_folder(void) {
    nftw(scratch_folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

/* The folder is under the build tree, since /tmp is often a tmpfs that refuses O_DIRECT. */
const char *scratch_path(const char *name) {
    if (strstr(scratch_folder, "XXXXXX")) {
        assert_non_null(mkdtemp(scratch_folder));
        atexit(remove_scratch_folder);
    }
    const char *path = keep_path(scratch_folder, name);
    assert_ok(make_parent_folders(path));
    return path;
}

const char *scratch_file(const char *name, const void *data, size_t size) {
    const char *path = scratch_path(name);
    assert_ok(file_replace(path, data, size));
    return path;
}

const char *source_path(const char *name) {
    const char *source = getenv("OFFLOAD_SOURCE");
    return keep_path(source ? source : ".", name);
}

const char *shared_path(const char *name) {
    const char *path = keep_path(source_path("../shared"), name);
    if (access(path, R_OK) != 0) {
        if (getenv("CI"))
            fail_msg("%s is missing", path);
        skip();
    }
    return path;
}

uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*state >> 32);
}

int run_named_tests(const struct CMUnitTest *tests, size_t count, int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "--list") == 0) {
        for (size_t i = 0; i < count; i++)
            puts(tests[i].name);
        return 0;
    }
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return _cmocka_run_group_tests("tests", tests, count, NULL, NULL) != 0;
}
