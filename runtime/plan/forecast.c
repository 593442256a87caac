/* Forecasts a planned model's speed from short probes of this machine. */
#include <math.h>

#include "runtime/model.h"
#include "runtime/plan/probe.h"

enum { SHORT_PROMPT = 500, LONG_PROMPT = 20000 };

/* Of the shorter of a token's reading and its arithmetic, the part that hides behind the longer. */
#define DECODE_OVERLAP 0.45
#define PREFILL_OVERLAP 0.8
#define ORDINARY_NVME_RATE 2e9

/* The default policy's hit rate by the share of the experts held, on Qwen3-30B-A3B's traces. */
static const struct {
    double share, hit_rate;
} hit_curve[] = {{0, 0}, {0.02, 0.26}, {0.05, 0.46}, {0.10, 0.63}, {0.25, 0.83}, {0.50, 0.96}, {1, 1}};

static double assumed_hit_rate(double share) {
    size_t i = 1;
    while (i + 1 < COUNT_OF(hit_curve) && share > hit_curve[i].share)
        i++;
    double along = (share - hit_curve[i - 1].share) / (hit_curve[i].share - hit_curve[i - 1].share);
    return hit_curve[i - 1].hit_rate + along * (hit_curve[i].hit_rate - hit_curve[i - 1].hit_rate);
}

static double overlapped(double reading, double computing, double overlap) {
    return reading + computing - overlap * fmin(reading, computing);
}

typedef struct {
    double decode_seconds, prefill_seconds; /* for one token's matrix products */
    uint64_t bytes, expert_bytes;
} TokenWork;

static TokenWork token_work(const Network *network, const KernelRates *rates) {
    TokenWork work = {0};
    for (const Workload *load = network->workloads; load; load = load->next) {
        const TypeRates *rate = &rates->types[load->matrix.type];
        uint64_t bytes = stored_matrix_bytes(&load->matrix) * load->uses;
        double products = (double)load->matrix.rows * load->matrix.columns * load->uses;
        work.bytes += bytes;
        work.expert_bytes += load->kind == WORKLOAD_EXPERT ? bytes : 0;
        work.decode_seconds += products / rates->decode;
        if (load->kind != WORKLOAD_HEAD)
            work.prefill_seconds +=
                products / (load->kind == WORKLOAD_EXPERT ? rate->grouped : rate->prefill);
    }
    return work;
}

/* The multiply-adds of one token's attention. */
static double attention_work(const Network *network, double position) {
    return position * (double)network->attention_width +
           fmin(position * (double)network->bounded_width, (double)network->bounded_work);
}

static double prompt_seconds(const offload_model *model, uint32_t tokens, TokenWork work,
                             const KernelRates *rates, const offload_forecast *forecast, double held_share) {
    CacheShape shape = model->network->moe;
    double seconds = 0;
    for (uint32_t done = 0, chunk; done < tokens; done += chunk) {
        chunk = min_u64(model->plan.chunk, tokens - done);
        /* Routing is uneven: a chunk reaches as many experts as a much shorter uniform one would. */
        double reached =
            shape.layers ? 1 - pow(1 - (double)shape.top_k / shape.experts, pow(chunk, 0.55)) : 0;
        double read = reached * (done ? 1 - held_share : 1) * (double)model->layout.total_bytes;
        double attention = chunk * attention_work(model->network, done + chunk / 2.0) / rates->attention;
        double computing = fmax(chunk * work.prefill_seconds, work.decode_seconds) + attention;
        seconds += overlapped(read / forecast->disk_bytes_per_second, computing, PREFILL_OVERLAP);
    }
    return seconds;
}

static Status make_forecast(const char *name, offload_model *model, offload_forecast *forecast) {
    KernelRates rates;
    uint64_t room =
        model->plan.arena.slabs * model->plan.arena.slab_bytes + network_resident_bytes(model->network);
    TRY(probe_kernels(model->network, model->device, room, &rates));
    TRY(probe_disk(name, &model->layout, model->queue, &forecast->disk_bytes_per_second));
    forecast->disk_measured = forecast->disk_bytes_per_second > 0;
    if (!forecast->disk_measured)
        forecast->disk_bytes_per_second = ORDINARY_NVME_RATE;
    TokenWork work = token_work(model->network, &rates);
    uint32_t experts = layout_expert_count(&model->layout);
    double share = experts ? (double)model->plan.slots / experts : 1;
    forecast->hit_rate = assumed_hit_rate(share);
    forecast->active_bytes_per_token = work.bytes;
    forecast->read_bytes_per_token = (uint64_t)((1 - forecast->hit_rate) * (double)work.expert_bytes);
    double reading = (double)forecast->read_bytes_per_token / forecast->disk_bytes_per_second;
    double computing =
        work.decode_seconds + attention_work(model->network, SHORT_PROMPT) / rates.decode_attention;
    forecast->decode_tokens_per_second = 1 / overlapped(reading, computing, DECODE_OVERLAP);
    forecast->short_prompt_seconds = prompt_seconds(model, SHORT_PROMPT, work, &rates, forecast, share);
    forecast->long_prompt_seconds = prompt_seconds(model, LONG_PROMPT, work, &rates, forecast, share);
    return STATUS_OK;
}

offload_status offload_model_plan(const char *name, const offload_model_options *options,
                                  offload_model_info *info, offload_forecast *forecast) {
    offload_model *model;
    offload_forecast ours = {0};
    Status status = model_describe(name, options, false, &model);
    if (status == STATUS_OK)
        status = (Status)offload_model_get_info(model, info);
    if (status == STATUS_OK && forecast)
        model_note_devices(model);
    if (status == STATUS_OK && forecast && (status = make_forecast(name, model, &ours)) == STATUS_OK)
        status = struct_export(forecast, &ours, sizeof ours, "offload_forecast");
    offload_model_close(model);
    return public_status(status);
}
