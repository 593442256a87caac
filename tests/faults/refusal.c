/* Preloaded into offload-serve, refuses the request for memory whose number is in REFUSAL. As the program
 * ends, it says how many requests there were and how much is still held. Opening a model or a vocabulary
 * and making a turn count as one request each, since allocation-driver goes through the rest of theirs. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime/offload.h"
#include "tests/faults/allocator.h"

#define AS_ONE_REQUEST(function, ...)                                                                        \
    __typeof__(function) *real;                                                                              \
    *(void **)&real = dlsym(RTLD_NEXT, #function);                                                           \
    allocator_count_only_next();                                                                             \
    offload_status status = real(__VA_ARGS__);                                                               \
    allocator_count_all();                                                                                   \
    return status

offload_status offload_model_open(const char *name, const offload_model_options *options,
                                  offload_model **model) {
    AS_ONE_REQUEST(offload_model_open, name, options, model);
}

offload_status offload_vocab_open(const char *name, offload_vocab **vocab) {
    AS_ONE_REQUEST(offload_vocab_open, name, vocab);
}

offload_status offload_turn_create(const offload_vocab *vocab, const offload_turn_options *options,
                                   offload_turn **turn) {
    AS_ONE_REQUEST(offload_turn_create, vocab, options, turn);
}

__attribute__((constructor)) static void start(void) {
    const char *number = getenv("REFUSAL");
    allocator_refuse(number ? strtol(number, NULL, 10) : 0);
}

__attribute__((destructor)) static void report(void) {
    /* The C library holds the message of CUDA's failed search for a driver until it has been fetched. */
    while (dlerror())
        continue;
    fprintf(stderr, "%ld requests, %ld held\n", allocator_requests(), allocator_held());
}
