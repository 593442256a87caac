/* A model's running totals for each phase, and the replay that measures the disk's part alone. */
#include "runtime/forward/executor.h"
#include "runtime/model.h"
#include "runtime/moe/spot_check.h"

static Status check_phase(offload_phase phase) {
    return (unsigned)phase <= OFFLOAD_PHASE_DECODE ? STATUS_OK
                                                   : FAIL(STATUS_INVALID, "there is no phase %d", (int)phase);
}

CounterSnapshot model_snapshot_counters(const offload_model *model) {
    CounterSnapshot snapshot = {.seconds = clock_seconds(),
                                .checks = read_queue_check_counters(model->queue)};
    if (model->cache)
        snapshot.cache = *expert_cache_counters(model->cache);
    if (model->vram_cache)
        snapshot.vram = *vram_cache_counters(model->vram_cache);
    if (model->spot_check)
        snapshot.spot_checks = model->spot_check->passed;
    if (model->gpu) {
        snapshot.bytes_to_gpu = model->gpu->bytes_in;
        snapshot.bytes_from_gpu = model->gpu->bytes_out;
    }
    return snapshot;
}

static void record_gpu(offload_stats *stats, const CounterSnapshot *before, const CounterSnapshot *after) {
    stats->vram_hits += after->cache.upper_hits - before->cache.upper_hits;
    stats->uploaded_uses += after->vram.uploads - before->vram.uploads;
    stats->cpu_uses += after->vram.cpu_uses - before->vram.cpu_uses;
    stats->promotions += after->vram.promotions - before->vram.promotions;
    stats->demotions += after->vram.demotions - before->vram.demotions;
    stats->spot_checks += after->spot_checks - before->spot_checks;
    stats->bytes_to_gpu += after->bytes_to_gpu - before->bytes_to_gpu;
    stats->bytes_from_gpu += after->bytes_from_gpu - before->bytes_from_gpu;
}

void model_record(offload_model *model, offload_phase phase, const CounterSnapshot *before, uint32_t tokens,
                  const double *work) {
    CounterSnapshot after = model_snapshot_counters(model);
    const CacheCounters *now = &after.cache;
    const CacheCounters *then = &before->cache;
    offload_stats *stats = &model->stats[phase];
    stats->tokens += tokens;
    if (tokens > 0)
        stats->passes++;
    stats->seconds += after.seconds - before->seconds;
    stats->hits += now->hits - then->hits;
    stats->prefetched += now->prefetched - then->prefetched;
    stats->misses += now->misses - then->misses;
    stats->guessed_misses += now->guessed_misses - then->guessed_misses;
    stats->prefetch_wasted += now->wasted_hints - then->wasted_hints;
    stats->prefetch_wasted_bytes += now->wasted_bytes - then->wasted_bytes;
    stats->bytes_read += now->bytes_read - then->bytes_read;
    stats->disk_wait_seconds += now->waiting_seconds - then->waiting_seconds;
    stats->check_seconds += after.checks.seconds - before->checks.seconds;
    stats->check_in_use_seconds += after.checks.demanded_seconds - before->checks.demanded_seconds;
    record_gpu(stats, before, &after);
    if (!work)
        return;
    stats->attention_seconds += work[WORK_ATTENTION];
    stats->dense_seconds += work[WORK_DENSE];
    stats->expert_seconds += work[WORK_EXPERTS];
    stats->head_seconds += work[WORK_HEAD];
    stats->routing_seconds += work[WORK_ROUTING];
}

offload_status offload_model_get_stats(const offload_model *model, offload_phase phase,
                                       offload_stats *stats) {
    Status status = check_phase(phase);
    if (status == STATUS_OK)
        status = struct_export(stats, &model->stats[phase], sizeof *stats, "offload_stats");
    return public_status(status);
}

static uint8_t tier_of(const offload_model *model, ExpertKey key) {
    if (model->vram_cache && vram_cache_holds(model->vram_cache, key))
        return OFFLOAD_TIER_VRAM;
    return expert_cache_holds(model->cache, key) ? OFFLOAD_TIER_RAM : OFFLOAD_TIER_DISK;
}

offload_status offload_model_get_tiers(offload_model *model, uint8_t *tiers, size_t count) {
    uint32_t experts = layout_model_expert_count(&model->layout);
    if (count != experts)
        return public_status(
            FAIL(STATUS_INVALID, "the model has %u experts in all, not %zu", experts, count));
    if (model_check_usable(model) != STATUS_OK)
        return public_status(model->failure);
    /* Warming goes on afterwards, so that a look at an idle model does not leave its slots empty. */
    bool was_warming = model->warming;
    model_lock(model);
    for (ExpertKey key = 0; key < experts; key++)
        tiers[key] = tier_of(model, shape_original_key(model->layout.shape, key));
    model_unlock(model);
    if (was_warming)
        model_start_warming(model);
    return OFFLOAD_OK;
}

static Status check_routes(CacheShape shape, const uint16_t *routes, uint32_t tokens) {
    for (size_t i = 0; i < (size_t)tokens * shape.layers * shape.top_k; i++) {
        if (routes[i] >= shape.experts)
            return FAIL(STATUS_INVALID, "a route names expert %u, but the model has %u", routes[i],
                        shape.experts);
    }
    return STATUS_OK;
}

static Status replay_reads(offload_model *model, offload_phase phase, const uint16_t *routes,
                           uint32_t tokens) {
    TRY(check_phase(phase));
    TRY(model_check_usable(model));
    if (!model->cache)
        return FAIL(STATUS_INVALID, "%s: a dense model has no experts to read", model->source->path);
    if (tokens == 0 || tokens > model->plan.chunk)
        return FAIL(STATUS_INVALID, "a chunk has from 1 to %u tokens, not %u", model->plan.chunk, tokens);
    TRY(check_routes(model->network->moe, routes, tokens));
    model_lock(model);
    CounterSnapshot before = model_snapshot_counters(model);
    PassResources resources = model_pass_resources(model);
    PassRequest request = {.kind = phase == OFFLOAD_PHASE_PREFILL ? PASS_PREFILL : PASS_DECODE,
                           .sequences = &(Sequence){.rows = tokens},
                           .sequence_count = 1,
                           .rows = tokens};
    Pass pass;
    executor_prepare(&pass, &resources, &request);
    Status status = executor_replay_reads(&pass, routes);
    model_record(model, phase, &before, status == STATUS_OK ? tokens : 0, NULL);
    model_unlock(model);
    return status;
}

offload_status offload_model_replay_reads(offload_model *model, offload_phase phase, const uint16_t *routes,
                                          uint32_t tokens) {
    return public_status(replay_reads(model, phase, routes, tokens));
}
