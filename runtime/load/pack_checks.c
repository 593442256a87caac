#include "runtime/load/pack_checks.h"

#include "formats/pack/pack.h"

_Static_assert(OFFLOAD_MAX_MIRRORS + 1 == MAX_COPIES, "the public limit is the real one");

static void share_with_pool(void *pool, const SharedWork *work) {
    pool_run(pool, &(ParallelJob){.run = work->run,
                                  .context = work->context,
                                  .pieces = work->pieces,
                                  .poll = work->poll,
                                  .poll_user = work->context});
}

Status model_enable_checks(offload_model *model) {
    const SegmentMap *map = pack_segments(model->source);
    Helpers helpers = {
        .share = share_with_pool, .user = cpu_device_pool(model->device), .threads = model->cpu.threads};
    return map ? read_queue_enable_checks(model->queue, map, helpers) : STATUS_OK;
}

size_t model_check_bytes(const offload_model *model) {
    const SegmentMap *map = pack_segments(model->source);
    return map ? read_queue_check_bytes(map, model->cpu.threads) : 0;
}

offload_status offload_model_get_pack_stats(const offload_model *model, offload_pack_stats *stats) {
    model_stop_warming((offload_model *)model); /* the warming thread counts too */
    const SegmentMap *map = pack_segments(model->source);
    const Copies *copies = map ? &map->copies : &(Copies){0};
    CheckCounters checks = read_queue_check_counters(model->queue);
    offload_pack_stats ours = {.checked_bytes = checks.bytes,
                               .check_seconds = checks.seconds,
                               .check_idle_disk_seconds = checks.idle_disk_seconds,
                               .rereads = copies->rereads,
                               .copies = copies->count,
                               .failed_copies = copies->unusable,
                               .checked_in_use_bytes = checks.demanded_bytes,
                               .check_in_use_seconds = checks.demanded_seconds};
    for (uint32_t i = 0; i < copies->count; i++) {
        if (copies->each[i].failures > 0)
            ours.failed_copies++;
        ours.copy_bytes_read[i] = copies->each[i].bytes_read;
    }
    return public_status(struct_export(stats, &ours, sizeof ours, "offload_pack_stats"));
}
