#include "runtime/self_test/record.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <inttypes.h>
#include <link.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "io/file.h"

static const char PASSED[] = "passed\n";
static const char TESTING[] = "testing\n";

/* Stands for the speeds in the name of their file. A model is known by a hash, which will not be this. */
enum { SPEEDS_SUBJECT = 1 };

/* Hashes the size and the time of the program or library that holds this address. A new build or a new driver
 * changes them, even where its version stays the same. */
static uint64_t hash_loaded_file(const void *address, uint64_t seed) {
    Dl_info symbol;
    struct link_map *object;
    struct stat file;
    if (!dladdr1(address, &symbol, (void **)&object, RTLD_DL_LINKMAP) ||
        stat(object->l_name[0] != '\0' ? object->l_name : "/proc/self/exe", &file) != 0)
        return seed;
    int64_t stamp[] = {file.st_size, file.st_mtim.tv_sec, file.st_mtim.tv_nsec};
    return XXH3_64bits_withSeed(stamp, sizeof stamp, seed);
}

static bool find_path(const GpuCard *card, uint64_t subject, char path[PATH_MAX]) {
    uint64_t key = XXH3_64bits_withSeed(card->uuid, sizeof card->uuid, subject);
    key = XXH3_64bits_withSeed(card->model, strlen(card->model), key);
    key = XXH3_64bits_withSeed(card->driver, strlen(card->driver), key);
    key = hash_loaded_file(card->driver_code, key);
    key = hash_loaded_file(PASSED, key);
    char name[32];
    snprintf(name, sizeof name, "gpu-tests/%016" PRIx64, key);
    return user_cache_path(name, path);
}

TestRecord test_record_open(const GpuCard *card, uint64_t subject) {
    TestRecord record = {.fd = -1};
    char path[PATH_MAX];
    if (find_path(card, subject, path) && make_parent_folders(path) == STATUS_OK)
        record.fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (record.fd < 0)
        return record;
    bool locked = flock(record.fd, LOCK_EX | LOCK_NB) == 0;
    char text[sizeof TESTING + 1] = "";
    bool readable = pread(record.fd, text, sizeof text - 1, 0) >= 0;
    if (readable && strcmp(text, PASSED) == 0)
        record.earlier = TEST_PASSED;
    else if (readable && locked && strcmp(text, TESTING) == 0)
        record.earlier = TEST_CRASHED;
    /* Another process is testing. It may hang, so this one tests for itself and leaves the record to that. */
    if (!locked) {
        close(record.fd);
        record.fd = -1;
    }
    return record;
}

/* The text is synced, since a bad driver can take the whole machine down. */
static bool write_text(const TestRecord *record, const char *text) {
    return ftruncate(record->fd, 0) == 0 && pwrite(record->fd, text, strlen(text), 0) >= 0 &&
           fsync(record->fd) == 0;
}

void test_record_begin(TestRecord *record) {
    if (record->fd < 0 || record->earlier == TEST_PASSED)
        return;
    record->begun = true;
    (void)write_text(record, TESTING);
}

void test_record_close(TestRecord *record, bool passed) {
    if (record->begun)
        (void)write_text(record, passed ? PASSED : "");
    if (record->fd >= 0)
        close(record->fd);
    *record = (TestRecord){.fd = -1};
}

static bool all_measured(GpuSpeeds speeds) {
    return isfinite(speeds.vram + speeds.bus + speeds.launch_seconds) && speeds.vram > 0 && speeds.bus > 0 &&
           speeds.launch_seconds > 0;
}

/* Only this build reads the file, so it holds the struct as it lies in memory. */
void gpu_speeds_save(const GpuCard *card, GpuSpeeds speeds) {
    char path[PATH_MAX];
    if (all_measured(speeds) && find_path(card, SPEEDS_SUBJECT, path) &&
        make_parent_folders(path) == STATUS_OK)
        (void)file_replace(path, &speeds, sizeof speeds);
}

bool gpu_speeds_load(const GpuCard *card, GpuSpeeds *speeds) {
    char path[PATH_MAX];
    File *file;
    if (!find_path(card, SPEEDS_SUBJECT, path) || file_open(path, &file) != STATUS_OK)
        return false;
    GpuSpeeds saved;
    bool sound = file_read(file, 0, &saved, sizeof saved) == STATUS_OK && all_measured(saved);
    file_close(file);
    if (sound)
        *speeds = saved;
    return sound;
}
