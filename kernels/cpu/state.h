/* What the files of the CPU device share. Its operations finish before they return. How a sum is cut
 * into pieces depends only on shapes, never on the thread count, which keeps results bit-identical. */
#ifndef KERNELS_CPU_STATE_H
#define KERNELS_CPU_STATE_H

#include "io/base/basics.h"
#include "kernels/cpu/pool.h"
#include "kernels/cpu/table.h"
#include "kernels/sparse.h"

typedef struct {
    _Alignas(64) uint8_t workspace[TILE_WORKSPACE_BYTES];
    float out[TILE_TOKENS][TILE_ROWS], gate[TILE_TOKENS][TILE_ROWS];
    const void *inputs[TILE_TOKENS];
} ProductScratch;

enum {
    /* A tile's queries and outputs share this room. Where a key and a value together have more than 384
     * values, a tile has fewer than ATTENTION_ROWS rows. */
    ATTENTION_SCRATCH_VALUES = ATTENTION_ROWS * 384,
    /* The room for one token's results from the parts of a context, which limits how finely it is split. */
    TOKEN_PARTIAL_VALUES = 128 << 10,
    /* With this much room, drafted tokens still share their reads of a long context. */
    ATTENTION_PARTIAL_VALUES = 4 * TOKEN_PARTIAL_VALUES,
};

typedef struct {
    _Alignas(64) float rows[ATTENTION_SCRATCH_VALUES];
    float scores[ATTENTION_ROWS][KV_PAGE_TOKENS];
    float maxima[ATTENTION_ROWS], sums[ATTENTION_ROWS];
} AttentionScratch;

typedef struct {
    AttentionScratch attention;
    union {
        _Alignas(64) float page[KV_PAGE_TOKENS * 2 * MAX_HEAD_SIZE]; /* of gathered entries */
        uint64_t best[MAX_CHOSEN];                                   /* the heap of sparse_choice.c */
    };
} SparseScratch;

typedef union {
    ProductScratch product;
    AttentionScratch attention;
    SparseScratch sparse;
} ThreadScratch;

typedef struct {
    Device device; /* first, so that cpu_of can be a cast */
    DeviceOps ops;
    Kernels kernels;
    Pool *pool;
    uint32_t threads;
    float partials[ATTENTION_PARTIAL_VALUES]; /* each part's results, where a context is split */
    ThreadScratch scratch[];                  /* one for each thread */
} Cpu;

static inline Cpu *cpu_of(Device *device) {
    return (Cpu *)device;
}

static inline float *buffer_row(Buffer buffer, size_t row) {
    return (float *)buffer.memory + row * buffer.stride;
}

/* Runs a job on the pool with the device's poll, unless the device's work has been abandoned. */
static inline void cpu_run_job(Cpu *cpu, ParallelJob job) {
    job.poll = cpu->device.poll;
    job.poll_user = cpu->device.poll_user;
    job.abandoned = &cpu->device.abandoned;
    if (!cpu->device.abandoned)
        pool_run(cpu->pool, &job);
}

static inline void cpu_run(Cpu *cpu, void (*run)(const void *context, size_t piece, uint32_t thread),
                           const void *context, size_t pieces) {
    cpu_run_job(cpu, (ParallelJob){.run = run, .context = context, .pieces = pieces});
}

/* Calls `run` for each row, on the pool. `columns` is the length of a row, by which short rows are
 * grouped. */
void cpu_run_rows(Cpu *cpu, void (*run)(const void *context, size_t row), const void *context, size_t rows,
                  size_t columns);

static inline uint32_t product_input_row(const Product *product, uint32_t token) {
    return product->input_rows ? product->input_rows[token] : product->first_row + token;
}

/* Applies a product's biases, and its activation or factor, to one token's sums for the `count` outputs from
 * `first` on. Both arrays of sums are overwritten. */
static inline void cpu_finish_product(const Kernels *kernels, const Product *product, uint32_t token,
                                      size_t first, size_t count, float *sums, float *gate_sums, float *out) {
    if (product->bias.memory)
        kernels->add(sums, buffer_row(product->bias, 0) + first, 1, count);
    if (product->gate_bias.memory)
        kernels->add(gate_sums, buffer_row(product->gate_bias, 0) + first, 1, count);
    if (product->gate)
        kernels->activate(out, sums, gate_sums, count, product->activation);
    else if (product->activation.function == ACTIVATION_RELU)
        kernels->activate(out, sums, sums, count, product->activation);
    else
        kernels->scale(out, sums, product->factors ? product->factors[token] : 1, count);
}

/* Each of these fills in the operations that its file implements. */
void cpu_fill_multiply(DeviceOps *ops);
void cpu_fill_transposed(DeviceOps *ops);
void cpu_fill_routing(DeviceOps *ops);
void cpu_fill_rows(DeviceOps *ops);
void cpu_fill_kv(DeviceOps *ops);
void cpu_fill_attention(DeviceOps *ops);
void cpu_fill_recurrent(DeviceOps *ops);
void cpu_fill_mixing(DeviceOps *ops);

#endif
