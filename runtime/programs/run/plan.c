#include "io/base/report.h"
#include "runtime/programs/run/run.h"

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
               100.0 * info->cache_slots / info->moe_layers / info->experts);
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
               100.0 * info->vram_slots / info->moe_layers / info->experts);
    if (too_large > 0)
        printf("  On the CPU, for lack of VRAM: %u of %u layers\n", too_large, info->layers);
    if (info->unsupported)
        printf("  On the CPU, as %s has no GPU kernel: %u of %u layers%s\n", info->unsupported,
               info->unsupported_layers, info->layers,
               info->unsupported_layers == 0 ? ", and the head or the experts" : "");
}

static void print_forecast(const offload_model_info *info, const offload_forecast *forecast) {
    printf("\nExpected%s, with %u threads at the %s level", info->gpu_layers > 0 ? " of the CPU alone" : "",
           info->threads, info->cpu_level);
    if (info->moe_layers > 0)
        printf(" and a disk %s %.2f GB/s", forecast->disk_measured ? "measured at" : "assumed to give",
               forecast->disk_bytes_per_second / 1e9);
    printf("\n  bytes per token      %s of weights", size_text(forecast->active_bytes_per_token).text);
    if (info->moe_layers > 0)
        printf(", %s of them from disk at an assumed hit rate of %.0f%%",
               size_text(forecast->read_bytes_per_token).text, 100 * forecast->hit_rate);
    printf("\n  generation           %.1f tokens a second\n", forecast->decode_tokens_per_second);
    printf("  500-token prompt     %s\n", console_duration(forecast->short_prompt_seconds).text);
    printf("  20,000-token prompt  %s%s\n", console_duration(forecast->long_prompt_seconds).text,
           info->context < 20000 ? " (it needs a larger -c)" : "");
}

int run_plan(const EngineFlags *engine) {
    offload_model_info info = {.size = sizeof info};
    offload_forecast forecast = {.size = sizeof forecast};
    if (console_check(offload_model_plan(engine->model, &engine->options, &info, &forecast)))
        return EXIT_FAILED;
    printf("%s\n  %s, %u layers", engine->model, info.family, info.layers);
    if (info.moe_layers > 0)
        printf(", %u of them choosing %u of %u experts; %s of experts on disk", info.moe_layers, info.top_k,
               info.experts, size_text(info.expert_bytes).text);
    putchar('\n');
    print_memory(&info);
    if (info.gpu_layers > 0)
        print_gpu(&info);
    print_forecast(&info, &forecast);
    return EXIT_DONE;
}
