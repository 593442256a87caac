#include "runtime/forward/scratch_plan.h"

#include <assert.h>

#include "runtime/forward/pieces.h"

static bool is_split(const Network *network) {
    for (int layer = 0; layer < (int)network->layer_count; layer++)
        if (network_place(network, layer) != network_place(network, NO_LAYER))
            return true;
    return false;
}

Scratch scratch_for_network(const Network *network, Device *cpu, Gpu *gpu, PassKind kind) {
    return (Scratch){.devices = {[ON_CPU] = cpu, [ON_GPU] = gpu ? &gpu->device : NULL},
                     .place = network_place(network, NO_LAYER),
                     .split = gpu && is_split(network),
                     .keeps_inputs = kind == PASS_VERIFY};
}

uint16_t *scratch_begin_pass(Scratch *scratch, const Network *network, uint32_t rows, SharedRows *stream) {
    size_t routes = (size_t)rows * network->moe.layers * network->moe.top_k;
    uint16_t *memory = scratch_host_memory(scratch, routes * sizeof *memory);
    *stream = scratch_shared_rows(scratch, rows, network->stream_width);
    return memory;
}

static ScratchSize measure(const Network *network, Scratch *scratch, uint32_t rows, uint32_t rows_of_a_step) {
    SharedRows stream;
    scratch_begin_pass(scratch, network, rows, &stream);
    for (uint32_t i = 0; i < network->preparation_count; i++)
        network->preparations[i]->measure(network->preparations[i], scratch, rows);
    for (uint32_t i = 0; i < network->step_count; i++) {
        scratch->place = network_place(network, network->step_layers[i]);
        layer_measure(network->steps[i], scratch, buffer_rows(stream.here, 0, rows_of_a_step));
    }
    return scratch_needed(scratch);
}

ScratchSize scratch_measure_pass(const Network *network, Device *cpu, Gpu *gpu, PassKind kind,
                                 uint32_t rows) {
    Scratch scratch = scratch_for_network(network, cpu, gpu, kind);
    return measure(network, &scratch, rows, rows);
}

ScratchSize scratch_measure_pieces(const Network *network, Device *cpu, Gpu *gpu, uint32_t position,
                                   uint32_t rows, uint32_t piece_rows) {
    Scratch scratch = scratch_for_network(network, cpu, gpu, PASS_PREFILL);
    pieces_take_backup_room(&scratch, network, position);
    return measure(network, &scratch, rows, piece_rows);
}

static uint32_t next_step(uint32_t rows) {
    return rows + max_u64(rows / SCRATCH_STEPS_PER_OCTAVE, 1);
}

bool scratch_plan_has_room(const ScratchPlan *plan, ScratchSize size) {
    return size.bytes[ON_CPU] <= plan->room.bytes[ON_CPU] && size.bytes[ON_GPU] <= plan->room.bytes[ON_GPU];
}

void scratch_plan_make(ScratchPlan *plan, const Network *network, Device *cpu, Gpu *gpu, uint32_t most_rows,
                       ScratchSize room) {
    plan->room = room;
    plan->step_count = 0;
    for (uint32_t rows = 0; rows < most_rows; plan->step_count++) {
        rows = min_u64(next_step(rows), most_rows);
        plan->step_rows[plan->step_count] = rows;
        plan->step_sizes[plan->step_count] = scratch_measure_pass(network, cpu, gpu, PASS_PREFILL, rows);
    }
    plan->most_verify_rows = 0;
    for (uint32_t rows = 1; rows <= MAX_VERIFY_ROWS; rows++) {
        plan->verify_sizes[rows] = scratch_measure_pass(network, cpu, gpu, PASS_VERIFY, rows);
        if (!scratch_plan_has_room(plan, plan->verify_sizes[rows]))
            break;
        plan->most_verify_rows = rows;
    }
}

ScratchSize scratch_plan_size(const ScratchPlan *plan, PassKind kind, uint32_t rows) {
    if (kind == PASS_VERIFY) {
        assert(rows <= plan->most_verify_rows);
        return plan->verify_sizes[rows];
    }
    uint32_t step = 0;
    while (step + 1 < plan->step_count && plan->step_rows[step] < rows)
        step++;
    assert(rows <= plan->step_rows[step]);
    return plan->step_sizes[step];
}
