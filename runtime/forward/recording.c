#include "runtime/forward/recording.h"

/* A plain layer takes about five launches for each of its two steps, and one with several streams 25. */
enum { MOST_LAUNCHES_OF_A_STEP = 32 };

static bool is_in_a_layer(const Network *network, uint32_t step) {
    return network->step_layers[step] != NO_LAYER && network->step_layers[step] < (int)network->layer_count;
}

StepRange recording_steps(const Network *network) {
    uint32_t end = network->step_count;
    while (end > 0 && !is_in_a_layer(network, end - 1))
        end--;
    uint32_t first = end;
    while (first > 0 && network_place(network, network->step_layers[first - 1]) == ON_GPU)
        first--;
    return (StepRange){first, end};
}

uint32_t recording_most_launches(const Network *network) {
    StepRange steps = recording_steps(network);
    return (steps.end - steps.first) * MOST_LAUNCHES_OF_A_STEP;
}

void recording_add_layer(Pass *pass, RecordedLayer *layer) {
    layer->next = NULL;
    *pass->next_recorded = layer;
    pass->next_recorded = &layer->next;
}

static Status record_steps(Pass *pass, StepRange steps, RecordedLayer **layers) {
    Status status = STATUS_OK;
    pass->next_recorded = layers;
    if (steps.first == 0)
        pass_begin_preparations(pass);
    for (uint32_t i = steps.first; i < steps.end && status == STATUS_OK; i++)
        status = layer_run(pass->resources.network->steps[i], pass, pass->stream.here, pass->stream.here);
    pass->next_recorded = NULL;
    return status;
}

/* A recording that is lost ends this early, and `end` reports it. */
static Status record_and_serve(Pass *pass, StepRange steps) {
    Gpu *gpu = pass->resources.gpu;
    RecordedLayer *layers = NULL;
    TRY(record_steps(pass, steps, &layers));
    if (!gpu->graph->launch(gpu))
        return STATUS_OK;
    LayerPost post;
    for (const RecordedLayer *layer = layers; layer && gpu->graph->await_layer(gpu, &post);
         layer = layer->next) {
        ScratchSize mark = scratch_mark(&pass->scratch);
        TRY(layer->serve(layer, pass, &post));
        scratch_release(&pass->scratch, mark);
    }
    return STATUS_OK;
}

Status recording_run(Pass *pass, StepRange steps) {
    Gpu *gpu = pass->resources.gpu;
    VramCache *vram = pass->resources.vram_cache;
    if (vram)
        vram_cache_freeze(vram);
    gpu->graph->begin(gpu);
    Status status = record_and_serve(pass, steps);
    bool completed;
    Status waited = gpu->graph->end(gpu, &completed);
    if (vram)
        vram_cache_thaw(vram);
    TRY(status);
    TRY(waited);
    pass->recording_lost = !completed;
    return completed ? STATUS_OK : FAIL(STATUS_IO, "the GPU did not finish a recorded token");
}
