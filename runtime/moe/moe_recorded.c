/* A MoE layer in a token that the GPU records. The GPU finds and runs the experts that are in VRAM by itself.
 * The host follows behind: it tells the cache of each choice, and has the CPU run the other experts. */
#include <string.h>

#include "runtime/forward/recording.h"
#include "runtime/moe/moe_layer.h"

typedef struct {
    RecordedLayer layer;
    const Moe *moe;
    uint32_t ranked_rows;
    uint32_t early_rows[MAX_LOOK_AHEAD];
} RecordedMoe;

/* All of this is in host memory. */
typedef struct {
    Choices choices;
    ExpertBatch batch;
    Operand input;
    Buffer sum;
} ServingScratch;

static ServingScratch take_scratch(const Moe *moe, Scratch *scratch) {
    const Network *network = moe->routing.network;
    ServingScratch taken;
    scratch->place = ON_CPU;
    taken.choices = choices_take(network, &moe->routing.router, scratch, 1, moe->spec.width, true);
    taken.batch = expert_batch_take(&moe->experts, scratch, network->moe, 1);
    taken.input = scratch_new_operand(scratch, 1, moe->experts.width);
    taken.sum = scratch_buffer(scratch, 1, moe->experts.width);
    scratch->place = ON_GPU;
    return taken;
}

void moe_measure_recorded(const Moe *moe, Scratch *scratch) {
    scratch_lasting_host_memory(scratch, sizeof(RecordedMoe));
    take_scratch(moe, scratch);
}

/* Gives the rows of `outputs` that belong to the missed experts. The GPU's table must agree with the cache,
 * or some expert would be counted twice or never. */
static Status list_missed_rows(const Moe *moe, Pass *pass, const ServingScratch *work, const LayerPost *post,
                               uint32_t *rows, uint32_t *count) {
    CacheShape shape = moe->routing.network->moe;
    *count = 0;
    for (uint32_t rank = 0; rank < shape.top_k; rank++) {
        bool missed = (post->missed >> rank & 1) != 0;
        ExpertKey key = shape_key(shape, moe->routing.index, work->choices.routes[rank]);
        if (missed == vram_cache_holds(pass->resources.vram_cache, key)) {
            pass->gpu_fault = GPU_FAULT_MISMATCH;
            return FAIL(STATUS_IO, "GPU %u gave a wrong result: its table of experts differs from the host's",
                        pass->resources.gpu->card.number);
        }
        if (missed)
            rows[(*count)++] = work->batch.pair_rows[rank];
    }
    return STATUS_OK;
}

typedef struct {
    VramCache *vram;
    ExpertWorker cpu;
} MissedExperts;

static void run_arrivals(void *user, const Arrival *arrivals, uint32_t count) {
    const MissedExperts *missed = user;
    WorkShare share = vram_cache_start_share(missed->vram);
    for (const Arrival *arrival = arrivals; arrival < arrivals + count; arrival++) {
        share.cpu_work += arrival_share(arrival) * share_work(vram_cache_expert_bytes(missed->vram), 1);
        if (arrival->whole)
            vram_cache_promote(missed->vram, arrival, true);
    }
    double start = clock_seconds();
    expert_worker_run(&missed->cpu, arrivals, count);
    vram_cache_end_share(missed->vram, &share, clock_seconds() - start);
}

static Status run_missed(const Moe *moe, Pass *pass, const ServingScratch *work, const LayerPost *post) {
    MissedExperts missed = {.vram = pass->resources.vram_cache,
                            .cpu = expert_worker_on_host(&moe->experts, pass, &work->batch)};
    missed.cpu.input = work->input;
    missed.cpu.inner = work->batch.inner;
    missed.cpu.outputs = work->batch.outputs;
    missed.cpu.device->ops->upload(missed.cpu.device, work->input.values, post->input);
    return experts_await(pass, run_arrivals, &missed);
}

static Status serve(const RecordedLayer *layer, Pass *pass, const LayerPost *post) {
    const RecordedMoe *record = (const RecordedMoe *)layer;
    const Moe *moe = record->moe;
    ServingScratch work = take_scratch(moe, &pass->scratch);
    Choices *choices = &work.choices;
    choices_fit_to_pass(choices, &moe->routing.router, pass);
    memcpy(choices->early_rows, record->early_rows, sizeof choices->early_rows);
    memcpy(choices->host_ranking, post->ranking,
           (size_t)record->ranked_rows * choices->ranking.columns * sizeof(float));
    TRY(routing_read(&moe->routing, pass, choices));
    expert_batch_sort(&work.batch, choices->routes, choices->weights, 1, moe->routing.network->moe);
    uint32_t missed_rows[MAX_TOP_K];
    uint32_t missed_count;
    TRY(list_missed_rows(moe, pass, &work, post, missed_rows, &missed_count));
    moe_fetch(moe, pass, choices);
    TRY(look_ahead_predict(&moe->routing, pass, choices));
    pass_add_time(pass, WORK_ROUTING);
    if (missed_count == 0)
        return STATUS_OK;

    TRY(run_missed(moe, pass, &work, post));
    Device *cpu = pass->resources.cpu;
    Gpu *gpu = pass->resources.gpu;
    cpu->ops->sum_rows(cpu, work.sum, work.batch.outputs, missed_rows, missed_count);
    TRY(pass_check_abandoned(pass));
    gpu->graph->answer(gpu, (const float *)work.sum.memory);
    return STATUS_OK;
}

void moe_record_experts(const Moe *moe, Pass *pass, const MoeScratch *work, uint32_t ranked_rows) {
    RecordedMoe *record = scratch_lasting_host_memory(&pass->scratch, sizeof *record);
    *record = (RecordedMoe){.layer.serve = serve, .moe = moe, .ranked_rows = ranked_rows};
    memcpy(record->early_rows, work->choices.early_rows, sizeof record->early_rows);
    recording_add_layer(pass, &record->layer);

    const Experts *experts = &moe->experts;
    LayerTable table = vram_cache_layer_table(pass->resources.vram_cache, moe->routing.index);
    Matrix matrices[EXPERT_MATRICES];
    experts_matrices_at(experts, (const uint8_t *const *)table.extents, matrices);
    SlotExperts layer = {.ranking = buffer_rows(work->choices.ranking, 0, ranked_rows),
                         .top_k = moe->routing.router.top_k,
                         .experts = moe->routing.router.experts,
                         .table = table.slots,
                         .up = &matrices[EXPERT_UP],
                         .gate = expert_gate(matrices),
                         .down = &matrices[EXPERT_DOWN],
                         .slot = table.extents[0],
                         .up_biases = experts->biases[EXPERT_UP],
                         .gate_biases = experts->biases[EXPERT_GATE],
                         .down_biases = experts->biases[EXPERT_DOWN],
                         .activation = experts->activation,
                         .input = work->input,
                         .inner = work->batch.inner,
                         .outputs = work->batch.outputs};
    Gpu *gpu = pass->resources.gpu;
    gpu->graph->start_experts(gpu, &layer);
}
