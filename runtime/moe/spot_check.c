#include "runtime/moe/spot_check.h"

#include <math.h>
#include <stdlib.h>

#include "cache/loader.h"

/* The limit on the distance between the two outputs, divided by the length of the CPU's. Rounding stays
 * within a few hundredths. Another expert's weights give about 1.4, and weights of which a twentieth are
 * another's give about 0.3. */
#define TOLERANCE 0.15

/* The rows of float32 that follow the expert's weights in the check's memory. */
typedef enum { ROW_INPUT, ROW_INNER, ROW_CPU_OUTPUT, ROW_GPU_OUTPUT, ROW_WEIGHTS, ROW_GATE, ROW_COUNT } Row;

static size_t row_bytes(uint32_t max_columns) {
    return round_up(max_columns * sizeof(float), PAGE_ALIGNMENT);
}

size_t spot_check_bytes(const Network *network, const ExpertLayout *layout, const Device *cpu) {
    return round_up(layout->largest_slot, DIRECT_ALIGNMENT) + ROW_COUNT * row_bytes(network->max_columns) +
           cpu->ops->operand_bytes(1, network->max_columns);
}

static void choose_next(SpotCheck *check, CacheShape shape) {
    check->experts_to_skip = random_below(&check->random_state, shape.layers * shape.top_k);
}

Status spot_check_create(const Network *network, const ExpertLayout *layout, const Device *cpu,
                         SpotCheck **out) {
    SpotCheck *check = malloc(sizeof *check);
    if (!check)
        return FAIL_NO_MEMORY();
    *check = (SpotCheck){.expert_bytes = round_up(layout->largest_slot, DIRECT_ALIGNMENT),
                         .max_columns = network->max_columns};
    Status status = region_map(spot_check_bytes(network, layout, cpu), &check->memory);
    if (status == STATUS_OK)
        *out = check;
    else
        free(check);
    return status;
}

void spot_check_destroy(SpotCheck *check) {
    if (!check)
        return;
    region_unmap(&check->memory);
    free(check);
}

void spot_check_count_tokens(SpotCheck *check, uint32_t tokens) {
    check->tokens_to_wait -= min_u64(check->tokens_to_wait, tokens);
}

bool spot_check_wants_next(SpotCheck *check) {
    if (check->tokens_to_wait > 0)
        return false;
    if (check->experts_to_skip == 0)
        return true;
    check->experts_to_skip--;
    return false;
}

static float *row_of(const SpotCheck *check, Row row) {
    return (float *)(check->memory.data + check->expert_bytes + row * row_bytes(check->max_columns));
}

static Matrix decode_row(const Matrix *matrix, size_t row, float *values) {
    Matrix decoded = {.type = TYPE_F32, .rows = 1, .columns = matrix->columns};
    matrix_decode_row(matrix, row, values);
    matrix_place(&decoded, (const uint8_t *)values);
    return decoded;
}

/* The CPU's kernels round the input of quantised weights to 8 bits, more coarsely than the GPU's. With
 * `exact` the weights are widened row by row instead, which is slow but leaves the input as it is. */
static void multiply(const SpotCheck *check, Device *cpu, Buffer values, const Product *product, bool exact) {
    Operand input = {values, (DeviceMemory *)row_of(check, ROW_COUNT)};
    cpu->ops->reset_operand(cpu, &input);
    if (!exact) {
        cpu->ops->multiply(cpu, &input, product, 1);
        return;
    }
    for (size_t row = 0; row < product->weights->rows; row++) {
        Matrix weights = decode_row(product->weights, row, row_of(check, ROW_WEIGHTS));
        Matrix gate;
        Product part = *product;
        part.weights = &weights;
        if (product->gate) {
            gate = decode_row(product->gate, row, row_of(check, ROW_GATE));
            part.gate = &gate;
        }
        part.bias = buffer_columns(product->bias, row, 1);
        part.gate_bias = buffer_columns(product->gate_bias, row, 1);
        part.out = buffer_columns(product->out, row, 1);
        cpu->ops->multiply(cpu, &input, &part, 1);
    }
}

/* Returns NaN if either output is not finite. */
static double relative_distance(const float *actual, const float *expected, size_t count) {
    double distance = 0;
    double length = 0;
    for (size_t i = 0; i < count; i++) {
        distance += ((double)actual[i] - expected[i]) * ((double)actual[i] - expected[i]);
        length += (double)expected[i] * expected[i];
    }
    if (!isfinite(distance))
        return NAN;
    return distance == 0 ? 0 : sqrt(distance / length);
}

static Buffer host_bias(const Experts *experts, const Pass *pass, ExpertMatrix matrix, uint32_t expert) {
    return buffer_rows(network_host_vector(pass->resources.network, &experts->biases[matrix]), expert, 1);
}

/* Returns how far the GPU's output is from the CPU's. */
static double repeat_on_cpu(const SpotCheck *check, const Experts *experts, uint16_t expert, const Pass *pass,
                            const Matrix matrices[EXPERT_MATRICES], float weight, bool exact) {
    Buffer inner = host_buffer(row_of(check, ROW_INNER), 1, experts->inner_width);
    Product up = {.weights = &matrices[EXPERT_UP],
                  .gate = expert_gate(matrices),
                  .bias = host_bias(experts, pass, EXPERT_UP, expert),
                  .gate_bias = host_bias(experts, pass, EXPERT_GATE, expert),
                  .activation = experts->activation,
                  .out = inner};
    Product down = {.weights = &matrices[EXPERT_DOWN],
                    .bias = host_bias(experts, pass, EXPERT_DOWN, expert),
                    .factors = &weight,
                    .out = host_buffer(row_of(check, ROW_CPU_OUTPUT), 1, experts->width)};
    multiply(check, pass->resources.cpu, host_buffer(row_of(check, ROW_INPUT), 1, experts->width), &up,
             exact);
    multiply(check, pass->resources.cpu, inner, &down, exact);
    return relative_distance(row_of(check, ROW_GPU_OUTPUT), row_of(check, ROW_CPU_OUTPUT), experts->width);
}

Status spot_check_run(SpotCheck *check, Pass *pass, const ExpertWorker *worker, uint16_t expert) {
    const Experts *experts = worker->experts;
    const ExpertBatch *batch = worker->batch;
    check->tokens_to_wait = SPOT_CHECK_TOKENS;
    choose_next(check, pass->resources.network->moe);

    Device *gpu = pass->device;
    uint32_t first = batch->starts[expert];
    uint32_t row = first + random_below(&check->random_state, batch->starts[expert + 1] - first);
    gpu->ops->download(gpu, row_of(check, ROW_INPUT),
                       buffer_rows(worker->input.values, batch->tokens[row], 1));
    gpu->ops->download(gpu, row_of(check, ROW_GPU_OUTPUT), buffer_rows(batch->outputs, row, 1));
    const uint8_t *extents[MAX_EXPERT_EXTENTS];
    /* The pass has no need of this read, so a disk that fails it is left for the next miss to report. */
    if (expert_read(pass->resources.queue, &experts->on_disk, expert, check->memory.data, extents) !=
        STATUS_OK)
        return STATUS_OK;
    Matrix matrices[EXPERT_MATRICES];
    experts_matrices_at(experts, extents, matrices);

    double distance = repeat_on_cpu(check, experts, expert, pass, matrices, batch->weights[row], false);
    if (distance > TOLERANCE)
        distance = repeat_on_cpu(check, experts, expert, pass, matrices, batch->weights[row], true);
    TRY(pass_check_abandoned(pass));
    if (isnan(distance))
        return pass_fail_not_finite(pass, "an expert's output");
    if (distance > TOLERANCE) {
        pass->gpu_fault = GPU_FAULT_MISMATCH;
        return FAIL(STATUS_IO, "GPU %u gave a wrong result: an expert's output is %.0f%% away from the CPU's",
                    pass->resources.gpu->card.number, 100 * distance);
    }
    check->passed++;
    return STATUS_OK;
}
