/* What every cmocka suite includes: cmocka itself, status assertions and scratch files. */
#ifndef TESTS_UNIT_SUPPORT_H
#define TESTS_UNIT_SUPPORT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "io/base/error.h"

#define assert_ok(call) check_status((call), STATUS_OK, "", __FILE__, __LINE__)
/* The call fails with this status, and its message contains `words`. */
#define assert_fails(call, status, words) check_status((call), (status), (words), __FILE__, __LINE__)
void check_status(Status actual, Status expected, const char *words, const char *file, int line);
/* The same for the public functions. */
#define assert_done(call) assert_ok((Status)(call))
#define assert_refused(call, status, words) assert_fails((Status)(call), (Status)(status), words)

/* cmocka's own takes NaN and infinity to be near anything. */
#undef assert_float_equal
#define assert_float_equal(actual, expected, tolerance)                                                      \
    check_near(actual, expected, tolerance, __FILE__, __LINE__)
void check_near(float actual, float expected, float tolerance, const char *file, int line);

/* The returned paths last until the process ends. */

/* A path in a folder that is removed at exit. Parent folders in `name` are created. */
const char *scratch_path(const char *name);
const char *scratch_file(const char *name, const void *data, size_t size);
/* A file of this repository. */
const char *source_path(const char *name);
/* A file under ../shared. Without it the test is skipped, or fails when CI is set. */
const char *shared_path(const char *name);

/* For a main function. Runs the tests whose names match the argument, a pattern, or all if there is none.
 * With
 * --list it prints their names instead, so that each can be given a process of its own. */
int run_named_tests(const struct CMUnitTest *tests, size_t count, int argc, char **argv);

/* A small seeded generator, so that a failure repeats. */
uint32_t next_random(uint64_t *state);

#endif
