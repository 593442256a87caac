/* Products with weights that have a row for each input value. A piece takes a band of the columns for a
 * few tokens, and adds up the band's rows. */
#include <string.h>

#include "kernels/cpu/state.h"

/* A piece has BAND columns, which is a whole number of blocks in every type, and up to BAND_TOKENS tokens. */
enum { BAND = 256, BAND_TOKENS = 32 };

typedef float BandSums[BAND_TOKENS][BAND];

_Static_assert(sizeof(BandSums) <= TILE_WORKSPACE_BYTES, "the sums fit in a thread's workspace");

typedef struct {
    Cpu *cpu;
    Buffer input;
    const Product *product;
    size_t bands;
} TransposedJob;

/* Writes one token's outputs for a band. With a gate, the sums alternate between gate and value. */
static void finish_band(const TransposedJob *job, size_t token, size_t first, size_t count, float *sums) {
    float gates[BAND / 2];
    if (job->product->gate) {
        first /= 2;
        count /= 2;
        for (size_t i = 0; i < count; i++) {
            gates[i] = sums[2 * i];
            sums[i] = sums[2 * i + 1];
        }
    }
    cpu_finish_product(&job->cpu->kernels, job->product, token, first, count, sums, gates,
                       buffer_row(job->product->out, token) + first);
}

static void multiply_band(const void *context, size_t piece, uint32_t thread) {
    const TransposedJob *job = context;
    const Product *product = job->product;
    size_t first = piece % job->bands * BAND;
    size_t first_token = piece / job->bands * BAND_TOKENS;
    size_t tokens = min_u64(BAND_TOKENS, product->out.rows - first_token);
    Matrix band = *product->weights;
    band.columns = min_u64(BAND, band.columns - first);
    band.planes[PLANE_CODES].data += type_row_bytes(band.type, first);

    float(*sums)[BAND] = (void *)job->cpu->scratch[thread].product.workspace;
    memset(sums, 0, tokens * sizeof *sums);
    for (size_t row = 0; row < band.rows; row++) {
        float weights[BAND];
        matrix_decode_row(&band, row, weights);
        for (size_t t = 0; t < tokens; t++)
            job->cpu->kernels.add(sums[t], weights,
                                  buffer_row(job->input, product_input_row(product, first_token + t))[row],
                                  band.columns);
    }
    for (size_t t = 0; t < tokens; t++)
        finish_band(job, first_token + t, first, band.columns, sums[t]);
}

static void multiply_transposed(Device *device, Buffer input, const Product *product) {
    TransposedJob job = {.cpu = cpu_of(device),
                         .input = input,
                         .product = product,
                         .bands = divide_up(product->weights->columns, BAND)};
    cpu_run(job.cpu, multiply_band, &job, job.bands * divide_up(product->out.rows, BAND_TOKENS));
}

void cpu_fill_transposed(DeviceOps *ops) {
    ops->multiply_transposed = multiply_transposed;
}
