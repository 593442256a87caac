/* The test of recorded tokens (see gpu_graph.h). The CPU runs the same layers with its ordinary operations.
 */
#ifndef KERNELS_SELF_TEST_GRAPH_TESTS_H
#define KERNELS_SELF_TEST_GRAPH_TESTS_H

#include "kernels/gpu_graph.h"
#include "kernels/self_test/kernel_tests.h"

enum { GRAPH_TEST_LAUNCHES = 256 };

/* The ways in which a test can lose a token. It is then repeated. */
typedef enum {
    LOSE_NOTHING,
    LOSE_BY_SILENCE,     /* the host never answers, and waits for the GPU */
    LOSE_BY_CANCEL,      /* it ends the token at the first miss */
    LOSE_BY_LAST_ANSWER, /* it awaits every layer, but leaves out the last answer */
    LOSE_BY_DOWNLOAD,    /* while recording */
    LOSE_BY_EARLY_END,   /* before the launch */
} TokenLoss;

typedef struct {
    ProductCase up; /* an expert's first product, whose rows are ignored */
    uint32_t layers, tokens;
    TokenLoss loss;
} GraphCase;

/* The GPU must have room for GRAPH_TEST_LAUNCHES. Between tokens an expert gains a slot, another loses one,
 * and an argument changes. The third token has a kernel more. */
KernelTest graph_test;

#endif
