#include "runtime/moe/expert_run.h"

#include <string.h>

#include "runtime/moe/spot_check.h"

enum {
    /* A longer chunk uploads all its experts: the CPU would be slow, and need as much scratch as the GPU. */
    MOST_SHARED_TOKENS = 32,
    MOST_LAUNCHED = 64, /* experts in one product call */
};

/* Where experts run, and all that they need there. */
typedef struct {
    Device *device;
    const Operand *input, *inner;
    Buffer outputs;
    Buffer biases[EXPERT_MATRICES];
    SpotCheck *spot_check; /* NULL on the CPU */
} Worker;

typedef struct {
    const Experts *experts;
    Pass *pass;
    const ExpertBatch *batch;
    Worker own, cpu; /* the layer's device; and the CPU, if that is the GPU */
} ExpertRun;

static bool is_decoding(const Pass *pass) {
    return pass->token_count == 1 || pass_is_batch(pass);
}

static bool cpu_takes_part(const Pass *pass) {
    return pass->network->experts_on_cpu || pass->token_count <= MOST_SHARED_TOKENS;
}

static void take_host_rows(ExpertBatch *batch, const Experts *experts, Pass *pass, uint32_t top_k) {
    /* A long chunk leaves these unused, but must not measure smaller than a short one. */
    size_t tokens = cpu_takes_part(pass) ? pass->token_count : MOST_SHARED_TOKENS;
    pass_use(pass, ON_CPU);
    batch->host_input = pass_operand(pass, pass_buffer(pass, tokens, experts->width));
    batch->host_inner = pass_operand(pass, pass_buffer(pass, tokens * top_k, experts->inner_width));
    batch->host_outputs = pass_buffer(pass, tokens * top_k, experts->width);
    pass_use(pass, ON_GPU);
}

ExpertBatch expert_batch_take(const Experts *experts, Pass *pass, CacheShape shape) {
    size_t pairs = (size_t)pass->token_count * shape.top_k;
    ExpertBatch batch = {0};
    batch.starts = pass_host_memory(pass, (shape.experts + 1) * sizeof(uint32_t));
    batch.tokens = pass_host_memory(pass, pairs * sizeof(uint32_t));
    batch.weights = pass_host_memory(pass, pairs * sizeof(float));
    batch.pair_rows = pass_host_memory(pass, pairs * sizeof(uint32_t));
    batch.inner = pass_operand(pass, pass_buffer(pass, pairs, experts->inner_width));
    batch.outputs = pass_buffer(pass, pairs, experts->width);
    if (pass->place == ON_GPU)
        take_host_rows(&batch, experts, pass, shape.top_k);
    return batch;
}

void expert_batch_sort(ExpertBatch *batch, const uint16_t *routes, const float *weights, uint32_t tokens,
                       CacheShape shape) {
    uint32_t pairs = tokens * shape.top_k;
    memset(batch->starts, 0, (shape.experts + 1) * sizeof *batch->starts);
    for (uint32_t pair = 0; pair < pairs; pair++)
        batch->starts[routes[pair]]++;
    for (uint32_t expert = 0; expert < shape.experts; expert++)
        batch->starts[expert + 1] += batch->starts[expert];
    /* Each entry is now its expert's end; filling backwards turns it into the start. */
    for (uint32_t pair = pairs; pair-- > 0;) {
        uint32_t row = batch->pair_rows[pair] = --batch->starts[routes[pair]];
        batch->tokens[row] = pair / shape.top_k;
        batch->weights[row] = weights[pair];
    }
}

static Buffer bias_of(const Worker *worker, ExpertMatrix matrix, uint32_t expert) {
    return buffer_rows(worker->biases[matrix], expert, 1);
}

static void multiply(const Experts *experts, Device *device, const Operand *input, const Product *products,
                     size_t count) {
    if (experts->storage == EXPERTS_TRANSPOSED)
        for (size_t i = 0; i < count; i++)
            device->ops->multiply_transposed(device, input->values, &products[i]);
    else if (count > 0)
        device->ops->multiply(device, input, products, count);
}

static uint32_t tokens_of(const ExpertRun *run, uint32_t expert) {
    return run->batch->starts[expert + 1] - run->batch->starts[expert];
}

static Buffer rows_of(const ExpertRun *run, Buffer pairs, uint32_t expert) {
    return buffer_rows(pairs, run->batch->starts[expert], tokens_of(run, expert));
}

static void run_arrivals(const ExpertRun *run, const Worker *worker, const Arrival *arrivals,
                         uint32_t count) {
    Matrix matrices[MOST_LAUNCHED][EXPERT_MATRICES];
    Product ups[MOST_LAUNCHED], downs[MOST_LAUNCHED];
    size_t up_count = 0, down_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t expert = arrivals[i].expert, row = run->batch->starts[expert];
        experts_matrices_at(run->experts, arrivals[i].extents, matrices[i]);
        if (worker->spot_check)
            spot_check_offer(worker->spot_check, arrivals[i].expert);
        if (arrivals[i].first)
            ups[up_count++] = (Product){.weights = &matrices[i][EXPERT_UP],
                                        .gate = &matrices[i][EXPERT_GATE],
                                        .bias = bias_of(worker, EXPERT_UP, expert),
                                        .gate_bias = bias_of(worker, EXPERT_GATE, expert),
                                        .activation = run->experts->activation,
                                        .input_rows = run->batch->tokens + row,
                                        .out = rows_of(run, worker->inner->values, expert)};
        if (arrivals[i].whole)
            downs[down_count++] = (Product){.weights = &matrices[i][EXPERT_DOWN],
                                            .bias = bias_of(worker, EXPERT_DOWN, expert),
                                            .factors = run->batch->weights + row,
                                            .first_row = row,
                                            .out = rows_of(run, worker->outputs, expert)};
    }
    multiply(run->experts, worker->device, worker->input, ups, up_count);
    multiply(run->experts, worker->device, worker->inner, downs, down_count);
}

/* The CPU needs the input only if some expert is not in VRAM. It is fetched before the hits are launched, so
 * that the two devices then work side by side. */
static void start_on_gpu(ExpertRun *run) {
    Pass *pass = run->pass;
    const ExpertBatch *batch = run->batch;
    expert_cache_poll(pass->cache);
    run->own.spot_check = pass->spot_check;
    for (ExpertMatrix m = 0; m < EXPERT_MATRICES; m++)
        run->cpu.biases[m] = network_host_vector(pass->network, &run->experts->biases[m]);
    if (cpu_takes_part(pass) && !(pass->vram_cache && vram_cache_has_all(pass->vram_cache)))
        pass->device->ops->download(pass->device, (float *)batch->host_input.values.memory,
                                    run->own.input->values);
    Arrival hits[MOST_LAUNCHED];
    for (uint32_t count;
         pass->vram_cache && (count = vram_cache_take_hits(pass->vram_cache, hits, MOST_LAUNCHED)) > 0;)
        run_arrivals(run, &run->own, hits, count);
}

static void run_on_cpu(const ExpertRun *run, const Arrival *arrivals, uint32_t count) {
    Device *gpu = run->own.device;
    run_arrivals(run, &run->cpu, arrivals, count);
    for (const Arrival *arrival = arrivals; arrival < arrivals + count; arrival++)
        if (arrival->whole)
            gpu->ops->upload(gpu, rows_of(run, run->own.outputs, arrival->expert),
                             (const float *)rows_of(run, run->cpu.outputs, arrival->expert).memory);
}

static void run_uploaded(const ExpertRun *run, Arrival *arrivals, uint32_t count) {
    for (uint32_t done = 0, taken; done < count; done += taken) {
        taken =
            vram_cache_upload(run->pass->vram_cache, arrivals + done, count - done, is_decoding(run->pass));
        run_arrivals(run, &run->own, arrivals + done, taken);
        expert_cache_poll(run->pass->cache);
    }
}

/* An expert that has only partly landed comes again. */
static void upload_whole(const ExpertRun *run, const Arrival *arrivals, uint32_t count) {
    Arrival whole[MAX_ARRIVALS];
    uint32_t whole_count = 0;
    for (uint32_t i = 0; i < count; i++)
        if (arrivals[i].whole)
            whole[whole_count++] = arrivals[i];
    run_uploaded(run, whole, whole_count);
}

/* The gate and up matrices come with an expert's first arrival, and the down matrix once it is whole. */
static uint32_t matrices_ready(const Arrival *arrival) {
    if (!arrival->first)
        return 1;
    return arrival->whole ? EXPERT_MATRICES : 2;
}

/* The CPU starts on an expert that has only partly landed, and then finishes it. */
static void share_out(const ExpertRun *run, const Arrival *arrivals, uint32_t count) {
    VramCache *vram = run->pass->vram_cache;
    WorkShare share = vram_cache_start_share(vram);
    Arrival uploaded[MAX_ARRIVALS], kept[MAX_ARRIVALS];
    uint32_t upload_count = 0, kept_count = 0;
    uint64_t bytes = vram_cache_expert_bytes(vram);
    for (const Arrival *arrival = arrivals; arrival < arrivals + count; arrival++) {
        uint32_t tokens = tokens_of(run, arrival->expert);
        bool untouched = arrival->first && arrival->whole;
        bool may_upload = untouched && vram_cache_is_pinned(vram, arrival);
        if (!may_upload)
            share.cpu_work += share_work(bytes, tokens) * matrices_ready(arrival) / EXPERT_MATRICES;
        if (may_upload && share_assign(&share, bytes, tokens))
            uploaded[upload_count++] = *arrival;
        else
            kept[kept_count++] = *arrival;
    }
    run_uploaded(run, uploaded, upload_count);
    for (uint32_t i = 0; i < kept_count; i++)
        if (kept[i].whole)
            vram_cache_promote(vram, &kept[i], is_decoding(run->pass));
    double start = clock_seconds();
    run_on_cpu(run, kept, kept_count);
    vram_cache_end_share(vram, &share, clock_seconds() - start);
}

/* Afterwards only the VRAM tier, which holds what it copies, may still be reading their slots. */
static void run_taken(const ExpertRun *run, const Arrival *arrivals, uint32_t count) {
    if (run->pass->place == ON_CPU)
        run_arrivals(run, &run->own, arrivals, count);
    else if (!run->pass->vram_cache)
        run_on_cpu(run, arrivals, count);
    else if (cpu_takes_part(run->pass))
        share_out(run, arrivals, count);
    else
        upload_whole(run, arrivals, count);
}

Status experts_run(const Experts *experts, Pass *pass, const Operand *input, const ExpertBatch *batch) {
    ExpertRun run = {
        experts, pass, batch, .own = {pass->device, input, &batch->inner, .outputs = batch->outputs},
        .cpu = {pass->cpu, &batch->host_input, &batch->host_inner, .outputs = batch->host_outputs}};
    memcpy(run.own.biases, experts->biases, sizeof run.own.biases);
    if (pass->place == ON_GPU) {
        start_on_gpu(&run);
        pass_add_time(pass, WORK_EXPERTS);
    }
    for (;;) {
        Arrival arrivals[MAX_ARRIVALS];
        uint32_t count;
        TRY(pass_check(pass));
        TRY(expert_cache_take(pass->cache, arrivals, &count));
        pass_add_time(pass, WORK_WAITING);
        if (count == 0)
            break;
        run_taken(&run, arrivals, count);
        for (uint32_t i = 0; i < count; i++)
            if (arrivals[i].whole)
                expert_cache_release(pass->cache, arrivals[i].expert);
        pass_add_time(pass, WORK_EXPERTS);
    }
    return run.own.spot_check ? spot_check_run(run.own.spot_check, experts, pass, input->values, batch)
                              : STATUS_OK;
}
