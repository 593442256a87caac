/* A check compares one kind of kernel with the CPU at one shape, for the few counts of tokens and positions
 * that lead to different code on the GPU. */
#ifndef KERNELS_SELF_TEST_CHECKS_H
#define KERNELS_SELF_TEST_CHECKS_H

#include "kernels/self_test/kernel_tests.h"

typedef enum {
    CHECK_ROWS,
    CHECK_GEMV,
    CHECK_GEMM,
    CHECK_ROUTING,
    CHECK_ATTENTION,
    CHECK_CONVOLUTION,
    CHECK_DELTA_RULE,
    CHECK_GATED_NORM,
    CHECK_POOLING,
    CHECK_CHOICE,
    CHECK_SPARSE_ATTENTION,
    CHECK_STREAMS,
    CHECK_BLOCK_ATTENTION,
    CHECK_CLIP_AND_BYPASS,
    CHECK_KINDS
} CheckKind;

/* The kind's case gives the shape. Its tokens and position are left for the check to choose. */
typedef struct {
    CheckKind kind;
    union {
        RowsCase rows; /* for gated norms and the operations of mixing.h too */
        ProductCase product;
        RoutingCase routing;
        AttentionCase attention;
        ConvolutionCase convolution;
        DeltaCase delta;
        PoolCase pool;
        ChoiceCase choice;
        SparseCase sparse;
        StreamsCase streams;
    };
} KernelCheck;

/* Such as "GEMV" or "the delta rule". */
const char *check_kind_name(CheckKind kind);

/* A check's shape in words. Two checks of one kind are the same if their texts are. */
typedef struct {
    char text[160];
} ShapeText;
ShapeText check_shape_text(const KernelCheck *check);

/* Returns the check with this many tokens, and a position to suit them. */
KernelCheck check_with_tokens(const KernelCheck *shape, uint32_t tokens);
/* Returns how closely the devices must agree in this check. */
Comparison check_comparison(const KernelCheck *check);

/* Runs the check's tests until one finds a difference, which is not a failure (see harness_compare). The CPU
 * may be at any level. */
Status check_run(DevicePair devices, const KernelCheck *check, Difference *difference);
/* Measures the GPU's time for one call with this many tokens, from an idle queue. */
Status check_time(Gpu *gpu, const KernelCheck *check, uint32_t tokens, double *seconds);

/* Gives check number `index` of a list that reaches every kernel, weight type and KV type, with no model.
 * Returns false after the last. */
bool check_of_every_kernel(size_t index, KernelCheck *check);
/* The same for a list at the shapes of published models, for timing the kernels that are not products. */
bool check_of_published_shape(size_t index, KernelCheck *check);

#endif
