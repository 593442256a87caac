/* Tests of attention, ordinary and sparse, and of the operations that choose what sparse attention sees. */
#include <math.h>

#include "kernels/self_test/kernel_tests.h"
#include "kernels/types/blocks.h"

/* Returns the cache with a first page, a random balance and random centres. */
static const KvCache *with_calibration(Harness *harness, const KvCache *cache, uint32_t tokens) {
    Device *device = harness_device(harness);
    KvCache *calibrated = harness_host_memory(harness, sizeof *calibrated);
    *calibrated = *cache;
    calibrated->first_page = harness_cache(harness, kv_first_page_shape(cache), KV_PAGE_TOKENS)->pages[0];
    uint32_t channels = cache->heads * cache->key_size;
    float *balance = harness_floats(harness, channels);
    for (size_t i = 0; i < channels; i++)
        balance[i] = exp2f(balance[i]);
    calibrated->balance = harness_memory(harness, balance, channels * sizeof *balance);
    uint16_t *centres = harness_host_memory(harness, kv_centres_bytes(cache));
    for (size_t page = 1; page < divide_up(tokens, KV_PAGE_TOKENS); page++) {
        for (size_t i = 0; i < channels; i++)
            centres[i] = half_from_float((float)harness_random(harness, 64) / 64 - 0.5f);
        Buffer end_of_page = {.memory =
                                  (DeviceMemory *)((char *)cache->pages[page] + kv_centres_offset(cache)),
                              .rows = 1,
                              .columns = channels / 2,
                              .stride = channels / 2};
        device->ops->upload(device, end_of_page, (void *)centres);
    }
    return calibrated;
}

/* The tokens are stored in two calls, so that the second starts inside a page. */
const KvCache *harness_filled_cache(Harness *harness, KvCache shape, uint32_t tokens, bool damaged) {
    Device *device = harness_device(harness);
    const KvCache *cache = harness_cache(harness, shape, tokens);
    if (shape.calibrated)
        cache = with_calibration(harness, cache, tokens);
    Buffer keys = harness_buffer(harness, tokens, shape.heads * shape.key_size);
    Buffer values = harness_buffer(harness, tokens, shape.heads * shape.value_size);
    if (damaged)
        harness_poke(harness, keys, tokens - 2, 1, INFINITY);
    uint32_t early = tokens / 3;
    uint32_t late = tokens - early;
    if (early > 0)
        device->ops->kv_store(device, cache, 0, buffer_rows(keys, 0, early), buffer_rows(values, 0, early));
    device->ops->kv_store(device, cache, early, buffer_rows(keys, early, late),
                          buffer_rows(values, early, late));
    return cache;
}

void attention_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const AttentionCase *test = setting;
    const KvCache *cache =
        harness_filled_cache(harness, test->shape, test->position + test->tokens, test->damaged);
    uint32_t heads = cache->heads * test->group;
    Buffer queries = harness_buffer(harness, test->tokens, heads * cache->key_size);
    AttentionSpan span = {
        .position = test->position, .window = test->window, .scale = 6 / sqrtf((float)cache->key_size)};
    if (test->sinks)
        span.sinks = harness_buffer(harness, test->sinks_by_token ? test->tokens : 1, heads);
    if (test->relative_size > 0) {
        span.relative.features = harness_buffer(harness, test->tokens, heads * test->relative_size);
        span.relative.table = harness_buffer(harness, test->relative_size, test->relative_extent);
    }
    Buffer out = harness_buffer_of(harness, NULL, test->tokens, heads * cache->value_size);
    harness_start_clock(harness);
    device->ops->attend(device, out, queries, cache, span);
}

/* The tokens before `position` are pooled first, and make the state. */
void pool_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const PoolCase *test = setting;
    uint32_t columns = test->overlaps ? 2 * test->size : test->size;
    uint32_t counts[] = {test->position, test->tokens};
    Pooling pooling = {.ratio = test->ratio,
                       .after = harness_buffer_of(harness, NULL, POOLING_ROWS, columns)};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        if (counts[i] == 0)
            continue;
        pooling.values = harness_buffer(harness, counts[i], columns);
        if (test->gated) {
            pooling.gates = harness_buffer(harness, counts[i], columns);
            pooling.bias = test->unbiased ? (Buffer){0} : harness_buffer(harness, test->ratio, columns);
        }
        pooling.before = pooling.after;
        pooling.after = harness_buffer_of(harness, NULL, POOLING_ROWS, columns);
        uint32_t finished = (pooling.position % test->ratio + counts[i]) / test->ratio;
        Buffer entries = harness_buffer_of(harness, NULL, finished, test->size);
        harness_start_clock(harness);
        device->ops->sparse->pool(device, entries, &pooling);
        pooling.position += counts[i];
    }
}

/* Small integers give scores that are exact on both devices, and that often tie. */
static Buffer small_integers(Harness *harness, size_t rows, size_t columns) {
    float *values = harness_floats(harness, rows * columns);
    for (size_t i = 0; i < rows * columns; i++)
        values[i] = roundf(3 * values[i]);
    return harness_buffer_of(harness, values, rows, columns);
}

/* Each token's candidates are one block from each of equal stretches of its earlier blocks. */
static Buffer random_candidates(Harness *harness, const ChoiceCase *test) {
    uint32_t count = test->candidates;
    float *candidates = harness_floats(harness, (size_t)test->tokens * count);
    for (uint32_t token = 0; token < test->tokens; token++) {
        uint32_t visible = visible_entries(test->position + token, test->ratio);
        uint32_t stretch = earlier_blocks(visible, test->candidate_block) / count;
        for (uint32_t i = 0; i < count; i++)
            candidates[token * count + i] = (float)(i * stretch + harness_random(harness, stretch));
    }
    if (test->damaged)
        candidates[test->tokens * count - 1] = NAN;
    return harness_buffer_of(harness, candidates, test->tokens, count);
}

void choice_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const ChoiceCase *test = setting;
    uint32_t entries = visible_entries(test->position + test->tokens - 1, test->ratio);
    const KvCache *cache = harness_cache(
        harness, (KvCache){.type = test->type, .heads = 1, .key_size = test->size, .latent = true}, entries);
    Buffer keys = small_integers(harness, entries, test->size);
    Buffer queries = small_integers(harness, test->tokens, test->heads * test->size);
    if (test->damaged && test->candidates == 0)
        harness_poke(harness, keys, entries - 1, 0, NAN);
    device->ops->kv_store(device, cache, 0, keys, (Buffer){0});
    Buffer weights = test->weighted ? small_integers(harness, test->tokens, test->heads) : (Buffer){0};
    KeyScoring scoring = {.keys = cache,
                          .position = test->position,
                          .ratio = test->ratio,
                          .queries = queries,
                          .weights = weights,
                          .block = test->block,
                          .by_head = test->by_head,
                          .candidate_block = test->candidate_block};
    if (test->candidates > 0)
        scoring.candidates = random_candidates(harness, test);
    Buffer chosen = harness_buffer(harness, test->tokens, choices_per_token(&scoring) * test->count);
    harness_start_clock(harness);
    device->ops->sparse->choose(device, chosen, &scoring);
    /* What follows a NaN is unspecified. */
    if (test->damaged)
        device->ops->scale(device,
                           buffer_columns(buffer_rows(chosen, test->tokens - 1, 1), 1, test->count - 1), 0);
}

static Buffer random_choices(Harness *harness, const SparseCase *test, const KeySet *set) {
    uint32_t count = set->chosen.columns;
    uint32_t columns = set->by_head ? test->shape.heads * count : count;
    float *chosen = harness_floats(harness, (size_t)test->tokens * columns);
    for (uint32_t token = 0; token < test->tokens; token++) {
        uint32_t stretch = choosable_blocks(set, visible_entries(test->position + token, set->ratio)) / count;
        for (uint32_t i = 0; i < columns; i++)
            chosen[token * columns + i] = (float)(i % count * stretch + harness_random(harness, stretch));
    }
    if (test->damaged) {
        chosen[1] = NAN;
        chosen[test->tokens * columns - 1] = (float)(test->position + test->tokens);
    }
    return buffer_columns(harness_buffer_of(harness, chosen, test->tokens, columns), 0, count);
}

void sparse_test(Harness *harness, const void *setting) {
    Device *device = harness_device(harness);
    const SparseCase *test = setting;
    KvCache shape = test->shape;
    uint32_t heads = shape.heads * test->group;
    SparseSpan span = {.position = test->position,
                       .scale = 4 / sqrtf((float)shape.key_size),
                       .sinks = harness_buffer(harness, 1, heads)};
    for (; span.set_count < MAX_KEY_SETS && test->sets[span.set_count].ratio > 0; span.set_count++) {
        KeySet *set = &span.sets[span.set_count];
        *set = test->sets[span.set_count];
        uint32_t entries = visible_entries(test->position + test->tokens - 1, set->ratio) - set->dropped;
        Buffer keys = harness_buffer(harness, entries, shape.heads * shape.key_size);
        set->cache = harness_cache(harness, shape, entries);
        Buffer values =
            shape.latent ? keys : harness_buffer(harness, entries, shape.heads * shape.value_size);
        if (entries > 0)
            device->ops->kv_store(device, set->cache, 0, keys, values);
        if (set->chosen.columns > 0)
            set->chosen = random_choices(harness, test, set);
    }
    Buffer queries = harness_buffer(harness, test->tokens, heads * shape.key_size);
    Buffer out =
        test->in_place ? queries : harness_buffer_of(harness, NULL, test->tokens, heads * shape.value_size);
    harness_start_clock(harness);
    device->ops->sparse->attend(device, out, queries, &span);
}
