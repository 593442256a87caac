#include "tests/faults/allocator.h"

#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "io/base/basics.h"

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t nmemb, size_t size);
void *__libc_realloc(void *ptr, size_t size);
void *__libc_memalign(size_t alignment, size_t size);
void __libc_free(void *ptr);

enum { MOST_FRAMES = 12, MOST_DESCRIPTORS = 64 };

static atomic_long requests, refused, held, last_counted = LONG_MAX;

void allocator_refuse(long number) {
    void *frame;
    backtrace(&frame, 1); /* its first call allocates */
    requests = 0;
    refused = number;
}

void allocator_count_only_next(void) {
    last_counted = requests + 1;
}

void allocator_count_all(void) {
    last_counted = LONG_MAX;
}

long allocator_requests(void) {
    return requests;
}

long allocator_held(void) {
    long descriptors = 0;
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++)
        descriptors += fcntl(fd, F_GETFD) >= 0;
    return held + descriptors;
}

static bool is_refused(void) {
    if (requests >= last_counted || ++requests != refused)
        return false;
    void *frames[MOST_FRAMES];
    if (getenv("SHOW_REFUSAL"))
        backtrace_symbols_fd(frames, backtrace(frames, MOST_FRAMES), STDERR_FILENO);
    errno = ENOMEM;
    return true;
}

static void *counted(void *block) {
    held += block != NULL;
    return block;
}

void *malloc(size_t size) {
    return is_refused() ? NULL : counted(__libc_malloc(size));
}

void *calloc(size_t nmemb, size_t size) {
    return is_refused() ? NULL : counted(__libc_calloc(nmemb, size));
}

void *realloc(void *ptr, size_t size) {
    if (!ptr)
        return malloc(size);
    held -= size == 0;
    return size > 0 && is_refused() ? NULL : __libc_realloc(ptr, size);
}

void *aligned_alloc(size_t alignment, size_t size) {
    return is_refused() ? NULL : counted(__libc_memalign(alignment, size));
}

int posix_memalign(void **memptr, size_t alignment, size_t size) {
    return (*memptr = aligned_alloc(alignment, size)) ? 0 : ENOMEM;
}

void free(void *ptr) {
    held -= ptr != NULL;
    __libc_free(ptr);
}

static long pages(size_t bytes) {
    return (long)divide_up(bytes, (uint64_t)getpagesize());
}

void *mmap(void *addr, size_t len, int prot, int flags, int fd, off_t offset) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    void *start = is_refused() ? MAP_FAILED : (void *)syscall(SYS_mmap, addr, len, prot, flags, fd, offset);
    held += start == MAP_FAILED ? 0 : pages(len);
    return start;
}

int munmap(void *addr, size_t len) {
    held -= pages(len);
    return (int)syscall(SYS_munmap, addr, len);
}
