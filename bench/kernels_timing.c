#include "bench/kernels_timing.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "kernels/cpu/pool.h"
#include "kernels/cpu/table.h"
#include "kernels/self_test/samples.h"

enum { QUERY_HEADS = 32, KV_HEADS = 4, HEAD_SIZE = 128, QUERY_COLUMNS = QUERY_HEADS * HEAD_SIZE };
/* A call with few tokens multiplies several matrices, as decoding does with a layer's experts. */
enum { FEW_TOKENS = 64, MAX_PRODUCTS = 8 };
/* Only so much of a result is compared with the reference, which is slow. */
enum { CHECKED_ROWS = 64, CHECKED_TOKENS = 8 };

static double fastest_call(const TimingSetup *setup, void (*call)(void *context), void *context) {
    double best = INFINITY;
    double start = clock_seconds();
    double deadline = start + setup->seconds;
    do {
        call(context);
        double end = clock_seconds();
        best = fmin(best, end - start);
        start = end;
    } while (start < deadline);
    return best;
}

typedef struct {
    const TimingSetup *setup;
    Ceilings ceilings;
    Pool *pool;
    ParallelJob job;
    size_t offset;
} LimitRun;

enum { LIMIT_ROUNDS = 4096, LIMIT_PIECE_BYTES = 64 << 10, LIMIT_PIECES = 512 };

static void float_piece(const void *context, size_t piece, uint32_t thread) {
    (void)piece;
    (void)thread;
    ((const LimitRun *)context)->ceilings.floats(LIMIT_ROUNDS);
}

static void integer_piece(const void *context, size_t piece, uint32_t thread) {
    (void)piece;
    (void)thread;
    ((const LimitRun *)context)->ceilings.integers(LIMIT_ROUNDS);
}

static void read_piece(const void *context, size_t piece, uint32_t thread) {
    (void)thread;
    const LimitRun *run = context;
    size_t index = (run->offset + piece) % (run->setup->ring_bytes / LIMIT_PIECE_BYTES);
    run->ceilings.read(run->setup->ring + index * LIMIT_PIECE_BYTES, LIMIT_PIECE_BYTES);
}

static void call_limit(void *context) {
    LimitRun *run = context;
    pool_run(run->pool, &run->job);
    run->offset += LIMIT_PIECES;
}

static double pieces_per_second(LimitRun *run, void (*piece)(const void *, size_t, uint32_t)) {
    run->job = (ParallelJob){.run = piece, .context = run, .pieces = LIMIT_PIECES};
    return LIMIT_PIECES / fastest_call(run->setup, call_limit, run);
}

Status time_limits(const TimingSetup *setup, MachineLimits *limits) {
    Kernels kernels;
    kernels_init(&kernels, setup->level);
    LimitRun run = {.setup = setup, .ceilings = kernels.ceilings};
    *limits = (MachineLimits){0};
    if (!run.ceilings.read)
        return STATUS_OK;
    TRY(pool_create(setup->threads, &run.pool));
    limits->ram_bytes_per_second = LIMIT_PIECE_BYTES * pieces_per_second(&run, read_piece);
    limits->float_operations_per_second =
        2.0 * (double)run.ceilings.floats(LIMIT_ROUNDS) * pieces_per_second(&run, float_piece);
    limits->integer_operations_per_second =
        2.0 * (double)run.ceilings.integers(LIMIT_ROUNDS) * pieces_per_second(&run, integer_piece);
    pool_destroy(run.pool);
    return STATUS_OK;
}

/* What the timing of one kernel owns. Its data is repeated through the ring, and calls take copies in turn.
 */
typedef struct {
    const TimingSetup *setup;
    Device *device, *reference;
    float *in, *out, *expected;
    void *workspace;
    size_t copy_bytes, next_copy;
} Trial;

static void *allocate(size_t bytes) {
    return aligned_alloc(64, round_up(bytes, 64));
}

static Status trial_open(Trial *trial, size_t in_values, size_t out_values) {
    const TimingSetup *setup = trial->setup;
    if (trial->copy_bytes > setup->ring_bytes / MAX_PRODUCTS)
        return FAIL(STATUS_INVALID, "%zu bytes of weights or KV cache are too many to time: at most %zu fit",
                    trial->copy_bytes, setup->ring_bytes / MAX_PRODUCTS);
    CpuOptions options = {.level = setup->level, .threads = setup->threads, .max_columns = UINT32_MAX};
    TRY(cpu_device_create(&options, &trial->device));
    options.level = CPU_REFERENCE;
    TRY(cpu_device_create(&options, &trial->reference));
    trial->device->row_kind = setup->row_kind;
    trial->in = allocate(in_values * sizeof(float));
    trial->out = allocate(out_values * sizeof(float));
    trial->expected = allocate(out_values * sizeof(float));
    if (!trial->in || !trial->out || !trial->expected)
        return FAIL_NO_MEMORY();
    sample_floats(&(uint64_t){1}, trial->in, in_values);
    return STATUS_OK;
}

static void trial_close(Trial *trial) {
    if (trial->device)
        trial->device->ops->destroy(trial->device);
    if (trial->reference)
        trial->reference->ops->destroy(trial->reference);
    free(trial->in);
    free(trial->out);
    free(trial->expected);
    free(trial->workspace);
}

static void trial_fill_ring(const Trial *trial) {
    for (size_t at = trial->copy_bytes; at + trial->copy_bytes <= trial->setup->ring_bytes;
         at += trial->copy_bytes)
        memcpy(trial->setup->ring + at, trial->setup->ring, trial->copy_bytes);
}

static uint8_t *trial_next_copy(Trial *trial) {
    size_t copies = trial->setup->ring_bytes / trial->copy_bytes;
    size_t copy = trial->next_copy % copies;
    trial->next_copy++;
    return trial->setup->ring + copy * trial->copy_bytes;
}

static Status trial_compare(const Trial *trial, const char *kernel, size_t count) {
    double error = relative_error(trial->out, trial->expected, count);
    if (error > ROUNDING_TOLERANCE)
        return FAIL(STATUS_UNSUPPORTED,
                    "the %s kernel at level %s is off the reference by %g: use another level", kernel,
                    cpu_level_name(trial->setup->level), error);
    return STATUS_OK;
}

typedef struct {
    Trial trial;
    WeightType type;
    uint32_t rows, columns, tokens, products;
} ProductTrial;

static void run_products(ProductTrial *run, Device *device, float *out, size_t rows, size_t count) {
    Matrix matrices[MAX_PRODUCTS];
    Product products[MAX_PRODUCTS];
    for (size_t i = 0; i < count; i++) {
        matrices[i] = sample_shape(run->type, run->rows, run->columns);
        matrix_place(&matrices[i], trial_next_copy(&run->trial));
        matrices[i].rows = (uint32_t)rows;
        products[i] =
            (Product){&matrices[i], .out = host_buffer(out + i * run->tokens * rows, run->tokens, rows)};
    }
    Operand input = {host_buffer(run->trial.in, run->tokens, run->columns), run->trial.workspace};
    device->ops->reset_operand(device, &input);
    device->ops->multiply(device, &input, products, count);
}

static void call_products(void *context) {
    ProductTrial *run = context;
    run_products(run, run->trial.device, run->trial.out, run->rows, run->products);
}

static Status measure_products(ProductTrial *run, Rates *rates) {
    Trial *trial = &run->trial;
    TRY(trial_open(trial, (size_t)run->tokens * run->columns,
                   (size_t)run->products * run->tokens * run->rows));
    trial->workspace = allocate(trial->device->ops->operand_bytes(run->tokens, run->columns));
    if (!trial->workspace)
        return FAIL_NO_MEMORY();
    Matrix first = sample_shape(run->type, run->rows, run->columns);
    matrix_place(&first, trial->setup->ring);
    sample_weights(&(uint64_t){2}, &first);
    trial_fill_ring(trial);

    size_t checked = min_u64(run->rows, CHECKED_ROWS);
    run_products(run, trial->reference, trial->expected, checked, 1);
    run_products(run, trial->device, trial->out, checked, 1);
    TRY(trial_compare(trial, type_traits(run->type)->name, checked * run->tokens));

    double per_second = run->products / fastest_call(trial->setup, call_products, run);
    *rates = (Rates){.bytes_per_second = per_second * (double)trial->copy_bytes,
                     .operations_per_second = per_second * 2 * run->rows * run->columns * run->tokens};
    return STATUS_OK;
}

Status time_product(const TimingSetup *setup, WeightType type, uint32_t rows, uint32_t columns,
                    uint32_t tokens, Rates *rates) {
    Matrix shape = sample_shape(type, rows, columns);
    ProductTrial run = {.trial = {.setup = setup, .copy_bytes = matrix_bytes(&shape)},
                        .type = type,
                        .rows = rows,
                        .columns = columns,
                        .tokens = tokens,
                        .products = tokens <= FEW_TOKENS ? MAX_PRODUCTS : 1};
    Status status = measure_products(&run, rates);
    trial_close(&run.trial);
    return status;
}

typedef struct {
    Trial trial;
    KvCache cache;
    uint32_t context, tokens;
} AttentionTrial;

static size_t page_count(const AttentionTrial *run) {
    return divide_up(run->context, KV_PAGE_TOKENS);
}

static void use_next_pages(AttentionTrial *run) {
    DeviceMemory **pages = run->trial.workspace;
    uint8_t *copy = trial_next_copy(&run->trial);
    for (size_t i = 0; i < page_count(run); i++)
        pages[i] = (DeviceMemory *)(copy + i * run->trial.device->ops->kv_page_bytes(&run->cache));
    run->cache.pages = pages;
}

static void run_attention(AttentionTrial *run, Device *device, float *out, uint32_t tokens) {
    use_next_pages(run);
    device->ops->attend(device, host_buffer(out, tokens, QUERY_COLUMNS),
                        host_buffer(run->trial.in, tokens, QUERY_COLUMNS), &run->cache,
                        (AttentionSpan){run->context - tokens, 0, .scale = 0.5f});
}

static void call_attention(void *context) {
    AttentionTrial *run = context;
    run_attention(run, run->trial.device, run->trial.out, run->tokens);
}

static Status measure_attention(AttentionTrial *run, Rates *rates) {
    Trial *trial = &run->trial;
    trial->copy_bytes = page_count(run) * KV_PAGE_TOKENS * kv_token_bytes(&run->cache);
    TRY(trial_open(trial, (size_t)run->tokens * QUERY_COLUMNS, (size_t)run->tokens * QUERY_COLUMNS));
    trial->workspace = allocate(page_count(run) * sizeof(DeviceMemory *));
    if (!trial->workspace)
        return FAIL_NO_MEMORY();
    use_next_pages(run);
    uint64_t seed = 3;
    for (uint32_t token = 0; token < run->context; token++) {
        float values[2 * KV_HEADS * HEAD_SIZE];
        sample_floats(&seed, values, COUNT_OF(values));
        Buffer both = host_buffer(values, 2, COUNT_OF(values) / 2);
        trial->device->ops->kv_store(trial->device, &run->cache, token, buffer_rows(both, 0, 1),
                                     buffer_rows(both, 1, 1));
    }
    trial_fill_ring(trial);

    uint32_t checked = min_u64(run->tokens, CHECKED_TOKENS);
    run_attention(run, trial->reference, trial->expected, checked);
    run_attention(run, trial->device, trial->out, checked);
    TRY(trial_compare(trial, "attention", (size_t)checked * QUERY_COLUMNS));

    double per_second = 1 / fastest_call(trial->setup, call_attention, run);
    /* Each pair of a query and a key costs a multiply and an add for the score, and the same for the value.
     */
    double pairs = run->tokens * (run->context - (run->tokens - 1) / 2.0);
    *rates = (Rates){.bytes_per_second = per_second * (double)trial->copy_bytes,
                     .operations_per_second = per_second * pairs * 4 * QUERY_COLUMNS};
    return STATUS_OK;
}

Status time_attention(const TimingSetup *setup, KvType type, uint32_t context, uint32_t tokens,
                      Rates *rates) {
    AttentionTrial run = {
        .trial.setup = setup,
        .cache = {.type = type, .heads = KV_HEADS, .key_size = HEAD_SIZE, .value_size = HEAD_SIZE},
        .context = context,
        .tokens = tokens};
    Status status = measure_attention(&run, rates);
    trial_close(&run.trial);
    return status;
}
