#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "io/folder.h"
#include "tests/unit/support.h"

static void reads_exact_ranges_and_names_a_truncated_file(void **state) {
    (void)state;
    const char *path = scratch_file("digits", "0123456789", 10);
    File *file;
    char text[4] = "";
    assert_ok(file_open(path, &file));
    assert_ok(file_read(file, 7, text, 3));
    assert_string_equal(text, "789");
    assert_int_equal(truncate(path, 8), 0);
    assert_fails(file_read(file, 7, text, 3), STATUS_DAMAGED, "digits");
    file_close(file);
}

static void refuses_missing_files_and_folders(void **state) {
    (void)state;
    File *file;
    assert_fails(file_open(scratch_path("absent"), &file), STATUS_NOT_FOUND, "absent");
    assert_fails(file_open(scratch_path("."), &file), STATUS_INVALID, "not a regular file");
}

static void a_folder_opens_only_what_is_inside_it(void **state) {
    (void)state;
    scratch_file("outside", "x", 1);
    scratch_file("model/inside", "text", 4);
    Folder *folder;
    File *file;
    char *text;
    assert_ok(folder_open_local(scratch_path("model"), &folder));
    assert_fails(folder_open_file(folder, "../outside", &file), STATUS_DAMAGED, "outside the folder");
    assert_ok(folder_open_file(folder, "inside", &file));
    assert_fails(file_read_all(file, 3, &text), STATUS_DAMAGED, "larger than");
    assert_ok(file_read_all(file, 4, &text));
    assert_string_equal(text, "text");
    free(text);
    file_close(file);
    folder_close(folder);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_exact_ranges_and_names_a_truncated_file),
        cmocka_unit_test(refuses_missing_files_and_folders),
        cmocka_unit_test(a_folder_opens_only_what_is_inside_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
