/* In a layer on the GPU, the experts that are in VRAM run there. Each of the others is either uploaded or run
 * by the CPU, whichever lets the two devices finish sooner. */
#include "runtime/moe/executors.h"
#include "runtime/moe/spot_check.h"

enum {
    /* A longer pass uploads all its experts. The GPU's arithmetic is then the limit, not the bus, and the CPU
     * would need as much scratch as the GPU. */
    MOST_SHARED_TOKENS = 1024,
    /* In a pass of up to this many tokens, each expert has only a few. So the CPU takes those that the bus
     * cannot take at once: the ones that are partly read, or are not pinned. */
    MOST_URGENT_TOKENS = 32,
    /* With this many uses for each expert on average, a layer's most used experts are as good as certain. */
    USES_FOR_STAGING = 4,
};

typedef struct {
    Pass *pass;
    VramCache *vram; /* NULL if the CPU runs every expert */
    ExpertWorker gpu, cpu;
    bool cpu_takes_part;
    bool urgent;
    bool decoding;
    Arrival staged[MAX_ARRIVALS]; /* uploaded before the layer began, and launched with its hits */
    uint32_t staged_count;
    int checked_expert; /* the one that the spot check has chosen, or -1 */
} GpuExperts;

static bool cpu_takes_part(const Network *network, uint32_t tokens) {
    return network->experts_on_cpu || tokens <= MOST_SHARED_TOKENS;
}

/* Takes the CPU worker's buffers. A long pass leaves them unused, but must not measure smaller than a short
 * one. */
static void take_host_rows(const Experts *experts, Scratch *scratch, const Network *network, uint32_t tokens,
                           ExpertWorker *cpu) {
    size_t rows = cpu_takes_part(network, tokens) ? tokens : MOST_SHARED_TOKENS;
    scratch->place = ON_CPU;
    cpu->input = scratch_new_operand(scratch, rows, experts->width);
    cpu->inner = scratch_new_operand(scratch, rows * network->moe.top_k, experts->inner_width);
    cpu->outputs = scratch_buffer(scratch, rows * network->moe.top_k, experts->width);
    scratch->place = ON_GPU;
}

static void measure(const Experts *experts, Scratch *scratch, const Network *network, uint32_t tokens) {
    ExpertWorker cpu;
    take_host_rows(experts, scratch, network, tokens, &cpu);
}

static void run_on_gpu(GpuExperts *work, const Arrival *arrivals, uint32_t count) {
    SpotCheck *check = work->pass->resources.spot_check;
    for (uint32_t i = 0; check && work->checked_expert < 0 && i < count; i++)
        if (spot_check_wants_next(check))
            work->checked_expert = arrivals[i].expert;
    expert_worker_run(&work->gpu, arrivals, count);
}

/* The CPU needs the input only if some expert is not in VRAM. It is fetched before the hits are launched, so
 * that the two devices then work side by side. */
static void launch_hits(GpuExperts *work) {
    Device *gpu = work->gpu.device;
    expert_cache_poll(work->pass->resources.cache);
    if (work->cpu_takes_part && !(work->vram && vram_cache_has_all(work->vram)))
        gpu->ops->download(gpu, (float *)work->cpu.input.values.memory, work->gpu.input.values);
    if (!work->vram)
        return;
    Arrival hits[MOST_LAUNCHED];
    for (;;) {
        uint32_t count = vram_cache_take_hits(work->vram, hits, MOST_LAUNCHED);
        if (count == 0)
            break;
        run_on_gpu(work, hits, count);
    }
    work->staged_count = vram_cache_take_staged(work->vram, work->staged);
    run_on_gpu(work, work->staged, work->staged_count);
}

static void run_on_cpu(const GpuExperts *work, const Arrival *arrivals, uint32_t count) {
    Device *gpu = work->gpu.device;
    const ExpertBatch *batch = work->gpu.batch;
    expert_worker_run(&work->cpu, arrivals, count);
    for (const Arrival *arrival = arrivals; arrival < arrivals + count; arrival++)
        if (arrival->whole)
            gpu->ops->upload(
                gpu, expert_batch_rows(batch, work->gpu.outputs, arrival->expert),
                (const float *)expert_batch_rows(batch, work->cpu.outputs, arrival->expert).memory);
}

static void upload_and_run(GpuExperts *work, Arrival *arrivals, uint32_t count) {
    for (uint32_t done = 0; done < count;) {
        uint32_t taken = vram_cache_upload(work->vram, arrivals + done, count - done, work->decoding);
        run_on_gpu(work, arrivals + done, taken);
        expert_cache_poll(work->pass->resources.cache);
        done += taken;
    }
}

static bool was_staged(const GpuExperts *work, uint16_t expert) {
    for (uint32_t i = 0; i < work->staged_count; i++)
        if (work->staged[i].expert == expert)
            return true;
    return false;
}

/* Lists the arrivals that are whole and have yet to run. The cache delivers the others again once they are
 * whole. */
static uint32_t list_whole(const GpuExperts *work, const Arrival *arrivals, uint32_t count, Arrival *whole) {
    uint32_t whole_count = 0;
    for (const Arrival *arrival = arrivals; arrival < arrivals + count; arrival++) {
        if (!arrival->whole || was_staged(work, arrival->expert))
            continue;
        whole[whole_count] = *arrival;
        whole[whole_count++].first = true;
    }
    return whole_count;
}

/* Divides the arrivals between the GPU and the CPU. An expert that is only partly read goes to the CPU, which
 * can start on it at once, and stays there. */
static void share_out(GpuExperts *work, const Arrival *arrivals, uint32_t count) {
    VramCache *vram = work->vram;
    WorkShare share = vram_cache_start_share(vram);
    Arrival uploaded[MAX_ARRIVALS];
    Arrival kept[MAX_ARRIVALS];
    uint32_t upload_count = 0;
    uint32_t kept_count = 0;
    uint64_t bytes = vram_cache_expert_bytes(vram);
    for (const Arrival *arrival = arrivals; arrival < arrivals + count; arrival++) {
        uint32_t tokens = expert_batch_tokens(work->gpu.batch, arrival->expert);
        bool untouched = arrival->first && arrival->whole;
        bool may_upload = untouched && (!work->urgent || vram_cache_is_pinned(vram, arrival));
        if (!may_upload)
            share.cpu_work += share_work(bytes, tokens) * arrival_share(arrival);
        if (may_upload && share_assign(&share, bytes, tokens))
            uploaded[upload_count++] = *arrival;
        else
            kept[kept_count++] = *arrival;
    }
    upload_and_run(work, uploaded, upload_count);
    for (uint32_t i = 0; i < kept_count; i++)
        if (kept[i].whole)
            vram_cache_promote(vram, &kept[i], work->decoding);
    double start = clock_seconds();
    run_on_cpu(work, kept, kept_count);
    vram_cache_end_share(vram, &share, clock_seconds() - start);
}

/* The arrivals' slots are released after this. The VRAM cache keeps its own hold on those that it is still
 * copying. */
static void run_arrivals(void *user, const Arrival *arrivals, uint32_t count) {
    GpuExperts *work = user;
    Arrival whole[MAX_ARRIVALS];
    if (!work->vram)
        run_on_cpu(work, arrivals, count);
    else if (work->urgent)
        share_out(work, arrivals, count);
    else if (work->cpu_takes_part)
        share_out(work, whole, list_whole(work, arrivals, count, whole));
    else
        upload_and_run(work, whole, list_whole(work, arrivals, count, whole));
}

/* Otherwise the bus would stand still until the next layer has attended and routed. */
static void stage_next_layer(const GpuExperts *work) {
    const Pass *pass = work->pass;
    CacheShape shape = pass->resources.network->moe;
    if (work->vram && !work->urgent && !work->decoding && pass->rows_after == 0 &&
        pass->request.rows * shape.top_k >= USES_FOR_STAGING * shape.experts)
        vram_cache_stage_next_layer(work->vram);
}

static Status run(const Experts *experts, Pass *pass, const Operand *input, const ExpertBatch *batch) {
    const Network *network = pass->resources.network;
    GpuExperts work = {.pass = pass,
                       .vram = pass->resources.vram_cache,
                       .gpu = expert_worker(experts, pass, input, batch),
                       .cpu = expert_worker_on_host(experts, pass, batch),
                       .cpu_takes_part = cpu_takes_part(network, pass->request.rows),
                       .urgent = pass->request.rows <= MOST_URGENT_TOKENS,
                       .decoding = pass->request.kind != PASS_PREFILL,
                       .checked_expert = -1};
    take_host_rows(experts, &pass->scratch, network, pass->request.rows, &work.cpu);

    launch_hits(&work);
    pass_add_time(pass, WORK_EXPERTS);
    TRY(experts_await(pass, run_arrivals, &work));
    stage_next_layer(&work);
    if (work.checked_expert < 0)
        return STATUS_OK;
    return spot_check_run(pass->resources.spot_check, pass, &work.gpu, (uint16_t)work.checked_expert);
}

const ExpertExecutor gpu_expert_executor = {.run = run, .measure = measure, .fetches_once = true};
