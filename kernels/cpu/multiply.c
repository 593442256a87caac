/* Matrix products: encodes the input rows that they need, then shares out their tiles.
 *
 * An operand's workspace holds a byte for each row, with a bit for each encoding made so far, then
 * every row in the narrow encoding, then every row in the wide one. */
#include <sched.h>
#include <stdatomic.h>
#include <string.h>

#include "kernels/cpu/state.h"

enum {
    /* These bound arrays on the stack. Longer lists are handled in several rounds. */
    PRODUCTS_AT_ONCE = 64,
    ENCODINGS_AT_ONCE = 1024,
    /* A smaller piece would cost more to hand to another thread than to encode. */
    ENCODED_VALUES_PER_PIECE = 16384,
    /* While a token's output is stored, that of the token this far ahead is prefetched. */
    STORE_AHEAD = 16,
    /* A thread claims up to this many tiles at once for one token, and proportionally fewer for more tokens.
     * Larger claims touch the shared counter less often, but balance the threads worse. */
    TOKEN_TILES_PER_CLAIM = 8,
    /* In multiply_twice all threads claim from one counter, so a thread's claims do not adjoin and each
     * starts without prefetched weights. Verifying four tokens was faster with claims of 8 or 24 than of 2.
     */
    MOST_TILES_PER_SHARED_CLAIM = 16,
    /* Up to this many decoded tokens take hardly longer over a tile than one does. */
    TOKENS_AT_RAM_SPEED = 4,
    /* Claims are made smaller if a thread would otherwise get fewer than this many. */
    LEAST_CLAIMS_OF_A_THREAD = 4,
};

static size_t encoded_row_bytes(size_t columns) {
    return divide_up(columns, STRIP_VALUES) * sizeof(Strip);
}

static size_t operand_bytes(size_t rows, size_t columns) {
    /* ENCODING_NONE is last, so its value is the number of real encodings. */
    return round_up(rows, 64) + ENCODING_NONE * rows * encoded_row_bytes(columns);
}

static void reset_operand(Device *device, const Operand *operand) {
    (void)device;
    memset(operand->workspace, 0, operand->values.rows);
}

static void *operand_row(const Operand *operand, Encoding encoding, size_t row) {
    const Buffer *values = &operand->values;
    if (encoding == ENCODING_NONE)
        return buffer_row(*values, row);
    return (uint8_t *)operand->workspace + round_up(values->rows, 64) +
           ((size_t)encoding * values->rows + row) * encoded_row_bytes(values->columns);
}

typedef struct {
    Cpu *cpu;
    const Operand *input;
    Encoding encoding;
    size_t count, rows_per_piece;
    uint32_t *rows;
} EncodeJob;

static void encode_piece(const void *context, size_t piece, uint32_t thread) {
    (void)thread;
    const EncodeJob *job = context;
    Buffer values = job->input->values;
    size_t end = min_u64(job->count, (piece + 1) * job->rows_per_piece);
    for (size_t i = piece * job->rows_per_piece; i < end; i++)
        job->cpu->kernels.encode(operand_row(job->input, job->encoding, job->rows[i]),
                                 buffer_row(values, job->rows[i]), values.columns, job->encoding);
}

static void encode_listed(EncodeJob *job) {
    cpu_run(job->cpu, encode_piece, job, divide_up(job->count, job->rows_per_piece));
    job->count = 0;
}

static bool has_encoding(const Matrix *matrix, Encoding encoding) {
    return matrix && type_encoding(matrix->type) == encoding;
}

/* Makes `encoding` of each input row that a product needs and that does not have it yet. */
static void encode_missing(Cpu *cpu, const Operand *input, Encoding encoding, const Product *products,
                           size_t count) {
    uint32_t rows[ENCODINGS_AT_ONCE];
    size_t rows_per_piece = divide_up(ENCODED_VALUES_PER_PIECE, max_u64(input->values.columns, 1));
    EncodeJob job = {
        .cpu = cpu, .input = input, .encoding = encoding, .rows_per_piece = rows_per_piece, .rows = rows};
    uint8_t *made = (uint8_t *)input->workspace;
    for (const Product *product = products; product < products + count; product++) {
        if (!has_encoding(product->weights, encoding) && !has_encoding(product->gate, encoding))
            continue;
        for (uint32_t token = 0; token < product->out.rows; token++) {
            uint32_t row = product_input_row(product, token);
            if (made[row] & 1 << encoding)
                continue;
            made[row] |= 1 << encoding;
            rows[job.count] = row;
            job.count++;
            if (job.count == ENCODINGS_AT_ONCE)
                encode_listed(&job);
        }
    }
    encode_listed(&job);
}

typedef struct {
    Cpu *cpu;
    const Operand *input;
    const Product *products;
    size_t count;
    size_t first_piece[PRODUCTS_AT_ONCE + 1]; /* each product's first piece, and then the total */
} MultiplyJob;

/* Some rows of one product's weights, for some of its tokens. */
typedef struct {
    const Product *product;
    uint32_t first_row, rows, first_token, tokens;
} ProductPiece;

static size_t product_pieces(const Product *product) {
    return divide_up(product->weights->rows, TILE_ROWS) * divide_up(product->out.rows, TILE_TOKENS);
}

static size_t product_of_piece(const MultiplyJob *job, size_t index) {
    size_t product = 0;
    while (index >= job->first_piece[product + 1])
        product++;
    return product;
}

/* Rows vary fastest, so that a run of tokens stays in cache while the weights stream past. */
static ProductPiece find_piece(const MultiplyJob *job, size_t index) {
    size_t p = product_of_piece(job, index);
    const Product *product = &job->products[p];
    index -= job->first_piece[p];
    uint32_t rows = product->weights->rows;
    uint32_t tokens = product->out.rows;
    size_t tiles = divide_up(rows, TILE_ROWS);
    size_t run = divide_up(tokens, divide_up(tokens, TILE_TOKENS));
    ProductPiece piece = {
        .product = product, .first_row = index % tiles * TILE_ROWS, .first_token = index / tiles * run};
    piece.rows = min_u64(TILE_ROWS, rows - piece.first_row);
    piece.tokens = min_u64(run, tokens - piece.first_token);
    return piece;
}

/* Tells the kernel which weights to prefetch while it works on `tile`. */
static void set_upcoming(Tile *tile, const Matrix *matrix, const ProductPiece *piece) {
    tile->upcoming = matrix_row(matrix, piece->first_row);
    tile->upcoming_bytes = piece->rows * type_row_bytes(matrix->type, matrix->columns);
}

static bool takes_gemm(const Cpu *cpu, const ProductKernels *kernels, uint32_t tokens) {
    if (cpu->device.row_kind == ROWS_OF_ANY_KIND)
        return tokens >= kernels->gemm_tokens;
    return cpu->device.row_kind == ROWS_OF_PROMPT;
}

static void run_tile(const MultiplyJob *job, const ProductPiece *piece, ProductScratch *scratch, Tile *tile) {
    Encoding encoding = type_encoding(tile->matrix->type);
    for (uint32_t t = 0; t < piece->tokens; t++)
        scratch->inputs[t] =
            operand_row(job->input, encoding, product_input_row(piece->product, piece->first_token + t));
    const ProductKernels *kernels = &job->cpu->kernels.products[tile->matrix->type];
    if (takes_gemm(job->cpu, kernels, piece->tokens))
        kernels->gemm(tile);
    else
        kernels->stream(tile);
}

static void multiply_piece(const void *context, size_t index, uint32_t thread) {
    const MultiplyJob *job = context;
    const Kernels *kernels = &job->cpu->kernels;
    ProductScratch *scratch = &job->cpu->scratch[thread].product;
    ProductPiece piece = find_piece(job, index);
    const Product *product = piece.product;
    Tile tile = {.first_row = piece.first_row,
                 .rows = piece.rows,
                 .tokens = piece.tokens,
                 .inputs = scratch->inputs,
                 .workspace = scratch->workspace};
    if (product->gate) {
        tile.matrix = product->gate;
        tile.out = scratch->gate;
        set_upcoming(&tile, product->weights, &piece);
        run_tile(job, &piece, scratch, &tile);
    }
    tile.matrix = product->weights;
    tile.out = scratch->out;
    tile.upcoming_bytes = 0;
    if (index + 1 < job->first_piece[job->count]) {
        ProductPiece next = find_piece(job, index + 1);
        set_upcoming(&tile, next.product->gate ? next.product->gate : next.product->weights, &next);
    }
    run_tile(job, &piece, scratch, &tile);

    for (uint32_t t = 0; t < piece.tokens; t++) {
        float *out = buffer_row(product->out, piece.first_token + t) + piece.first_row;
        /* Each token's output lies far from the last, where no hardware prefetcher looks. */
        for (uint32_t r = 0; t + STORE_AHEAD < piece.tokens && r < piece.rows; r += 16)
            __builtin_prefetch(out + STORE_AHEAD * product->out.stride + r, 1);
        cpu_finish_product(kernels, product, piece.first_token + t, piece.first_row, piece.rows,
                           scratch->out[t], scratch->gate[t], out);
    }
}

static void encode_all_missing(Cpu *cpu, const Operand *input, const Product *products, size_t count) {
    for (Encoding encoding = 0; encoding < ENCODING_NONE; encoding++)
        encode_missing(cpu, input, encoding, products, count);
}

/* Fills in a job of at most PRODUCTS_AT_ONCE. */
static void plan_job(MultiplyJob *job, Cpu *cpu, ProductList list) {
    *job = (MultiplyJob){.cpu = cpu, .input = list.input, .products = list.products, .count = list.count};
    for (size_t p = 0; p < job->count; p++)
        job->first_piece[p + 1] = job->first_piece[p] + product_pieces(&job->products[p]);
}

static size_t tiles_per_claim(const MultiplyJob *job) {
    size_t most_tokens = 1;
    for (size_t p = 0; p < job->count; p++)
        most_tokens = max_u64(most_tokens, job->products[p].out.rows);
    return max_u64(TOKEN_TILES_PER_CLAIM / most_tokens, 1);
}

static void multiply(Device *device, const Operand *input, const Product *products, size_t count) {
    Cpu *cpu = cpu_of(device);
    encode_all_missing(cpu, input, products, count);
    for (size_t first = 0; first < count; first += PRODUCTS_AT_ONCE) {
        MultiplyJob job;
        plan_job(&job, cpu, (ProductList){input, products + first, min_u64(PRODUCTS_AT_ONCE, count - first)});
        cpu_run_job(cpu, (ParallelJob){.run = multiply_piece,
                                       .context = &job,
                                       .pieces = job.first_piece[job.count],
                                       .batch = tiles_per_claim(&job)});
    }
}

/* ---- Two rounds of products as one job, so that no thread waits for the first round to end. ---- */

/* The tiles of both rounds are claimed in order. So when a thread waits for a second product's input, every
 * tile that writes it is already with a running thread, and the wait ends even if the job is abandoned. */
typedef struct {
    MultiplyJob first, second;
    size_t claim, first_claims;
    atomic_size_t next_claim;
    atomic_size_t tiles_left[PRODUCTS_AT_ONCE]; /* by first product */
    int readers[PRODUCTS_AT_ONCE];              /* likewise: the second product that reads it, or -1 */
    atomic_bool input_ready[PRODUCTS_AT_ONCE];  /* by second product */
} TwiceJob;

static void encode_input_of_second(TwiceJob *job, int index) {
    const Product *product = &job->second.products[index];
    const Operand *input = job->second.input;
    Encoding encoding = type_encoding(product->weights->type);
    for (uint32_t token = 0; token < product->out.rows && encoding != ENCODING_NONE; token++) {
        uint32_t row = product_input_row(product, token);
        job->second.cpu->kernels.encode(operand_row(input, encoding, row), buffer_row(input->values, row),
                                        input->values.columns, encoding);
        ((uint8_t *)input->workspace)[row] |= 1 << encoding;
    }
    atomic_store_explicit(&job->input_ready[index], true, memory_order_release);
}

static void run_first_tile(TwiceJob *job, size_t index, uint32_t thread) {
    multiply_piece(&job->first, index, thread);
    size_t product = product_of_piece(&job->first, index);
    bool was_last = atomic_fetch_sub_explicit(&job->tiles_left[product], 1, memory_order_acq_rel) == 1;
    if (was_last && job->readers[product] >= 0)
        encode_input_of_second(job, job->readers[product]);
}

static void run_second_tile(TwiceJob *job, size_t index, uint32_t thread) {
    while (
        !atomic_load_explicit(&job->input_ready[product_of_piece(&job->second, index)], memory_order_acquire))
        sched_yield();
    multiply_piece(&job->second, index, thread);
}

static void run_next_claim(const void *context, size_t piece, uint32_t thread) {
    (void)piece;
    TwiceJob *job = *(TwiceJob *const *)context;
    size_t claim = atomic_fetch_add_explicit(&job->next_claim, 1, memory_order_relaxed);
    bool is_first = claim < job->first_claims;
    const MultiplyJob *round = is_first ? &job->first : &job->second;
    size_t start = (is_first ? claim : claim - job->first_claims) * job->claim;
    size_t end = min_u64(start + job->claim, round->first_piece[round->count]);
    for (size_t index = start; index < end; index++)
        if (is_first)
            run_first_tile(job, index, thread);
        else
            run_second_tile(job, index, thread);
}

/* Returns the first product that writes the input of a second one, or -1. */
static int find_writer(ProductList first, const Operand *inner, const Product *second) {
    for (size_t i = 0; i < first.count; i++)
        if ((const float *)first.products[i].out.memory ==
            buffer_row(inner->values, product_input_row(second, 0)))
            return (int)i;
    return -1;
}

/* Returns how many tiles a thread takes from the shared counter at once. It takes fewer when the products
 * have many tokens on average, or when the job would otherwise be too coarse to share evenly. */
static size_t tiles_per_shared_claim(const MultiplyJob *job) {
    size_t tokens = 0;
    for (size_t p = 0; p < job->count; p++)
        tokens += job->products[p].out.rows;
    size_t tile_cost = divide_up(max_u64(tokens, 1), max_u64(job->count, 1) * TOKENS_AT_RAM_SPEED);
    size_t balanced = job->first_piece[job->count] / ((size_t)LEAST_CLAIMS_OF_A_THREAD * job->cpu->threads);
    return max_u64(min_u64(MOST_TILES_PER_SHARED_CLAIM / tile_cost, balanced), 1);
}

static void multiply_twice(Device *device, ProductList first, ProductList second) {
    /* A prompt's rounds are long, and have many rows to encode, which all threads should share. */
    if (device->row_kind == ROWS_OF_PROMPT || max_u64(first.count, second.count) > PRODUCTS_AT_ONCE) {
        multiply(device, first.input, first.products, first.count);
        multiply(device, second.input, second.products, second.count);
        return;
    }
    Cpu *cpu = cpu_of(device);
    encode_all_missing(cpu, first.input, first.products, first.count);
    TwiceJob job = {0};
    plan_job(&job.first, cpu, first);
    plan_job(&job.second, cpu, second);
    job.claim = tiles_per_shared_claim(first.count > 0 ? &job.first : &job.second);
    job.first_claims = divide_up(job.first.first_piece[first.count], job.claim);
    for (size_t i = 0; i < first.count; i++) {
        atomic_init(&job.tiles_left[i], product_pieces(&first.products[i]));
        job.readers[i] = -1;
    }
    for (size_t i = 0; i < second.count; i++) {
        int writer = find_writer(first, second.input, &second.products[i]);
        atomic_init(&job.input_ready[i], writer < 0);
        if (writer < 0)
            encode_all_missing(cpu, second.input, &second.products[i], 1);
        else
            job.readers[writer] = (int)i;
    }
    TwiceJob *shared = &job;
    cpu_run(cpu, run_next_claim, (const void *)&shared,
            job.first_claims + divide_up(job.second.first_piece[second.count], job.claim));
}

void cpu_fill_multiply(DeviceOps *ops) {
    ops->operand_bytes = operand_bytes;
    ops->reset_operand = reset_operand;
    ops->multiply = multiply;
    ops->multiply_twice = multiply_twice;
}
