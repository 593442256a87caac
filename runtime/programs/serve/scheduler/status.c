#include "runtime/programs/serve/scheduler/status.h"

#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "runtime/programs/common/console.h"

#define PUBLISH_SECONDS 0.25

/* The model's own counts, which start again whenever a model is loaded. */
typedef struct {
    double tokens, seconds, hits, prefetched, misses, bytes_read, disk_wait_seconds, drafted_tokens,
        accepted_tokens;
} PhaseCounts;

struct MetricsSnapshot {
    pthread_mutex_t lock;
    const char *model_name; /* of the model that was loaded last, or NULL */
    offload_model_info info;
    double published; /* only the engine's thread uses it */
    Totals totals;
    PhaseCounts phases[2], before_loading[2];
    bool asleep;
    size_t expert_count;
    uint8_t *tiers; /* [2 x expert_count]; the second half is scratch for the engine's thread */
};

typedef struct {
    const char *name, *help; /* counters' names end in _total */
    double value;
} Figure;

typedef void FigureWriter(Blob *out, const Figure *figure);

MetricsSnapshot *metrics_create(void) {
    MetricsSnapshot *metrics = calloc(1, sizeof *metrics);
    if (metrics) {
        pthread_mutex_init(&metrics->lock, NULL);
        metrics->asleep = true;
    }
    return metrics;
}

void metrics_destroy(MetricsSnapshot *metrics) {
    if (metrics)
        free(metrics->tiers);
    free(metrics);
}

bool metrics_set_model(MetricsSnapshot *metrics, const char *name, const offload_model_info *info) {
    size_t expert_count = (size_t)info->moe_layers * info->experts;
    uint8_t *tiers = calloc(2, max_u64(expert_count, 1));
    if (!tiers)
        return false;
    pthread_mutex_lock(&metrics->lock);
    free(metrics->tiers);
    metrics->tiers = tiers;
    metrics->expert_count = expert_count;
    metrics->model_name = name;
    metrics->info = *info;
    pthread_mutex_unlock(&metrics->lock);
    return true;
}

static PhaseCounts count_phase(const offload_model *model, offload_phase phase, PhaseCounts counts) {
    offload_stats stats = {.size = sizeof stats};
    offload_model_get_stats(model, phase, &stats);
    counts.tokens += (double)stats.tokens;
    counts.seconds += stats.seconds;
    counts.hits += (double)stats.hits;
    counts.prefetched += (double)stats.prefetched;
    counts.misses += (double)stats.misses;
    counts.bytes_read += (double)stats.bytes_read;
    counts.disk_wait_seconds += stats.disk_wait_seconds;
    counts.drafted_tokens += (double)stats.drafted_tokens;
    counts.accepted_tokens += (double)stats.accepted_tokens;
    return counts;
}

void metrics_publish(MetricsSnapshot *metrics, offload_model *model, const Totals *totals, bool now) {
    double time = clock_seconds();
    if (!metrics->tiers || (!now && time - metrics->published < PUBLISH_SECONDS))
        return;
    metrics->published = time;
    /* This takes the model's lock, which a pass holds while it publishes, so the snapshot's must not be held
     * yet. */
    uint8_t *tiers = metrics->tiers + metrics->expert_count;
    if (!model || offload_model_get_tiers(model, tiers, metrics->expert_count) != OFFLOAD_OK)
        memset(tiers, OFFLOAD_TIER_DISK, metrics->expert_count);
    pthread_mutex_lock(&metrics->lock);
    metrics->totals = *totals;
    metrics->asleep = !model;
    if (model)
        offload_model_get_info(model, &metrics->info);
    for (offload_phase phase = OFFLOAD_PHASE_PREFILL; phase <= OFFLOAD_PHASE_DECODE; phase++)
        if (model)
            metrics->phases[phase] = count_phase(model, phase, metrics->before_loading[phase]);
        else
            metrics->before_loading[phase] = metrics->phases[phase];
    memcpy(metrics->tiers, tiers, metrics->expert_count);
    pthread_mutex_unlock(&metrics->lock);
}

bool metrics_is_asleep(MetricsSnapshot *metrics) {
    pthread_mutex_lock(&metrics->lock);
    bool asleep = metrics->asleep;
    pthread_mutex_unlock(&metrics->lock);
    return asleep;
}

static double count_tier(const MetricsSnapshot *metrics, offload_tier tier) {
    size_t count = 0;
    for (size_t i = 0; i < metrics->expert_count; i++)
        if (metrics->tiers[i] == tier)
            count++;
    return (double)count;
}

/* Call it with the lock held. */
static void write_figures(const MetricsSnapshot *metrics, QueueCounts queue, FigureWriter *write, Blob *out) {
    const Totals *totals = &metrics->totals;
    const PhaseCounts *prefill = &metrics->phases[OFFLOAD_PHASE_PREFILL];
    const PhaseCounts *decode = &metrics->phases[OFFLOAD_PHASE_DECODE];
    const Figure figures[] = {
        {"requests_total", "Requests that entered the queue", queue.submitted},
        {"requests_refused_total", "Requests that found the queue full", queue.refused},
        {"requests_cancelled_total", "Requests whose client left while they ran", totals->cancelled},
        {"requests_failed_total", "Requests that failed while they ran", totals->failed},
        {"requests_waiting", "Requests in the queue", queue.waiting},
        {"requests_running", "Requests being answered", queue.running},
        {"prompt_tokens_total", "Tokens of all prompts", totals->prompt_tokens},
        {"cached_tokens_total", "Prompt tokens that were reused", totals->cached_tokens},
        {"generated_tokens_total", "Tokens of all replies", totals->generated_tokens},
        {"prefill_tokens_total", "Prompt tokens that were computed", prefill->tokens},
        {"prefill_seconds_total", "Time spent on prompts", prefill->seconds},
        {"prefill_read_bytes_total", "Experts read for prompts", prefill->bytes_read},
        {"decode_tokens_total", "Reply tokens that were fed back", decode->tokens},
        {"decode_batches_total", "Passes that did so", totals->batches},
        {"drafted_tokens_total", "Reply tokens that were drafted", decode->drafted_tokens},
        {"accepted_tokens_total", "Drafted tokens that the model then chose", decode->accepted_tokens},
        {"decode_seconds_total", "Time spent on replies", decode->seconds},
        {"decode_read_bytes_total", "Experts read for replies", decode->bytes_read},
        {"decode_disk_wait_seconds_total", "Time that replies waited for the disk",
         decode->disk_wait_seconds},
        {"expert_hits_total", "Uses in decoding of an expert that was in memory", decode->hits},
        {"expert_prefetched_total", "Uses in decoding of an expert that a hint brought", decode->prefetched},
        {"expert_misses_total", "Uses in decoding of an expert that had to be read", decode->misses},
        {"experts_in_vram", "Experts in the GPU's memory", count_tier(metrics, OFFLOAD_TIER_VRAM)},
        {"experts_in_ram", "Experts in RAM and not in VRAM", count_tier(metrics, OFFLOAD_TIER_RAM)},
        {"experts_on_disk", "Experts only on disk", count_tier(metrics, OFFLOAD_TIER_DISK)},
        {"states_saved_total", "Conversations written to disk", totals->states_saved},
        {"states_restored_total", "Conversations read back", totals->states_restored},
        {"memory_budget_bytes", "The budget at the start", metrics->info.memory_bytes},
        {"memory_peak_bytes", "The most memory that the process has held", offload_peak_memory_bytes()},
        {"memory_returned_bytes", "What the expert cache has given back because memory is short",
         metrics->info.returned_bytes},
        {"asleep", "1 while the model is unloaded", metrics->asleep},
    };
    for (size_t i = 0; i < COUNT_OF(figures); i++)
        write(out, &figures[i]);
}

static void write_metric(Blob *out, const Figure *figure) {
    blob_printf(out, "# HELP offload_%s %s.\n# TYPE offload_%s %s\noffload_%s %.15g\n", figure->name,
                figure->help, figure->name, strstr(figure->name, "_total") ? "counter" : "gauge",
                figure->name, figure->value);
}

void metrics_write_metrics(MetricsSnapshot *metrics, Queue *queue, Blob *out) {
    QueueCounts counts = queue_counts(queue);
    pthread_mutex_lock(&metrics->lock);
    write_figures(metrics, counts, write_metric, out);
    pthread_mutex_unlock(&metrics->lock);
}

static void write_member(Blob *out, const Figure *figure) {
    blob_printf(out, ",\"%s\":%.15g", figure->name, figure->value);
}

void metrics_write_status(MetricsSnapshot *metrics, Queue *queue, Blob *out) {
    QueueCounts counts = queue_counts(queue);
    const offload_model_info *info = &metrics->info;
    pthread_mutex_lock(&metrics->lock);
    blob_add_open_object(
        out, json_pack("{s:s?,s:s?,s:s?,s:s?,s:I,s:I,s:I}", "model", metrics->model_name, "family",
                       info->family, "device", info->device ? info->device : "none", "gpu_fallback",
                       info->gpu_fallback, "context", (json_int_t)info->context, "moe_layers",
                       (json_int_t)info->moe_layers, "experts", (json_int_t)info->experts));
    write_figures(metrics, counts, write_member, out);
    blob_add_text(out, ",\"tiers\":\"");
    for (size_t i = 0; i < metrics->expert_count; i++)
        blob_printf(out, "%u", metrics->tiers[i]);
    pthread_mutex_unlock(&metrics->lock);
    blob_add_text(out, "\"}");
}
