/* Fills slots that hold nothing yet: the experts that earlier runs used most come first. */
#include <stdlib.h>

#include "cache/expert_cache_state.h"

/* The bytes in flight during a fill. No demand can be waiting behind them, so there may be many. */
#define FILL_WINDOW (32 * MIB)

typedef struct {
    const float *usage;
    uint32_t experts;
} UsageOrder;

/* Ties go to the lower expert, then the lower layer, so that every layer gets its part. */
static int compare_usage(const void *a, const void *b, void *argument) {
    const UsageOrder *order = argument;
    ExpertKey first = *(const ExpertKey *)a;
    ExpertKey second = *(const ExpertKey *)b;
    if (order->usage[first] != order->usage[second])
        return order->usage[first] > order->usage[second] ? -1 : 1;
    if (first % order->experts != second % order->experts)
        return first % order->experts < second % order->experts ? -1 : 1;
    if (first != second)
        return first < second ? -1 : 1;
    return 0;
}

static void order_by_usage(ExpertCache *cache, bool unused_too) {
    UsageOrder order = {profile_usage(cache->profile), cache->shape.experts};
    cache->warming_next = cache->warming_count = 0;
    for (ExpertKey key = 0; key < layout_model_expert_count(cache->layout); key++)
        if (unused_too || order.usage[key] > 0)
            cache->warming_order[cache->warming_count++] = key;
    qsort_r(cache->warming_order, cache->warming_count, sizeof(ExpertKey), compare_usage, &order);
    /* A profile knows nothing of a draft head's experts, so they come last. */
    for (ExpertKey key = cache->warming_count; unused_too && key < layout_key_count(cache->layout); key++)
        cache->warming_order[cache->warming_count++] = key;
    /* An expert of a looped layer is listed once for each run. Its first place counts. */
    for (uint32_t i = 0; i < cache->warming_count; i++)
        cache->warming_order[i] = shape_original_key(cache->shape, cache->warming_order[i]);
}

bool expert_cache_load_profile(ExpertCache *cache, uint64_t model_id) {
    if (!profile_load(cache->profile, model_id))
        return false;
    policy_seed(cache->policy, profile_usage(cache->profile));
    order_by_usage(cache, false);
    return true;
}

void expert_cache_save_profile(ExpertCache *cache, uint64_t model_id) {
    profile_save(cache->profile, model_id);
}

bool warming_start_next(ExpertCache *cache) {
    while (cache->warming_next < cache->warming_count && loader_active(cache->loader) < MAX_LOADS) {
        ExpertKey key = cache->warming_order[cache->warming_next++];
        if (!cache_has(cache, key) && !cache->states[key].needed &&
            cache_start_load(cache, key, LOAD_WARMING))
            return true;
    }
    return false;
}

Status expert_cache_fill(ExpertCache *cache, bool all, const Observer *observer) {
    if (all)
        order_by_usage(cache, true);
    read_queue_set_hint_window(cache->queue, (HintWindow){FILL_WINDOW, FILL_WINDOW});
    uint32_t goal = min_u64(cache->options.slots, cache->warming_count);
    Status status;
    do {
        while (read_queue_has_room_for_hint(cache->queue) && warming_start_next(cache))
            read_queue_advance(cache->queue, false);
        observer_progress(observer, STAGE_PRELOAD, slots_held(cache->slots) - loader_active(cache->loader),
                          goal);
        status = observer_check(observer);
    } while (status == STATUS_OK && read_queue_advance(cache->queue, true));
    /* What has been started is worth finishing. */
    while (read_queue_advance(cache->queue, true))
        continue;
    if (status == STATUS_OK)
        observer_progress(observer, STAGE_PRELOAD, goal, goal);
    return status;
}
