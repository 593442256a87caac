/* Preloaded into a program, prints how often it asked the C library for memory. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t nmemb, size_t size);
void *__libc_realloc(void *ptr, size_t size);

static atomic_ulong count;

void *malloc(size_t size) {
    count++;
    return __libc_malloc(size);
}

void *calloc(size_t nmemb, size_t size) {
    count++;
    return __libc_calloc(nmemb, size);
}

void *realloc(void *ptr, size_t size) {
    count++;
    return __libc_realloc(ptr, size);
}

__attribute__((destructor)) static void report(void) {
    fprintf(stderr, "allocations: %lu\n", (unsigned long)count);
}
