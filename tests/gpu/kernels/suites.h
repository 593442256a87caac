/* The tests of a GPU. Each file lists its own. */
#ifndef TESTS_GPU_KERNELS_SUITES_H
#define TESTS_GPU_KERNELS_SUITES_H

#include "tests/unit/support.h"

typedef struct {
    const struct CMUnitTest *tests;
    size_t count;
} Suite;

extern const Suite attention_suite, multiply_suite, queue_suite, recurrent_suite, routing_suite, row_suite,
    sparse_suite, fusion_suite, graph_suite, register_attention_suite;
/* Only for the simulator. */
extern const Suite fault_suite;

/* Runs those suites and `extra`, as run_named_tests does. */
int run_suites(Suite extra, int argc, char **argv);

#endif
