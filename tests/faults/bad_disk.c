/* Preloaded into a program, spoils its calls of pread as BAD_DISK says:
 *   flaky            reads are short, interrupted or late at random
 *   eio PATH         direct reads fail while PATH exists
 *   eio-every N      each Nth direct read fails
 *   refuse-direct N  direct reads are refused after the first N
 *   wrong-direct     direct reads bring other bytes than buffered ones
 *   sector N         direct reads must be aligned to N bytes, and bring one sector at a time
 *   interrupt N      the Nth read raises SIGINT; a program that makes fewer says so as it ends */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "io/base/basics.h"

enum { SMALLEST_SECTOR = 512, PROBE_BYTES = 4096 };

static atomic_ulong reads, direct_reads;

/* What follows the mode's name, or NULL if it is another mode. */
static const char *mode(const char *name) {
    const char *setting = getenv("BAD_DISK");
    size_t length = strlen(name);
    bool same = setting && strncmp(setting, name, length) == 0 && strchr(" ", setting[length]);
    return same ? setting + length + (setting[length] == ' ') : NULL;
}

static unsigned long number(const char *name) {
    return mode(name) ? strtoul(mode(name), NULL, 10) : 0;
}

static ssize_t fail(int cause) {
    errno = cause;
    return -1;
}

static ssize_t real_read(int fd, void *data, size_t size, off_t offset) {
    return syscall(SYS_pread64, fd, data, size, offset);
}

static ssize_t flaky_read(int fd, void *data, size_t size, off_t offset, uint64_t random) {
    random *= 0x9E3779B97F4A7C15u;
    switch (random_below(&random, 8)) {
    case 0: return fail(EINTR);
    case 1: return fail(EAGAIN);
    case 2: usleep(300); break;
    case 3:
    case 4: size = min_u64(size, (uint64_t)SMALLEST_SECTOR * (1 + random_below(&random, 16))); break;
    default: break;
    }
    return real_read(fd, data, size, offset);
}

static ssize_t direct_read(int fd, void *data, size_t size, off_t offset) {
    unsigned long count = ++direct_reads, sector = number("sector"), period = number("eio-every");
    if ((mode("eio") && access(mode("eio"), F_OK) == 0) || (period && count % period == 0)) {
        memset(data, 0x41, size);
        return fail(EIO);
    }
    if ((mode("refuse-direct") && count > number("refuse-direct")) ||
        (sector && (size | (size_t)offset | (uintptr_t)data) % sector != 0))
        return fail(EINVAL);
    ssize_t result = real_read(fd, data, sector && size > PROBE_BYTES ? sector : size, offset);
    if (mode("wrong-direct") && result > 0)
        ((char *)data)[result - 1] ^= 1;
    return result;
}

/* With 64-bit offsets, this is pread64. */
ssize_t pread(int fd, void *buf, size_t nbytes, off_t offset) {
    unsigned long count = ++reads;
    if (count == number("interrupt"))
        kill(getpid(), SIGINT);
    if (mode("flaky"))
        return flaky_read(fd, buf, nbytes, offset, count);
    return (fcntl(fd, F_GETFL) & O_DIRECT ? direct_read : real_read)(fd, buf, nbytes, offset);
}

__attribute__((destructor)) static void report(void) {
    if (reads < number("interrupt"))
        fputs("bad-disk: not interrupted\n", stderr);
}
