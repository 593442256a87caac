#include "tests/unit/support.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cache/policy/profile.h"
#include "io/file.h"

static const CacheShape SHAPE = {.layers = 2, .experts = 3, .top_k = 1};
static const uint64_t MODEL = 0x1122334455667788;
static const char NAME[] = "cache/offload/1122334455667788.profile";
static const float USAGE[] = {0.75f, 0, 0.25f, 0, 0.5f, 0.5f};

/* Written from the specification. Every later release must go on reading it. */
static const unsigned char VERSION_1[] = {
    0x4f, 0x46, 0x4c, 0x44, 0x50, 0x52, 0x4f, 0x46, 0xa5, 0xae, 0xfc, 0xa2, 0x2a, 0xe6, 0xa1,
    0xb8, 0x01, 0x00, 0x00, 0x00, 0x02, 0x00, 0x00, 0x00, 0x03, 0x00, 0x00, 0x00, 0x01, 0x00,
    0x00, 0x00, 0x88, 0x77, 0x66, 0x55, 0x44, 0x33, 0x22, 0x11, 0x00, 0x00, 0x80, 0x40, 0x00,
    0x00, 0x00, 0x00, 0x00, 0x00, 0x40, 0x3f, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x80, 0x3e,
    0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x3f, 0x00, 0x00, 0x00, 0x3f,
};

static void point_at_scratch(const char *variable, const char *name) {
    char *path = realpath(scratch_path(name), NULL);
    assert_true(path && setenv(variable, path, 1) == 0);
    free(path);
}

static int start(void **state) {
    unlink(scratch_path(NAME));
    point_at_scratch("XDG_CACHE_HOME", "cache");
    return profile_create(SHAPE, (Profile **)state);
}

static int finish(void **state) {
    profile_destroy(*state);
    return 0;
}

static void record_four_tokens(Profile *profile) {
    profile_record(profile, 0, (const uint16_t[]){0, 2, 0, 0}, 4);
    profile_record(profile, 1, (const uint16_t[]){1, 2, 2, 1}, 4);
}

static void reads_version_1(void **state) {
    assert_false(profile_load(*state, MODEL));
    scratch_file(NAME, VERSION_1, sizeof VERSION_1);
    assert_true(profile_load(*state, MODEL));
    assert_memory_equal(profile_usage(*state), USAGE, sizeof USAGE);
}

static void writes_version_1(void **state) {
    assert_false(profile_save(*state, MODEL));
    record_four_tokens(*state);
    assert_true(profile_save(*state, MODEL));
    File *file;
    unsigned char written[sizeof VERSION_1];
    assert_ok(file_open(scratch_path(NAME), &file));
    assert_int_equal(file->size, sizeof written);
    assert_ok(file_read(file, 0, written, sizeof written));
    file_close(file);
    assert_memory_equal(written, VERSION_1, sizeof written);
}

static void ignores_damaged_and_stale_files(void **state) {
    profile_record(*state, 0, (const uint16_t[]){1}, 1);
    for (size_t at = 0; at < sizeof VERSION_1; at++) {
        unsigned char damaged[sizeof VERSION_1];
        memcpy(damaged, VERSION_1, sizeof damaged);
        damaged[at] ^= 1;
        scratch_file(NAME, damaged, sizeof damaged);
        assert_false(profile_load(*state, MODEL));
        scratch_file(NAME, VERSION_1, at);
        assert_false(profile_load(*state, MODEL));
    }
    scratch_file("cache/offload/0000000000000001.profile", VERSION_1, sizeof VERSION_1);
    assert_false(profile_load(*state, 1));
    assert_true(profile_usage(*state)[1] == 1);

    Profile *other;
    scratch_file(NAME, VERSION_1, sizeof VERSION_1);
    assert_ok(profile_create((CacheShape){.layers = 3, .experts = 2, .top_k = 1}, &other));
    assert_false(profile_load(other, MODEL));
    profile_destroy(other);
}

static void old_runs_fade(void **state) {
    for (int token = 0; token < 1000000; token++)
        profile_record(*state, 0, (const uint16_t[]){0}, 1);
    assert_true(profile_save(*state, MODEL));
    assert_true(profile_load(*state, MODEL));
    for (int token = 0; token < 8192; token++)
        profile_record(*state, 0, (const uint16_t[]){1}, 1);
    assert_true(profile_usage(*state)[1] == 0.5f);
}

static void falls_back_to_home_and_does_without(void **state) {
    record_four_tokens(*state);
    setenv("XDG_CACHE_HOME", "relative", 1);
    point_at_scratch("HOME", "home/");
    assert_true(profile_save(*state, MODEL));
    assert_int_equal(access(scratch_path("home/.cache/offload/1122334455667788.profile"), R_OK), 0);
    scratch_file("not-a-folder", "", 0);
    point_at_scratch("HOME", "not-a-folder");
    assert_false(profile_save(*state, MODEL));
    unsetenv("HOME");
    assert_false(profile_save(*state, MODEL));
    assert_false(profile_load(*state, MODEL));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(reads_version_1, start, finish),
        cmocka_unit_test_setup_teardown(writes_version_1, start, finish),
        cmocka_unit_test_setup_teardown(ignores_damaged_and_stale_files, start, finish),
        cmocka_unit_test_setup_teardown(old_runs_fade, start, finish),
        cmocka_unit_test_setup_teardown(falls_back_to_home_and_does_without, start, finish),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
