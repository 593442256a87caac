/* Scenes of attention, ordinary and sparse, and of the operations that choose what sparse attention sees. */
#include <math.h>

#include "kernels/self_test/scenes.h"

/* It is stored in two calls, so that the second starts inside a page. */
const KvCache *twin_filled_cache(Twin *twin, KvCache shape, uint32_t tokens, bool damaged) {
    Device *device = twin_device(twin);
    const KvCache *cache = twin_cache(twin, shape, tokens);
    Buffer keys = twin_buffer(twin, tokens, shape.heads * shape.key_size);
    Buffer values = twin_buffer(twin, tokens, shape.heads * shape.value_size);
    if (damaged)
        twin_poke(twin, keys, tokens - 2, 1, INFINITY);
    uint32_t early = tokens / 3;
    uint32_t late = tokens - early;
    if (early > 0)
        device->ops->kv_store(device, cache, 0, buffer_rows(keys, 0, early), buffer_rows(values, 0, early));
    device->ops->kv_store(device, cache, early, buffer_rows(keys, early, late),
                          buffer_rows(values, early, late));
    return cache;
}

void attention_scene(Twin *twin, const void *setting) {
    Device *device = twin_device(twin);
    const AttentionCase *test = setting;
    const KvCache *cache = twin_filled_cache(twin, test->shape, test->position + test->tokens, test->damaged);
    uint32_t heads = cache->heads * test->group;
    Buffer queries = twin_buffer(twin, test->tokens, heads * cache->key_size);
    AttentionSpan span = {
        .position = test->position, .window = test->window, .scale = 6 / sqrtf((float)cache->key_size)};
    if (test->sinks)
        span.sinks = twin_buffer(twin, 1, heads);
    Buffer out = twin_buffer_of(twin, NULL, test->tokens, heads * cache->value_size);
    twin_start_clock(twin);
    device->ops->attend(device, out, queries, cache, span);
}

/* The tokens before `position` are pooled first, and make the state. */
void pool_scene(Twin *twin, const void *setting) {
    Device *device = twin_device(twin);
    const PoolCase *test = setting;
    uint32_t columns = test->overlaps ? 2 * test->size : test->size;
    uint32_t counts[] = {test->position, test->tokens};
    Pooling pooling = {.ratio = test->ratio, .after = twin_buffer_of(twin, NULL, POOLING_ROWS, columns)};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        if (counts[i] == 0)
            continue;
        pooling.values = twin_buffer(twin, counts[i], columns);
        if (test->gated) {
            pooling.gates = twin_buffer(twin, counts[i], columns);
            pooling.bias = twin_buffer(twin, test->ratio, columns);
        }
        pooling.before = pooling.after;
        pooling.after = twin_buffer_of(twin, NULL, POOLING_ROWS, columns);
        uint32_t finished = (pooling.position % test->ratio + counts[i]) / test->ratio;
        Buffer entries = twin_buffer_of(twin, NULL, finished, test->size);
        twin_start_clock(twin);
        device->ops->sparse->pool(device, entries, &pooling);
        pooling.position += counts[i];
    }
}

/* Scores of these are exact on both devices, and often tie. */
static Buffer small_integers(Twin *twin, size_t rows, size_t columns) {
    float *values = twin_floats(twin, rows * columns);
    for (size_t i = 0; i < rows * columns; i++)
        values[i] = roundf(3 * values[i]);
    return twin_buffer_of(twin, values, rows, columns);
}

void choice_scene(Twin *twin, const void *setting) {
    Device *device = twin_device(twin);
    const ChoiceCase *test = setting;
    uint32_t entries = visible_entries(test->position + test->tokens - 1, test->ratio);
    const KvCache *cache = twin_cache(
        twin, (KvCache){.type = test->type, .heads = 1, .key_size = test->size, .latent = true}, entries);
    Buffer keys = small_integers(twin, entries, test->size);
    Buffer queries = small_integers(twin, test->tokens, test->heads * test->size);
    if (test->damaged)
        twin_poke(twin, keys, entries - 1, 0, NAN);
    device->ops->kv_store(device, cache, 0, keys, (Buffer){0});
    Buffer weights = test->weighted ? small_integers(twin, test->tokens, test->heads) : (Buffer){0};
    Buffer chosen = twin_buffer(twin, test->tokens, test->count);
    twin_start_clock(twin);
    device->ops->sparse->choose(device, chosen, queries, weights, cache, test->position, test->ratio);
    /* What follows a NaN is unspecified. */
    if (test->damaged)
        device->ops->scale(device,
                           buffer_columns(buffer_rows(chosen, test->tokens - 1, 1), 1, test->count - 1), 0);
}

static Buffer random_choices(Twin *twin, const SparseCase *test, const KeySet *set) {
    uint32_t count = set->chosen.columns;
    float *chosen = twin_floats(twin, (size_t)test->tokens * count);
    for (uint32_t token = 0; token < test->tokens; token++) {
        uint32_t stretch = visible_entries(test->position + token, set->ratio) / set->block / count;
        for (uint32_t i = 0; i < count; i++)
            chosen[token * count + i] = (float)(i * stretch + twin_random(twin, stretch));
    }
    if (test->damaged) {
        chosen[1] = NAN;
        chosen[test->tokens * count - 1] = (float)(test->position + test->tokens);
    }
    return twin_buffer_of(twin, chosen, test->tokens, count);
}

void sparse_scene(Twin *twin, const void *setting) {
    Device *device = twin_device(twin);
    const SparseCase *test = setting;
    KvCache shape = test->shape;
    uint32_t heads = shape.heads * test->group;
    SparseSpan span = {.position = test->position,
                       .scale = 4 / sqrtf((float)shape.key_size),
                       .sinks = twin_buffer(twin, 1, heads)};
    for (; span.set_count < MAX_KEY_SETS && test->sets[span.set_count].ratio > 0; span.set_count++) {
        KeySet *set = &span.sets[span.set_count];
        *set = test->sets[span.set_count];
        uint32_t entries = visible_entries(test->position + test->tokens - 1, set->ratio) - set->dropped;
        Buffer keys = twin_buffer(twin, entries, shape.heads * shape.key_size);
        set->cache = twin_cache(twin, shape, entries);
        Buffer values = shape.latent ? keys : twin_buffer(twin, entries, shape.heads * shape.value_size);
        if (entries > 0)
            device->ops->kv_store(device, set->cache, 0, keys, values);
        if (set->chosen.columns > 0)
            set->chosen = random_choices(twin, test, set);
    }
    Buffer queries = twin_buffer(twin, test->tokens, heads * shape.key_size);
    Buffer out =
        test->in_place ? queries : twin_buffer_of(twin, NULL, test->tokens, heads * shape.value_size);
    twin_start_clock(twin);
    device->ops->sparse->attend(device, out, queries, &span);
}
