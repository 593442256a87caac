#include "kernels/self_test/graph_tests.h"

#include <math.h>
#include <string.h>

enum {
    EXPERTS = 5,
    TOP_K = 3,
    RANKING_ROWS = 2,
    RANKING_COLUMNS = 2 * (TOP_K + 1),
    RANKING_VALUES = RANKING_ROWS * RANKING_COLUMNS,
    INNER_WIDTH = 64,
    OUTPUT_WIDTH = 40,
    SLOT_ALIGNMENT = 256,
};

typedef enum { UP, GATE, DOWN, MATRICES } SlotMatrix;

typedef struct {
    Harness *harness;
    Device *device;
    Gpu *gpu;
    const GraphCase *test;
    uint32_t token;
    Matrix matrices[EXPERTS][MATRICES];
    const uint8_t *slots[EXPERTS];
    DeviceMemory *table;
    Buffer biases[MATRICES];
    Operand input, inner;
    Buffer first_input, ranking, outputs, sum, totals;
    float *rankings; /* each layer's */
    float *posts;    /* for each layer: the ranking as it was posted, and then which ranks were missed */
    float *host_input;
} GraphRig;

enum { POST_VALUES = RANKING_VALUES + TOP_K };

static void make_slot(GraphRig *rig, uint32_t expert) {
    const ProductCase *up = &rig->test->up;
    Matrix *matrices = rig->matrices[expert];
    matrices[UP] = up->weights;
    matrices[GATE] = up->gate.rows > 0 ? up->gate : up->weights;
    matrices[DOWN] = sample_shape(TYPE_Q8_0, OUTPUT_WIDTH, INNER_WIDTH);
    size_t offsets[MATRICES + 1] = {0};
    for (SlotMatrix m = 0; m < MATRICES; m++) {
        matrices[m].rows = m == DOWN ? OUTPUT_WIDTH : INNER_WIDTH;
        matrices[m].scaling.skipped_rows = 0;
        offsets[m + 1] = offsets[m] + round_up(matrix_bytes(&matrices[m]), SLOT_ALIGNMENT);
    }
    uint8_t *bytes = harness_host_memory(rig->harness, offsets[MATRICES]);
    uint64_t seed = 1 + expert;
    for (SlotMatrix m = 0; m < MATRICES; m++) {
        matrix_place(&matrices[m], bytes + offsets[m]);
        sample_weights(&seed, &matrices[m]);
    }
    rig->slots[expert] =
        rig->gpu ? (const uint8_t *)harness_memory(rig->harness, bytes, offsets[MATRICES]) : bytes;
    for (SlotMatrix m = 0; m < MATRICES; m++)
        matrix_place(&matrices[m], rig->slots[expert] + offsets[m]);
}

/* The layers choose different runs of experts, so that some have a miss and some have none. */
static void make_rankings(GraphRig *rig) {
    rig->rankings = harness_floats(rig->harness, (size_t)rig->test->layers * RANKING_VALUES);
    for (uint32_t layer = 0; layer < rig->test->layers; layer++)
        for (uint32_t rank = 0; rank < TOP_K; rank++)
            rig->rankings[layer * RANKING_VALUES + rank] = (float)((layer + TOP_K - 1 - rank) % EXPERTS);
}

static void make_rig(GraphRig *rig) {
    Harness *harness = rig->harness;
    ProductCase up = rig->test->up;
    up.tokens = 1;
    for (uint32_t expert = 0; expert < EXPERTS; expert++)
        make_slot(rig, expert);
    for (SlotMatrix m = 0; m < MATRICES && up.biased; m++)
        rig->biases[m] = harness_buffer(harness, EXPERTS, rig->matrices[0][m].rows);
    rig->table = harness_memory(harness, NULL, sizeof rig->slots);
    rig->first_input = harness_product_input(harness, &up).values;
    rig->input = harness_operand(harness, harness_buffer_of(harness, NULL, 1, up.weights.columns));
    Buffer inner = {.rows = TOP_K, .columns = INNER_WIDTH, .stride = INNER_WIDTH};
    inner.memory = harness_memory(harness, NULL, sizeof(float[TOP_K][INNER_WIDTH]));
    rig->inner = harness_operand(harness, inner);
    rig->outputs = (Buffer){.rows = TOP_K, .columns = OUTPUT_WIDTH, .stride = OUTPUT_WIDTH};
    rig->outputs.memory = harness_memory(harness, NULL, sizeof(float[TOP_K][OUTPUT_WIDTH]));
    rig->ranking = harness_buffer_of(harness, NULL, RANKING_ROWS, RANKING_COLUMNS);
    rig->sum = harness_buffer_of(harness, NULL, 1, OUTPUT_WIDTH);
    rig->totals = harness_buffer_of(harness, NULL, rig->test->layers, OUTPUT_WIDTH);
    make_rankings(rig);
    rig->posts = harness_host_memory(harness, (size_t)rig->test->layers * POST_VALUES * sizeof(float));
    rig->host_input = harness_host_memory(harness, up.weights.columns * sizeof(float));
}

static bool has_slot(const GraphRig *rig, uint32_t expert) {
    return expert != rig->token % EXPERTS;
}

/* Stands for the missed experts. It depends on the input that the host was given, and is of the size of a
 * hit's output. */
static void make_answer(const GraphRig *rig, const float *input, uint32_t layer, float answer[OUTPUT_WIDTH]) {
    uint32_t width = rig->input.values.columns;
    for (uint32_t i = 0; i < OUTPUT_WIDTH; i++)
        answer[i] =
            copysignf(1 + (float)((layer + i) % 3), input[(width - 1) - i * width / OUTPUT_WIDTH]) / 4;
}

static void note_post(GraphRig *rig, uint32_t layer, const float *ranking, uint32_t missed) {
    float *post = rig->posts + (size_t)layer * POST_VALUES;
    memcpy(post, ranking, RANKING_VALUES * sizeof *post);
    for (uint32_t rank = 0; rank < TOP_K; rank++)
        post[RANKING_VALUES + rank] = (float)(missed >> rank & 1);
}

static void run_experts_plainly(GraphRig *rig, uint32_t layer) {
    Device *device = rig->device;
    const float *ranking = rig->rankings + (size_t)layer * RANKING_VALUES;
    uint32_t missed = 0;
    uint32_t hit_rows[TOP_K];
    uint32_t hits = 0;
    device->ops->reset_operand(device, &rig->inner);
    for (uint32_t rank = 0; rank < TOP_K; rank++) {
        uint32_t expert = (uint32_t)ranking[rank];
        const Matrix *matrices = rig->matrices[expert];
        if (!has_slot(rig, expert)) {
            missed |= 1u << rank;
            continue;
        }
        Product up = {.weights = &matrices[UP],
                      .gate = rig->test->up.gate.rows > 0 ? &matrices[GATE] : NULL,
                      .bias = buffer_rows(rig->biases[UP], expert, 1),
                      .gate_bias = buffer_rows(rig->biases[GATE], expert, 1),
                      .activation = rig->test->up.activation,
                      .out = buffer_rows(rig->inner.values, rank, 1)};
        Product down = {.weights = &matrices[DOWN],
                        .bias = buffer_rows(rig->biases[DOWN], expert, 1),
                        .first_row = rank,
                        .factors = ranking + RANKING_COLUMNS / 2 + rank,
                        .out = buffer_rows(rig->outputs, rank, 1)};
        device->ops->multiply(device, &rig->input, &up, 1);
        device->ops->multiply(device, &rig->inner, &down, 1);
        hit_rows[hits++] = rank;
    }
    device->ops->sum_rows(device, rig->sum, rig->outputs, hit_rows, hits);
    note_post(rig, layer, ranking, missed);
    if (missed == 0)
        return;
    float answer[OUTPUT_WIDTH];
    device->ops->download(device, rig->host_input, rig->input.values);
    make_answer(rig, rig->host_input, layer, answer);
    device->ops->upload(device, buffer_rows(rig->outputs, 0, 1), answer);
    device->ops->add(device, rig->sum, buffer_rows(rig->outputs, 0, 1), 1);
}

/* The matrices are described as they lie in the last slot, so that the others are at any distance from it. */
static void record_experts(const GraphRig *rig) {
    const Matrix *matrices = rig->matrices[EXPERTS - 1];
    SlotExperts experts = {.ranking = rig->ranking,
                           .top_k = TOP_K,
                           .experts = EXPERTS,
                           .table = rig->table,
                           .up = &matrices[UP],
                           .gate = rig->test->up.gate.rows > 0 ? &matrices[GATE] : NULL,
                           .down = &matrices[DOWN],
                           .slot = rig->slots[EXPERTS - 1],
                           .up_biases = rig->biases[UP],
                           .gate_biases = rig->biases[GATE],
                           .down_biases = rig->biases[DOWN],
                           .activation = rig->test->up.activation,
                           .input = rig->input,
                           .inner = rig->inner,
                           .outputs = rig->outputs};
    rig->gpu->graph->start_experts(rig->gpu, &experts);
    rig->gpu->graph->sum_experts(rig->gpu, rig->sum);
}

static void run_layers(GraphRig *rig) {
    Device *device = rig->device;
    device->ops->copy(device, rig->input.values, rig->first_input);
    device->ops->scale(device, rig->input.values, rig->token % 2 ? -1 : 1);
    for (uint32_t layer = 0; layer < rig->test->layers; layer++) {
        device->ops->scale(device, rig->input.values, -1);
        device->ops->reset_operand(device, &rig->input);
        device->ops->upload(device, rig->ranking, rig->rankings + (size_t)layer * RANKING_VALUES);
        if (rig->gpu)
            record_experts(rig);
        else
            run_experts_plainly(rig, layer);
        if (rig->token == 2 && layer == 0)
            device->ops->clamp(device, rig->sum, 0.1f);
        device->ops->copy(device, buffer_rows(rig->totals, layer, 1), rig->sum);
    }
}

static bool has_later_miss(const GraphRig *rig, uint32_t layer) {
    for (uint32_t later = layer + 1; later < rig->test->layers; later++)
        for (uint32_t rank = 0; rank < TOP_K; rank++)
            if (!has_slot(rig, (uint32_t)rig->rankings[later * RANKING_VALUES + rank]))
                return true;
    return false;
}

static void serve_layers(GraphRig *rig, TokenLoss loss) {
    const GraphOps *graph = rig->gpu->graph;
    if (loss == LOSE_BY_SILENCE)
        (void)rig->device->ops->wait(rig->device);
    LayerPost post;
    for (uint32_t layer = 0; layer < rig->test->layers && graph->await_layer(rig->gpu, &post); layer++) {
        note_post(rig, layer, post.ranking, post.missed);
        if (post.missed == 0 || (loss == LOSE_BY_LAST_ANSWER && !has_later_miss(rig, layer)))
            continue;
        if (loss == LOSE_BY_CANCEL)
            return;
        float answer[OUTPUT_WIDTH];
        make_answer(rig, post.input, layer, answer);
        graph->answer(rig->gpu, answer);
    }
}

/* Returns whether the token was completed. A GPU that has failed says so again when the test ends. */
static bool run_recorded(GraphRig *rig, TokenLoss loss) {
    const GraphOps *graph = rig->gpu->graph;
    graph->begin(rig->gpu);
    run_layers(rig);
    if (loss == LOSE_BY_DOWNLOAD)
        rig->device->ops->download(rig->device, rig->host_input, rig->input.values);
    if (loss != LOSE_BY_EARLY_END && graph->launch(rig->gpu))
        serve_layers(rig, loss);
    bool completed;
    (void)graph->end(rig->gpu, &completed);
    return completed;
}

/* Returns whether the token was lost if it should be, and then completed. */
static bool run_on_gpu(GraphRig *rig) {
    for (uint32_t expert = 0; expert < EXPERTS; expert++)
        slot_table_set(rig->gpu, rig->table, expert,
                       (const void *[]){has_slot(rig, expert) ? rig->slots[expert] : NULL}, 1);
    if (rig->test->loss != LOSE_NOTHING && run_recorded(rig, rig->test->loss))
        return false;
    return run_recorded(rig, LOSE_NOTHING);
}

void graph_test(Harness *harness, const void *setting) {
    GraphRig rig = {
        .harness = harness, .device = harness_device(harness), .gpu = harness_gpu(harness), .test = setting};
    make_rig(&rig);
    for (; rig.token < rig.test->tokens; rig.token++) {
        Buffer totals = harness_buffer_of(harness, NULL, rig.totals.rows, rig.totals.columns);
        bool sound = true;
        if (rig.gpu)
            sound = run_on_gpu(&rig);
        else
            run_layers(&rig);
        rig.device->ops->copy(rig.device, totals, rig.totals);
        harness_buffer_of(harness, sound ? rig.posts : NULL, rig.test->layers, POST_VALUES);
    }
}
