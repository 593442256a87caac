/* Remembers how a GPU's self-test ended, in a small file of the user's cache folder.
 *
 * The file says "testing" while the test runs, and is locked meanwhile. So one that says so and is not locked
 * was left by a process that crashed or hung. Without a usable folder, nothing is remembered. */
#ifndef RUNTIME_SELF_TEST_RECORD_H
#define RUNTIME_SELF_TEST_RECORD_H

#include "kernels/gpu.h"

typedef enum { TEST_UNKNOWN, TEST_PASSED, TEST_CRASHED } TestOutcome;

typedef struct {
    int fd; /* -1 if nothing can be recorded */
    TestOutcome earlier;
    bool begun;
} TestRecord;

enum { NO_MODEL = 0 };

/* The record is for this card, its driver, this build of offload, and whatever `subject` stands for. */
TestRecord test_record_open(const GpuCard *card, uint64_t subject);
/* Does nothing if the test has passed before. */
void test_record_begin(TestRecord *record);
/* A test that did not pass is forgotten, so that it runs again. */
void test_record_close(TestRecord *record, bool passed);

/* What the self-test measured of a card, as far as a forecast needs it. */
typedef struct {
    double vram, bus; /* bytes a second */
    double launch_seconds;
} GpuSpeeds;

/* The speeds are kept beside the records, likewise for one card, driver and build. Saving passes over speeds
 * that could not all be measured. Loading returns false, and changes nothing, if there are none. */
void gpu_speeds_save(const GpuCard *card, GpuSpeeds speeds);
bool gpu_speeds_load(const GpuCard *card, GpuSpeeds *speeds);

#endif
