/* Times the CPU's products and attention on made-up weights of a model's own types. */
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
/* Longer measurements would be steadier, and keep the user waiting: the first is made twice for every type.
 */
#define PROBE_SECONDS 0.04
#define DECODE_SECONDS 0.4

typedef struct {
    Device *device;
    Region weights;
    Region buffers; /* holds the output, the input and its workspace */
    Operand input;
    Buffer out;
} KernelProbe;

/* Returns a matrix with the type of `like`, at the start of the made-up weights. */
static Matrix filler_matrix(const KernelProbe *probe, const StoredMatrix *like, uint64_t most_rows) {
    Matrix matrix = {
        .type = like->type, .rows = 1, .columns = min_u64(like->columns, COLUMNS), .scaling = like->scaling};
    matrix.scaling.skipped_rows = 0;
    matrix.rows = (uint32_t)min_u64(most_rows, probe->weights.size / matrix_bytes(&matrix));
    matrix_place(&matrix, probe->weights.data);
    return matrix;
}

/* Multiplies the matrix by this many tokens, and returns the multiply-adds that it took. */
static double run_product(const KernelProbe *probe, const Matrix *matrix, uint32_t tokens) {
    Device *device = probe->device;
    Operand input = probe->input;
    input.values.rows = tokens;
    input.values.columns = matrix->columns;
    Buffer out = {
        .memory = probe->out.memory, .rows = tokens, .columns = matrix->rows, .stride = matrix->rows};
    Product product = {.weights = matrix, .out = out};
    device->ops->reset_operand(device, &input);
    device->ops->multiply(device, &input, &product, 1);
    device->ops->wait(device);
    return (double)matrix->rows * matrix->columns * tokens;
}

static double product_rate(const KernelProbe *probe, const Matrix *matrix, uint32_t tokens) {
    double start = clock_seconds();
    double products = 0;
    do
        products += run_product(probe, matrix, tokens);
    while (clock_seconds() - start < PROBE_SECONDS);
    return products / (clock_seconds() - start);
}

static TypeRates type_rates(const KernelProbe *probe, const StoredMatrix *like) {
    Matrix cached = filler_matrix(probe, like, ROWS);
    return (TypeRates){.grouped = product_rate(probe, &cached, GROUPED_TOKENS),
                       .prefill = product_rate(probe, &cached, PREFILL_TOKENS)};
}

/* Runs a token's products in turn, again and again. One large product would give too high a rate, since
 * hundreds of short jobs stream from RAM more slowly than a long one. */
static double decode_rate(const KernelProbe *probe, const Workload *workloads) {
    double start = clock_seconds();
    double products = 0;
    size_t offset = 0;
    for (const Workload *load = workloads; clock_seconds() - start < DECODE_SECONDS;
         load = load->next ? load->next : workloads) {
        uint64_t rows = (uint64_t)load->matrix.rows * load->uses * divide_up(load->matrix.columns, COLUMNS);
        Matrix matrix = filler_matrix(probe, &load->matrix, min_u64(rows, (uint64_t)PREFILL_TOKENS * ROWS));
        if (offset + matrix_bytes(&matrix) > probe->weights.size)
            offset = 0;
        matrix_place(&matrix, probe->weights.data + offset);
        offset += round_up(matrix_bytes(&matrix), PAGE_ALIGNMENT);
        products += run_product(probe, &matrix, 1);
    }
    return products / (clock_seconds() - start);
}

static double attention_rate(const KernelProbe *probe, uint32_t tokens) {
    Device *device = probe->device;
    DeviceMemory *pages[KV_PAGES];
    KvCache cache = {
        .type = KV_F16, .heads = KV_HEADS, .key_size = HEAD_SIZE, .value_size = HEAD_SIZE, .pages = pages};
    for (size_t i = 0; i < KV_PAGES; i++)
        pages[i] = (DeviceMemory *)(probe->weights.data +
                                    i * round_up(device->ops->kv_page_bytes(&cache), PAGE_ALIGNMENT));
    AttentionSpan span = {.position = KV_PAGES * KV_PAGE_TOKENS - tokens, .scale = 1};
    double best = INFINITY;
    for (int i = 0; i < REPEATS; i++) {
        double start = clock_seconds();
        device->ops->attend(device, buffer_rows(probe->out, 0, tokens),
                            buffer_rows(probe->input.values, 0, tokens), &cache, span);
        device->ops->wait(device);
        best = fmin(best, clock_seconds() - start);
    }
    return tokens * (span.position + tokens / 2.0) * 2 * QUERY_HEADS * HEAD_SIZE / best;
}

/* Close the probe even after a failure. */
static Status probe_open(Device *device, uint64_t room, KernelProbe *probe) {
    _Static_assert(QUERY_HEADS * HEAD_SIZE == COLUMNS && ROWS == COLUMNS,
                   "attention borrows the products' buffers");
    size_t buffer_bytes = (size_t)PREFILL_TOKENS * COLUMNS * sizeof(float);
    *probe = (KernelProbe){.device = device};
    TRY(region_map(2 * buffer_bytes + device->ops->operand_bytes(PREFILL_TOKENS, COLUMNS), &probe->buffers));
    TRY(region_map(max_u64(min_u64(room / 2, MOST_STREAMED), LEAST_STREAMED), &probe->weights));
    uint8_t *buffers = probe->buffers.data;
    memset(probe->weights.data, FILLER, probe->weights.size);
    memset(buffers, FILLER + 0x10, probe->buffers.size);
    probe->out =
        (Buffer){.memory = (DeviceMemory *)buffers, .rows = PREFILL_TOKENS, .columns = ROWS, .stride = ROWS};
    probe->input.values = (Buffer){.memory = (DeviceMemory *)(buffers + buffer_bytes),
                                   .rows = PREFILL_TOKENS,
                                   .columns = COLUMNS,
                                   .stride = COLUMNS};
    probe->input.workspace = (DeviceMemory *)(buffers + 2 * buffer_bytes);
    return STATUS_OK;
}

static void probe_close(KernelProbe *probe) {
    region_unmap(&probe->weights);
    region_unmap(&probe->buffers);
}

Status probe_prefill(const Network *network, Device *device, KernelRates *rates) {
    KernelProbe probe;
    /* A prompt reuses each weight many times, so one small matrix is enough. */
    Status status = probe_open(device, 0, &probe);
    if (status == STATUS_OK) {
        *rates = (KernelRates){.attention = attention_rate(&probe, GROUPED_TOKENS * 2)};
        for (const Workload *load = network->workloads; load; load = load->next)
            if (rates->types[load->matrix.type].prefill == 0)
                rates->types[load->matrix.type] = type_rates(&probe, &load->matrix);
    }
    probe_close(&probe);
    return status;
}

Status probe_decoding(const Network *network, Device *device, uint64_t room, double *rate) {
    KernelProbe probe;
    Status status = probe_open(device, room, &probe);
    if (status == STATUS_OK)
        *rate = decode_rate(&probe, network->workloads);
    probe_close(&probe);
    return status;
}
