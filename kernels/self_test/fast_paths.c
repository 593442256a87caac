#include "kernels/self_test/fast_paths.h"

#include <stdio.h>

#include "kernels/self_test/fused_tests.h"
#include "kernels/self_test/graph_tests.h"

/* One token is the usual case. A few take other branches of the same kernels. */
static const uint32_t FUSED_TOKENS[] = {1, 3};

/* This many reach every warp of the int8 GEMM, and leave its last tile ragged. */
enum { INT8_TOKENS = 61 };

/* Attention gets more than one block of rows, and three pages. A longer context could be split, which only
 * the plain kernel does. */
enum { ATTENDING_TOKENS = 70, ATTENDING_POSITION = 117 };

/* Returns NULL if nothing is fused around this kind of kernel. */
static KernelTest *fused_test_for(const KernelCheck *check) {
    switch (check->kind) {
    case CHECK_ROWS: return fused_stream_test;
    case CHECK_GATED_NORM: return fused_gated_norm_test;
    case CHECK_ATTENTION: return fused_attention_test;
    case CHECK_ROUTING: return fused_routing_test;
    case CHECK_GEMV: {
        bool activated =
            check->product.gate.rows > 0 || check->product.activation.function == ACTIVATION_RELU;
        return activated ? fused_experts_test : NULL;
    }
    default: return NULL;
    }
}

static Status check_fusion(DevicePair devices, const KernelCheck *check, Difference *difference) {
    Comparison comparison = check_comparison(check);
    /* Every test but the router's ends in a product whose input is rounded. */
    if (check->kind != CHECK_ROUTING)
        comparison.tolerance = check_comparison(&(KernelCheck){.kind = CHECK_GEMV}).tolerance;
    difference->text[0] = '\0';
    for (size_t i = 0; i < COUNT_OF(FUSED_TOKENS) && difference->text[0] == '\0'; i++) {
        KernelCheck filled = check_with_tokens(check, FUSED_TOKENS[i]);
        TRY(harness_compare(devices, fused_test_for(check), &filled.rows, comparison, difference));
    }
    return STATUS_OK;
}

static bool concerns_fusion(const KernelCheck *check) {
    return fused_test_for(check) != NULL;
}

static bool concerns_int8_gemm(const KernelCheck *check) {
    return check->kind == CHECK_GEMM && type_traits(check->product.weights.type)->block_values > 1;
}

static Status check_int8_gemm(DevicePair devices, const KernelCheck *check, Difference *difference) {
    KernelCheck filled = check_with_tokens(check, INT8_TOKENS);
    return harness_compare(devices, product_test, &filled.product, check_comparison(check), difference);
}

/* Sparse attention is ordinary attention while it has one set of tokens and nothing to choose. */
static AttentionCase as_ordinary_attention(const KernelCheck *check) {
    if (check->kind == CHECK_ATTENTION)
        return check->attention;
    const SparseCase *sparse = &check->sparse;
    AttentionCase test = {
        .shape = sparse->shape, .group = sparse->group, .window = sparse->sets[0].window, .sinks = true};
    /* The CPU's ordinary attention cannot read that layout, and a GPU has only one. */
    test.shape.scattered = false;
    return test;
}

static bool concerns_attention(const KernelCheck *check) {
    if (check->kind != CHECK_ATTENTION && check->kind != CHECK_SPARSE_ATTENTION)
        return false;
    KvCache shape = as_ordinary_attention(check).shape;
    return shape.type == KV_F16 && shape.key_size == shape.value_size &&
           gpu_attends_in_registers(shape.key_size);
}

static Status check_attention(DevicePair devices, const KernelCheck *check, Difference *difference) {
    AttentionCase test = as_ordinary_attention(check);
    test.position = ATTENDING_POSITION;
    test.tokens = ATTENDING_TOKENS;
    return harness_compare(devices, attention_test, &test, check_comparison(check), difference);
}

static Status check_recorded(DevicePair devices, const GraphCase *test, Difference *difference) {
    Gpu *gpu = devices.gpu;
    TRY(gpu->graph->reserve(gpu, GRAPH_TEST_LAUNCHES));
    Comparison comparison = check_comparison(&(KernelCheck){.kind = CHECK_GEMV});
    Status status = harness_compare(devices, graph_test, test, comparison, difference);
    (void)gpu->graph->reserve(gpu, 0);
    return status;
}

static bool concerns_slot_table(const KernelCheck *check) {
    return check->kind == CHECK_GEMV && check->product.listed && concerns_fusion(check);
}

/* The first layer has a miss and the second has none. */
static Status check_slot_table(DevicePair devices, const KernelCheck *check, Difference *difference) {
    return check_recorded(devices, &(GraphCase){.up = check->product, .layers = 2, .tokens = 1}, difference);
}

/* Graphs depend on no shape, so they go with the check that every model has once. */
static bool concerns_graphs(const KernelCheck *check) {
    return check->kind == CHECK_ROWS;
}

/* There are layers for two graphs, and tokens that build them, update them and build them again. */
static Status check_graphs(DevicePair devices, const KernelCheck *check, Difference *difference) {
    (void)check;
    Matrix shape = sample_shape(TYPE_Q8_0, 1, 64);
    GraphCase test = {.up = {.weights = shape, .gate = shape}, .layers = 9, .tokens = 3};
    TRY(check_recorded(devices, &test, difference));
    if (!devices.gpu->fast_paths[FAST_GRAPHS])
        snprintf(difference->text, sizeof difference->text, "the driver could not make a graph");
    return STATUS_OK;
}

static const struct {
    const char *name;
    bool (*concerns)(const KernelCheck *check);
    Status (*check)(DevicePair devices, const KernelCheck *check, Difference *difference);
} PATHS[FAST_PATH_COUNT] = {
    [FAST_FUSION] = {"fused operations", concerns_fusion, check_fusion},
    [FAST_INT8_GEMM] = {"the int8 GEMM", concerns_int8_gemm, check_int8_gemm},
    [FAST_ATTENTION] = {"attention in registers", concerns_attention, check_attention},
    [FAST_SLOT_TABLE] = {"the slot table", concerns_slot_table, check_slot_table},
    [FAST_GRAPHS] = {"graphs", concerns_graphs, check_graphs},
};

const char *fast_path_name(FastPath path) {
    return PATHS[path].name;
}

bool fast_path_concerns(FastPath path, const KernelCheck *check) {
    return PATHS[path].concerns(check);
}

bool fast_path_replaces(const Gpu *gpu, const KernelCheck *check, uint32_t tokens, FastPath *path) {
    *path = check->kind == CHECK_ATTENTION ? FAST_ATTENTION : FAST_INT8_GEMM;
    return gpu->card.capability >= GPU_MMA_CAPABILITY && tokens > GPU_MOST_GEMV_TOKENS &&
           fast_path_concerns(*path, check);
}

/* A chain writes the addresses that the experts' kernels follow, so a wrong one could fault the GPU. */
bool fast_path_has_its_base(const Gpu *gpu, FastPath path) {
    if (path == FAST_GRAPHS)
        return gpu->fast_paths[FAST_SLOT_TABLE];
    return path != FAST_SLOT_TABLE || gpu->fast_paths[FAST_FUSION];
}

Status fast_path_check(DevicePair devices, FastPath path, const KernelCheck *check, Difference *difference) {
    bool was_on = devices.gpu->fast_paths[path];
    devices.gpu->fast_paths[path] = true;
    Status status = PATHS[path].check(devices, check, difference);
    devices.gpu->fast_paths[path] = was_on;
    return status;
}

/* The published shapes add the long rows that take other branches of a chain. */
bool check_of_fast_path(FastPath path, size_t index, KernelCheck *check) {
    bool (*const lists[])(size_t, KernelCheck *) = {check_of_every_kernel, check_of_published_shape};
    for (size_t list = 0; list < COUNT_OF(lists); list++) {
        for (size_t i = 0; lists[list](i, check); i++) {
            if (!fast_path_concerns(path, check))
                continue;
            if (index == 0)
                return true;
            index--;
        }
    }
    return false;
}
