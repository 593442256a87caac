/* Prints a plan for people to read. */
#include <string.h>

#include "io/base/report.h"
#include "runtime/programs/common/console.h"
#include "runtime/programs/common/plan.h"

static uint32_t expert_count(const offload_model_info *info) {
    return (info->moe_layers - info->repeated_moe_layers) * info->experts;
}

static void print_memory(const offload_model_info *info) {
    uint64_t used =
        info->program_bytes + info->dense_bytes + info->kv_bytes + info->scratch_bytes + info->slot_bytes;
    printf("\nMemory budget   %11s\n", size_text(info->memory_bytes).text);
    printf("  program       %11s   code, vocabulary, threads and bookkeeping\n",
           size_text(info->program_bytes).text);
    printf("  dense weights %11s\n", size_text(info->dense_bytes).text);
    printf("  KV cache      %11s   for a context of %u tokens\n", size_text(info->kv_bytes).text,
           info->context);
    printf("  scratch       %11s   for a chunk of %u tokens\n", size_text(info->scratch_bytes).text,
           info->chunk);
    if (info->moe_layers > 0)
        printf("  expert slots  %11s   and any idle KV cache and scratch: up to %u slots, %.1f%% of the "
               "experts\n",
               size_text(info->slot_bytes).text, info->cache_slots,
               100.0 * info->cache_slots / expert_count(info));
    if (info->unified_memory) {
        printf("  the GPU       %11s   whose memory is the same RAM\n", size_text(info->vram_bytes).text);
        used += info->vram_bytes;
    }
    printf("  not needed    %11s\n", size_text(info->memory_bytes - used).text);
}

static void print_gpu(const offload_model_info *info) {
    uint32_t too_large = info->layers - info->gpu_layers - info->unsupported_layers;
    printf("\nVRAM budget     %11s\n", size_text(info->vram_bytes).text);
    printf("  dense weights %11s   of %u layers%s\n", size_text(info->vram_dense_bytes).text,
           info->gpu_layers, info->gpu_head ? " and the head" : "");
    printf("  KV cache      %11s\n", size_text(info->vram_kv_bytes).text);
    printf("  scratch       %11s\n", size_text(info->vram_scratch_bytes).text);
    if (info->vram_slots > 0)
        printf("  expert slots  %11s   and any idle KV cache and scratch: up to %u slots, %.1f%% of the "
               "experts\n",
               size_text(info->vram_slot_bytes).text, info->vram_slots,
               100.0 * info->vram_slots / expert_count(info));
    if (too_large > 0)
        printf("  On the CPU, for lack of VRAM: %u of %u layers\n", too_large, info->layers);
    if (info->unsupported)
        printf("  On the CPU, as %s has no GPU kernel: %u of %u layers%s\n", info->unsupported,
               info->unsupported_layers, info->layers,
               info->unsupported_layers == 0 ? ", and the head or the experts" : "");
}

static bool same_text(const char *text, const char *other) {
    return text && strcmp(text, other) == 0;
}

static ConsoleText speed_text(double tokens_per_second) {
    ConsoleText speed;
    if (tokens_per_second < 1)
        snprintf(speed.text, sizeof speed.text, "%.1f seconds a token", 1 / tokens_per_second);
    else
        snprintf(speed.text, sizeof speed.text, "%.1f tokens a second", tokens_per_second);
    return speed;
}

static const char *bottleneck_text(const offload_forecast *forecast) {
    if (same_text(forecast->bottleneck, "disk"))
        return "the disk";
    return same_text(forecast->bottleneck, "cpu") ? "the CPU and its RAM" : "the GPU";
}

static void print_disk(const offload_forecast *forecast) {
    double speed = forecast->disk_bytes_per_second / 1e9;
    if (same_text(forecast->disk_origin, "given"))
        printf("  disk given as %.2f GB/s\n", speed);
    else if (forecast->disk_measured)
        printf("  disk measured at %.2f GB/s\n", speed);
    else
        printf("  disk assumed to give %.2f GB/s; --disk-speed changes it\n", speed);
}

static void print_machine(const offload_model_info *info, const offload_forecast *forecast) {
    printf("\nMachine\n");
    if (info->moe_layers > 0)
        print_disk(forecast);
    double ram = forecast->ram_bytes_per_second / 1e9;
    if (same_text(forecast->ram_origin, "given"))
        printf("  RAM given as %.1f GB/s\n", ram);
    else
        printf("  RAM measured at %.1f GB/s of weights, on this CPU with %u threads at the %s level; "
               "--ram-speed changes it\n",
               ram, info->threads, info->cpu_level);
    double gpu = forecast->gpu_bytes_per_second / 1e9;
    if (same_text(forecast->gpu_origin, "measured"))
        printf("  GPU measured at %.0f GB/s by its self-test; its arithmetic on prompts is modelled\n", gpu);
    else if (same_text(forecast->gpu_origin, "given"))
        printf("  GPU given as %.0f GB/s, and otherwise modelled on an RTX 4070\n", gpu);
    else if (forecast->gpu_origin)
        printf("  GPU modelled, not measured: an RTX 4070 at %.0f GB/s; --gpu-speed or a --self-test changes "
               "it\n",
               gpu);
}

static void print_hit_rate_source(const PlanReport *report) {
    const offload_forecast *forecast = &report->forecasts[0];
    const char *source = forecast->hit_rate_source;
    if (same_text(source, "trace"))
        printf("from the trace %s", report->options->trace);
    else if (same_text(source, "profile") && forecast->hit_rate_model)
        printf("from the model's usage profile and the curve measured on %s", forecast->hit_rate_model);
    else if (same_text(source, "profile"))
        printf("estimated from the model's usage profile");
    else if (same_text(source, "measured"))
        printf("from the curve measured on %s, which has this shape", forecast->hit_rate_model);
    else
        printf("estimated from the model's shape");
}

static void print_hit_rates(const PlanReport *report) {
    const offload_model_info *info = &report->info;
    const offload_forecast *forecast = &report->forecasts[0];
    bool all_fit = (uint64_t)info->cache_slots + info->vram_slots >= expert_count(info);
    printf("  hit rate             %.0f%%", 100 * forecast->hit_rate);
    if (forecast->hit_rate_low < forecast->hit_rate_high)
        printf(" (%.0f to %.0f%%)", 100 * forecast->hit_rate_low, 100 * forecast->hit_rate_high);
    printf(", %s", all_fit ? "as every expert fits" : "");
    if (!all_fit)
        print_hit_rate_source(report);
    putchar('\n');
    if (info->vram_slots == 0)
        return;
    printf("  hits in VRAM         %.0f%% of the experts used", 100 * forecast->vram_hit_rate);
    if (all_fit && forecast->vram_hit_rate < 1) {
        printf(", ");
        print_hit_rate_source(report);
    }
    putchar('\n');
}

static void print_generation(const offload_forecast *forecast) {
    printf("  generation           %s", speed_text(forecast->decode_tokens_per_second).text);
    double low = forecast->decode_low;
    double high = forecast->decode_high;
    if (low < high && forecast->decode_tokens_per_second < 1)
        printf(" (%.1f to %.1f)", 1 / high, 1 / low);
    else if (low < high)
        printf(" (%.1f to %.1f)", low, high);
    putchar('\n');
}

static void print_forecast(const PlanReport *report) {
    const offload_model_info *info = &report->info;
    const offload_forecast *forecast = &report->forecasts[0];
    printf("\nExpected\n");
    print_generation(forecast);
    printf("  bottleneck           %s\n", bottleneck_text(forecast));
    printf("  time per token       disk %.1f ms, CPU %.1f ms", 1e3 * forecast->disk_seconds,
           1e3 * forecast->cpu_seconds);
    if (info->gpu_layers > 0)
        printf(", GPU %.1f ms", 1e3 * forecast->gpu_seconds);
    printf("\n  bytes per token      %s of weights", size_text(forecast->active_bytes_per_token).text);
    if (info->moe_layers > 0) {
        printf(", %s of them from disk\n", size_text(forecast->read_bytes_per_token).text);
        print_hit_rates(report);
    } else {
        putchar('\n');
    }
    /* No flag describes another CPU's arithmetic, which is what a prompt waits for. */
    bool all_on_gpu = info->gpu_layers == info->layers && (info->moe_layers == 0 || info->vram_slots > 0);
    const char *where =
        same_text(forecast->ram_origin, "given") && !all_on_gpu ? ", with this machine's CPU" : "";
    printf("  500-token prompt     %s from a cold start%s\n",
           console_duration(forecast->short_prompt_seconds).text, where);
    printf("  20,000-token prompt  %s%s%s\n", console_duration(forecast->long_prompt_seconds).text, where,
           info->context < 20000 ? " (it needs a larger -c)" : "");
}

static void describe_change(const offload_forecast *forecast, char *text, size_t size) {
    if (same_text(forecast->change, "ram"))
        snprintf(text, size, "more RAM: %s", size_text(forecast->memory_bytes).text);
    else if (same_text(forecast->change, "vram"))
        snprintf(text, size, "more VRAM: %s", size_text(forecast->vram_bytes).text);
    else if (same_text(forecast->change, "disk"))
        snprintf(text, size, "a faster disk: %.1f GB/s", forecast->disk_bytes_per_second / 1e9);
    else if (same_text(forecast->change, "expert_type"))
        snprintf(text, size, "experts in %s: %s", forecast->quant, size_text(forecast->file_bytes).text);
    else if (forecast->file_bytes > 0)
        snprintf(text, size, "%s: %s", forecast->quant, size_text(forecast->file_bytes).text);
    else
        snprintf(text, size, "%s", forecast->quant);
}

static void print_alternatives(const PlanReport *report) {
    const char *heading = NULL;
    for (size_t i = 1; i < report->forecast_count; i++) {
        const offload_forecast *forecast = &report->forecasts[i];
        const char *wanted =
            same_text(forecast->change, "repository_quant") ? "The repository's quants" : "What would help";
        if (!same_text(heading, wanted))
            printf("\n%-34s %22s  %8s  %s\n", wanted, "generation", "hit rate", "bottleneck");
        heading = wanted;
        char change[256];
        describe_change(forecast, change, sizeof change);
        if (forecast->decode_tokens_per_second > 0)
            printf("  %-32s %22s  %7.0f%%  %s\n", change, speed_text(forecast->decode_tokens_per_second).text,
                   100 * forecast->hit_rate, bottleneck_text(forecast));
        else
            printf("  %-32s %22s\n", change, "cannot run");
    }
}

void plan_print(const PlanReport *report) {
    const offload_model_info *info = &report->info;
    printf("%s", report->model);
    if (report->options->type)
        printf(" as %s", report->options->type);
    printf("\n  %s, %u layers", info->family, info->layers);
    if (info->moe_layers > 0)
        printf(", %u of them choosing %u of %u experts; %s of experts on disk",
               info->moe_layers - info->repeated_moe_layers, info->top_k, info->experts,
               size_text(info->expert_bytes).text);
    printf("; %s in all\n", size_text(report->forecasts[0].file_bytes).text);
    print_memory(info);
    if (info->gpu_layers > 0)
        print_gpu(info);
    print_machine(info, &report->forecasts[0]);
    print_forecast(report);
    print_alternatives(report);
}
