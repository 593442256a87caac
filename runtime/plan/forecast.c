#include "runtime/plan/forecast.h"

#include <math.h>
#include <string.h>

enum { SHORT_PROMPT = 500, LONG_PROMPT = 20000 };

/* Two kinds of work that can run side by side, such as reading and arithmetic, overlap only in part. These
 * are the shares of the shorter that hide behind the longer. Higher values make a forecast more hopeful. */
#define DECODE_OVERLAP 0.45
#define PREFILL_OVERLAP 0.8
/* Routing is uneven, so a chunk of n tokens reaches as many experts as n to this power would at random. */
#define UNEVEN_ROUTING_POWER 0.55
#define ORDINARY_NVME_SPEED 2e9

/* The GPU is modelled on a desktop RTX 4070 behind PCIe 4. None of these figures was measured on a card. The
 * overheads and the overlap reproduce a simulation of the CUDA calls that Qwen3-30B-A3B makes. */
static const GpuSpeeds MODELLED_GPU = {.vram = 504e9, .bus = 25e9, .launch_seconds = 3.5e-6};
#define VRAM_EFFICIENCY 0.85   /* the share of the bandwidth that a product reaches */
#define GPU_PRODUCT_RATE 16e12 /* multiply-adds a second */
#define GPU_ATTENTION_RATE 11e12
#define LAUNCHES_PER_LAYER 31 /* 23 launches, and a wait for the router that costs as much as the rest */
#define LAUNCHES_PER_PROMPT_LAYER 90
#define GPU_TOKEN_SECONDS 0.3e-3 /* on the host, outside the layers */
#define UPLOAD_OVERLAP 0.45

/* The matrix products of one token, of one kind. */
typedef struct {
    double bytes, multiply_adds;
} ProductWork;

/* One token's work, and the share of each kind that is placed on the GPU. */
typedef struct {
    ProductWork dense, experts, head;
    double kv_bytes; /* that attention reads after a short prompt */
    double dense_on_gpu, experts_on_gpu, head_on_gpu;
} TokenWork;

static double multiply_adds(const Workload *load) {
    return (double)load->matrix.rows * load->matrix.columns * load->uses;
}

static TokenWork token_work(const offload_model *model) {
    const Network *network = model->network;
    TokenWork work = {0};
    ProductWork *by_kind[] = {
        [WORKLOAD_DENSE] = &work.dense, [WORKLOAD_EXPERT] = &work.experts, [WORKLOAD_HEAD] = &work.head};
    for (const Workload *load = network->workloads; load; load = load->next) {
        by_kind[load->kind]->bytes += (double)stored_matrix_bytes(&load->matrix) * load->uses;
        by_kind[load->kind]->multiply_adds += multiply_adds(load);
    }
    for (uint32_t i = 0; i < network->stateful_count; i++)
        work.kv_bytes += (double)network->stateful[i]->state->saved_bytes(network->stateful[i], SHORT_PROMPT);
    if (!model->gpu)
        return work;
    work.dense_on_gpu = (double)model->gpu_plan.layers / network->layer_count;
    work.head_on_gpu = network_place(network, NO_LAYER) == ON_GPU ? 1 : 0;
    if (network->moe.layers > 0)
        work.experts_on_gpu = (double)layers_with_gpu_experts(network) / shape_all_layers(network->moe);
    return work;
}

static Status measure_ram_speed(const offload_model *model, MachineSpeeds *speeds) {
    uint64_t room =
        model->plan.arena.slabs * model->plan.arena.slab_bytes + network_resident_bytes(model->network);
    double rate;
    TRY(probe_decoding(model->network, model->device, room, &rate));
    TokenWork work = token_work(model);
    double bytes = work.dense.bytes + work.experts.bytes + work.head.bytes;
    double products = work.dense.multiply_adds + work.experts.multiply_adds + work.head.multiply_adds;
    speeds->ram = rate * bytes / products;
    speeds->ram_origin = "measured";
    return STATUS_OK;
}

static Status find_disk_speed(const offload_model *model, const char *name, MachineSpeeds *speeds) {
    TRY(probe_disk(name, &model->layout, model->queue, &speeds->disk));
    speeds->disk_origin = speeds->disk > 0 ? "measured" : "assumed";
    if (speeds->disk == 0)
        speeds->disk = ORDINARY_NVME_SPEED;
    return STATUS_OK;
}

Status machine_speeds_find(const offload_model *model, const char *name, const offload_plan_options *options,
                           MachineSpeeds *speeds) {
    *speeds = (MachineSpeeds){.disk = options->disk_bytes_per_second,
                              .disk_origin = "given",
                              .gpu = MODELLED_GPU,
                              .gpu_origin = "modelled"};
    TRY(probe_prefill(model->network, model->device, &speeds->kernels));
    if (options->ram_bytes_per_second > 0) {
        speeds->ram = options->ram_bytes_per_second;
        speeds->ram_origin = "given";
    } else {
        TRY(measure_ram_speed(model, speeds));
    }
    if (options->gpu_bytes_per_second > 0) {
        speeds->gpu.vram = options->gpu_bytes_per_second;
        speeds->gpu_origin = "given";
    } else if (model->gpu && gpu_speeds_load(&model->gpu->card, &speeds->gpu)) {
        speeds->gpu_origin = "measured";
    }
    return speeds->disk > 0 ? STATUS_OK : find_disk_speed(model, name, speeds);
}

Status machine_speeds_adapt(const offload_model *model, MachineSpeeds *speeds) {
    return strcmp(speeds->ram_origin, "given") == 0 ? STATUS_OK : measure_ram_speed(model, speeds);
}

static double overlapped(double first, double second, double overlap) {
    return first + second - overlap * fmin(first, second);
}

/* The seconds for which one decoded token occupies each part of the machine. */
typedef struct {
    double disk, cpu, gpu;
} TokenTime;

/* The CPU computes every expert that is not in VRAM. Uploads can take some of those over, so this errs on the
 * slow side. */
static TokenTime token_time(const offload_model *model, const MachineSpeeds *speeds, const TokenWork *work,
                            double hit_rate, double vram_hit_rate) {
    double layer_bytes = work->dense.bytes + work->kv_bytes;
    double all_bytes = layer_bytes + work->head.bytes + work->experts.bytes;
    double gpu_bytes = layer_bytes * work->dense_on_gpu + work->head.bytes * work->head_on_gpu +
                       work->experts.bytes * vram_hit_rate;
    TokenTime time = {.disk = (1 - hit_rate) * work->experts.bytes / speeds->disk,
                      .cpu = fmax(all_bytes - gpu_bytes, 0) / speeds->ram};
    if (model->gpu)
        time.gpu = gpu_bytes / (speeds->gpu.vram * VRAM_EFFICIENCY) + GPU_TOKEN_SECONDS +
                   model->gpu_plan.layers * LAUNCHES_PER_LAYER * speeds->gpu.launch_seconds;
    return time;
}

static double tokens_per_second(TokenTime time) {
    return 1 / overlapped(time.disk, time.cpu + time.gpu, DECODE_OVERLAP);
}

static const char *bottleneck(TokenTime time) {
    if (time.disk >= time.cpu && time.disk >= time.gpu)
        return "disk";
    return time.cpu >= time.gpu ? "cpu" : "gpu";
}

/* Returns the share of all experts that RAM and VRAM hold together. */
static double cached_share(const offload_model *model) {
    uint32_t experts = layout_expert_count(&model->layout);
    return experts > 0 ? (double)cached_experts(model) / experts : 1;
}

/* Returns the share that VRAM holds of the experts that may run on the GPU. */
static double vram_share(const offload_model *model, const TokenWork *work) {
    double experts = work->experts_on_gpu * layout_expert_count(&model->layout);
    return experts > 0 ? fmin(model->gpu_plan.slots / experts, 1) : 0;
}

void forecast_decoding(const offload_model *model, const MachineSpeeds *speeds, const HitCurve *curve,
                       double expert_scale, offload_forecast *forecast) {
    TokenWork work = token_work(model);
    work.experts.bytes *= expert_scale;
    HitRate hits = hit_curve_at(curve, cached_share(model) / expert_scale);
    HitRate vram = hit_curve_at(curve, vram_share(model, &work) / expert_scale);
    double on_gpu = work.experts_on_gpu;
    TokenTime time = token_time(model, speeds, &work, hits.expected, vram.expected * on_gpu);

    forecast->hit_rate = hits.expected;
    forecast->hit_rate_low = hits.low;
    forecast->hit_rate_high = hits.high;
    forecast->vram_hit_rate = vram.expected * on_gpu;
    forecast->hit_rate_source = curve->source;
    forecast->hit_rate_model = curve->measured_on;
    forecast->active_bytes_per_token = (uint64_t)(work.dense.bytes + work.experts.bytes + work.head.bytes);
    forecast->read_bytes_per_token = (uint64_t)((1 - hits.expected) * work.experts.bytes);

    forecast->decode_tokens_per_second = tokens_per_second(time);
    forecast->decode_low = tokens_per_second(token_time(model, speeds, &work, hits.low, vram.low * on_gpu));
    forecast->decode_high =
        tokens_per_second(token_time(model, speeds, &work, hits.high, vram.high * on_gpu));
    forecast->disk_seconds = time.disk;
    forecast->cpu_seconds = time.cpu;
    forecast->gpu_seconds = time.gpu;
    forecast->bottleneck = bottleneck(time);

    forecast->memory_bytes = model->plan.budget;
    forecast->vram_bytes = model->gpu_plan.budget;
    forecast->disk_bytes_per_second = speeds->disk;
    forecast->disk_measured = strcmp(speeds->disk_origin, "measured") == 0;
    forecast->disk_origin = speeds->disk_origin;
    forecast->ram_bytes_per_second = speeds->ram;
    forecast->ram_origin = speeds->ram_origin;
    forecast->gpu_bytes_per_second = model->gpu ? speeds->gpu.vram : 0;
    forecast->gpu_origin = model->gpu ? speeds->gpu_origin : NULL;
}

/* Returns the multiply-adds of one token's attention. */
static double attention_work(const Network *network, double position) {
    return position * (double)network->attention_width +
           fmin(position * (double)network->bounded_width, (double)network->bounded_work);
}

/* Returns the CPU's seconds for one prompt token's products. Only a prompt's last token needs the head. */
static double cpu_prompt_token_seconds(const Network *network, const KernelRates *rates,
                                       const TokenWork *work) {
    double seconds = 0;
    for (const Workload *load = network->workloads; load; load = load->next) {
        const TypeRates *rate = &rates->types[load->matrix.type];
        if (load->kind == WORKLOAD_EXPERT)
            seconds += (1 - work->experts_on_gpu) * multiply_adds(load) / rate->grouped;
        else if (load->kind == WORKLOAD_DENSE)
            seconds += (1 - work->dense_on_gpu) * multiply_adds(load) / rate->prefill;
    }
    return seconds;
}

/* Returns the seconds for `chunk` tokens of a prompt, after the first `done`. The first chunk finds the
 * caches empty. */
static double chunk_seconds(const offload_model *model, const MachineSpeeds *speeds, const TokenWork *work,
                            uint32_t done, uint32_t chunk) {
    const Network *network = model->network;
    double reached_bytes = 0;
    if (network->moe.layers > 0) {
        double passed_over = 1 - (double)network->moe.top_k / network->moe.experts;
        double reached = 1 - pow(passed_over, pow(chunk, UNEVEN_ROUTING_POWER));
        reached_bytes = reached * (double)model->layout.total_bytes;
    }
    double disk = reached_bytes * (done > 0 ? 1 - cached_share(model) : 1) / speeds->disk;

    /* However short the chunk, its weights have to be read from RAM once. */
    double attention = chunk * attention_work(network, done + chunk / 2.0);
    double cpu_bytes =
        work->dense.bytes * (1 - work->dense_on_gpu) + reached_bytes * (1 - work->experts_on_gpu);
    double computing =
        fmax(chunk * cpu_prompt_token_seconds(network, &speeds->kernels, work), cpu_bytes / speeds->ram) +
        attention * (1 - work->dense_on_gpu) / speeds->kernels.attention;
    if (model->gpu) {
        double products = work->dense.multiply_adds * work->dense_on_gpu +
                          work->experts.multiply_adds * work->experts_on_gpu;
        double kernels = chunk * products / GPU_PRODUCT_RATE +
                         attention * work->dense_on_gpu / GPU_ATTENTION_RATE +
                         model->gpu_plan.layers * LAUNCHES_PER_PROMPT_LAYER * speeds->gpu.launch_seconds;
        double uploaded = reached_bytes * work->experts_on_gpu * (done > 0 ? 1 - vram_share(model, work) : 1);
        computing += overlapped(uploaded / speeds->gpu.bus, kernels, UPLOAD_OVERLAP);
    }
    return overlapped(disk, computing, PREFILL_OVERLAP);
}

static double prompt_seconds(const offload_model *model, const MachineSpeeds *speeds, uint32_t tokens) {
    TokenWork work = token_work(model);
    double seconds = 0;
    for (uint32_t done = 0; done < tokens; done += model->plan.chunk)
        seconds += chunk_seconds(model, speeds, &work, done, min_u64(model->plan.chunk, tokens - done));
    return seconds;
}

void forecast_prompts(const offload_model *model, const MachineSpeeds *speeds, offload_forecast *forecast) {
    forecast->short_prompt_seconds = prompt_seconds(model, speeds, SHORT_PROMPT);
    forecast->long_prompt_seconds = prompt_seconds(model, speeds, LONG_PROMPT);
}
