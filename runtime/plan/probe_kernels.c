#include <math.h>
#include <string.h>

#include "runtime/plan/probe.h"

enum {
    COLUMNS = 2048,
    ROWS = 2048,
    GROUPED_TOKENS = 32,
    PREFILL_TOKENS = 256,
    HEAD_SIZE = 128,
    QUERY_HEADS = 16,
    KV_HEADS = 2,
    KV_PAGES = 16,
    REPEATS = 3,
    FILLER = 0x2C, /* an ordinary small number in every type's codes and scales */
};

#define MOST_STREAMED (256 * MIB) /* beyond any processor's cache */
#define LEAST_STREAMED (ROWS * (size_t)COLUMNS * sizeof(float))
#define PROBE_SECONDS 0.04
#define REHEARSAL_SECONDS 0.4

typedef struct {
    Device *device;
    Region weights;
    Operand input;
    Buffer out;
} KernelProbe;

static Matrix filler_matrix(const KernelProbe *bench, const StoredMatrix *like, uint64_t most_rows) {
    Matrix matrix = {
        .type = like->type, .rows = 1, .columns = min_u64(like->columns, COLUMNS), .scaling = like->scaling};
    matrix.scaling.skipped_rows = 0;
    matrix.rows = (uint32_t)min_u64(most_rows, bench->weights.size / matrix_bytes(&matrix));
    matrix_place(&matrix, bench->weights.data);
    return matrix;
}

/* Returns its multiply-adds. */
static double run_product(const KernelProbe *bench, const Matrix *matrix, uint32_t tokens) {
    Device *device = bench->device;
    Operand input = {{bench->input.values.memory, tokens, matrix->columns, COLUMNS}, bench->input.workspace};
    Product product = {.weights = matrix, .out = {bench->out.memory, tokens, matrix->rows, matrix->rows}};
    device->ops->reset_operand(device, &input);
    device->ops->multiply(device, &input, &product, 1);
    device->ops->wait(device);
    return (double)matrix->rows * matrix->columns * tokens;
}

static double product_rate(const KernelProbe *bench, const Matrix *matrix, uint32_t tokens) {
    double start = clock_seconds(), products = 0;
    do
        products += run_product(bench, matrix, tokens);
    while (clock_seconds() - start < PROBE_SECONDS);
    return products / (clock_seconds() - start);
}

static TypeRates type_rates(const KernelProbe *bench, const StoredMatrix *like) {
    Matrix cached = filler_matrix(bench, like, ROWS);
    return (TypeRates){product_rate(bench, &cached, GROUPED_TOKENS),
                       product_rate(bench, &cached, PREFILL_TOKENS)};
}

/* Rehearses tokens, since hundreds of short jobs stream more slowly than one long one. */
static double decode_rate(const KernelProbe *bench, const Workload *workloads) {
    double start = clock_seconds(), products = 0;
    size_t offset = 0;
    for (const Workload *load = workloads; clock_seconds() - start < REHEARSAL_SECONDS;
         load = load->next ? load->next : workloads) {
        uint64_t rows = (uint64_t)load->matrix.rows * load->uses * divide_up(load->matrix.columns, COLUMNS);
        Matrix matrix = filler_matrix(bench, &load->matrix, min_u64(rows, (uint64_t)PREFILL_TOKENS * ROWS));
        if (offset + matrix_bytes(&matrix) > bench->weights.size)
            offset = 0;
        matrix_place(&matrix, bench->weights.data + offset);
        offset += round_up(matrix_bytes(&matrix), PAGE_ALIGNMENT);
        products += run_product(bench, &matrix, 1);
    }
    return products / (clock_seconds() - start);
}

static double attention_rate(const KernelProbe *bench, uint32_t tokens) {
    Device *device = bench->device;
    DeviceMemory *pages[KV_PAGES];
    KvCache cache = {KV_F16, KV_HEADS, HEAD_SIZE, HEAD_SIZE, .pages = pages};
    for (size_t i = 0; i < KV_PAGES; i++)
        pages[i] = (DeviceMemory *)(bench->weights.data +
                                    i * round_up(device->ops->kv_page_bytes(&cache), PAGE_ALIGNMENT));
    AttentionSpan span = {.position = KV_PAGES * KV_PAGE_TOKENS - tokens, .scale = 1};
    double best = INFINITY;
    for (int i = 0; i < REPEATS; i++) {
        double start = clock_seconds();
        device->ops->attend(device, buffer_rows(bench->out, 0, tokens),
                            buffer_rows(bench->input.values, 0, tokens), &cache, span);
        device->ops->wait(device);
        best = fmin(best, clock_seconds() - start);
    }
    return tokens * (span.position + tokens / 2.0) * 2 * QUERY_HEADS * HEAD_SIZE / best;
}

Status probe_kernels(const Network *network, Device *device, uint64_t room, KernelRates *rates) {
    _Static_assert(QUERY_HEADS * HEAD_SIZE == COLUMNS && ROWS == COLUMNS,
                   "attention borrows the products' buffers");
    size_t buffer_bytes = (size_t)PREFILL_TOKENS * COLUMNS * sizeof(float);
    KernelProbe bench = {.device = device};
    Region buffers = {0};
    Status status =
        region_map(2 * buffer_bytes + device->ops->operand_bytes(PREFILL_TOKENS, COLUMNS), &buffers);
    if (status == STATUS_OK)
        status = region_map(max_u64(min_u64(room / 2, MOST_STREAMED), LEAST_STREAMED), &bench.weights);
    if (status == STATUS_OK) {
        memset(bench.weights.data, FILLER, bench.weights.size);
        memset(buffers.data, FILLER + 0x10, buffers.size);
        bench.out = (Buffer){(DeviceMemory *)buffers.data, PREFILL_TOKENS, ROWS, ROWS};
        bench.input =
            (Operand){{(DeviceMemory *)(buffers.data + buffer_bytes), PREFILL_TOKENS, COLUMNS, COLUMNS},
                      (DeviceMemory *)(buffers.data + 2 * buffer_bytes)};
        *rates = (KernelRates){.attention = attention_rate(&bench, GROUPED_TOKENS * 2),
                               .decode_attention = attention_rate(&bench, 1),
                               .decode = decode_rate(&bench, network->workloads)};
        for (const Workload *load = network->workloads; load; load = load->next)
            if (rates->types[load->matrix.type].prefill == 0)
                rates->types[load->matrix.type] = type_rates(&bench, &load->matrix);
    }
    region_unmap(&bench.weights);
    region_unmap(&buffers);
    return status;
}
