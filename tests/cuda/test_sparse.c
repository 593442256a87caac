/* Sparse attention and hyper-connections. */
#include <math.h>

#include "kernels/sparse.h"
#include "tests/cuda/twins.h"

typedef struct {
    uint32_t position, tokens, ratio;
    bool overlaps, gated;
} PoolCase;

/* The tokens before `position` are pooled first, and make the state. */
static void pool_scene(Device *device, const void *setting) {
    enum { SIZE = 37 };
    const PoolCase *test = setting;
    uint32_t columns = test->overlaps ? 2 * SIZE : SIZE, counts[] = {test->position, test->tokens};
    Pooling pooling = {.ratio = test->ratio, .after = twin_buffer_of(NULL, POOLING_ROWS, columns)};
    for (size_t i = test->position == 0; i < COUNT_OF(counts); pooling.position += counts[i++]) {
        pooling.values = twin_buffer(counts[i], columns);
        if (test->gated) {
            pooling.gates = twin_buffer(counts[i], columns);
            pooling.bias = twin_buffer(test->ratio, columns);
        }
        pooling.before = pooling.after;
        pooling.after = twin_buffer_of(NULL, POOLING_ROWS, columns);
        uint32_t finished = (pooling.position % test->ratio + counts[i]) / test->ratio;
        device->ops->sparse->pool(device, twin_buffer_of(NULL, finished, SIZE), &pooling);
    }
}

static void pools(void **state) {
    (void)state;
    static const uint32_t spans[][2] = {{0, 1}, {0, 8}, {1, 1}, {3, 1}, {4, 1}, {6, 13}};
    for (size_t i = 0; i < COUNT_OF(spans); i++)
        for (int kind = 0; kind < 4; kind++)
            assert_twins(pool_scene, (&(PoolCase){spans[i][0], spans[i][1], 4, kind / 2, kind % 2}),
                         ROUNDING_TOLERANCE);
}

typedef struct {
    KvType type;
    uint32_t heads, size, position, tokens, ratio, count;
    bool weighted, damaged;
} ChoiceCase;

/* Scores of these are exact on both devices, and often tie. */
static Buffer small_integers(size_t rows, size_t columns) {
    float *values = twin_floats(rows * columns);
    for (size_t i = 0; i < rows * columns; i++)
        values[i] = roundf(3 * values[i]);
    return twin_buffer_of(values, rows, columns);
}

static void choice_scene(Device *device, const void *setting) {
    const ChoiceCase *test = setting;
    uint32_t entries = visible_entries(test->position + test->tokens - 1, test->ratio);
    const KvCache *cache = twin_cache(
        (KvCache){.type = test->type, .heads = 1, .key_size = test->size, .latent = true}, entries);
    Buffer keys = small_integers(entries, test->size),
           queries = small_integers(test->tokens, test->heads * test->size);
    if (test->damaged)
        twin_poke(keys, entries - 1, 0, NAN);
    device->ops->kv_store(device, cache, 0, keys, (Buffer){0});
    Buffer weights = test->weighted ? small_integers(test->tokens, test->heads) : (Buffer){0};
    Buffer chosen = twin_buffer(test->tokens, test->count);
    device->ops->sparse->choose(device, chosen, queries, weights, cache, test->position, test->ratio);
    /* What follows a NaN is unspecified. */
    if (test->damaged)
        device->ops->scale(device,
                           buffer_columns(buffer_rows(chosen, test->tokens - 1, 1), 1, test->count - 1), 0);
}

static void choices(void **state) {
    (void)state;
    for (KvType type = KV_F32; type <= KV_F16; type++) {
        const ChoiceCase cases[] = {
            {type, 3, 8, 0, 30, 4, 5, true, false},    {type, 2, 5, 1500, 2, 1, 600, false, false},
            {type, 70, 16, 600, 1, 2, 9, true, false}, {type, 4, 136, 90, 1, 1, 1, true, false},
            {type, 2, 8, 70, 2, 1, 6, true, true},
        };
        for (size_t i = 0; i < COUNT_OF(cases); i++)
            assert_twins(choice_scene, &cases[i], 0);
    }
}

typedef struct {
    KvCache shape;
    uint32_t group, position, tokens;
    bool in_place, damaged;
    KeySet sets[MAX_KEY_SETS]; /* of `chosen`, only the columns */
} SparseCase;

static Buffer random_choices(const SparseCase *test, const KeySet *set) {
    uint32_t count = set->chosen.columns;
    float *chosen = twin_floats((size_t)test->tokens * count);
    for (uint32_t token = 0; token < test->tokens; token++) {
        uint32_t stretch = visible_entries(test->position + token, set->ratio) / set->block / count;
        for (uint32_t i = 0; i < count; i++)
            chosen[token * count + i] = (float)(i * stretch + twin_random(stretch));
    }
    if (test->damaged) {
        chosen[1] = NAN;
        chosen[test->tokens * count - 1] = (float)(test->position + test->tokens);
    }
    return twin_buffer_of(chosen, test->tokens, count);
}

static void sparse_scene(Device *device, const void *setting) {
    const SparseCase *test = setting;
    KvCache shape = test->shape;
    uint32_t heads = shape.heads * test->group;
    SparseSpan span = {.position = test->position,
                       .scale = 4 / sqrtf((float)shape.key_size),
                       .sinks = twin_buffer(1, heads)};
    for (; span.set_count < MAX_KEY_SETS && test->sets[span.set_count].ratio > 0; span.set_count++) {
        KeySet *set = &span.sets[span.set_count];
        *set = test->sets[span.set_count];
        uint32_t entries = visible_entries(test->position + test->tokens - 1, set->ratio) - set->dropped;
        Buffer keys = twin_buffer(entries, shape.heads * shape.key_size);
        set->cache = twin_cache(shape, entries);
        if (entries > 0)
            device->ops->kv_store(device, set->cache, 0, keys,
                                  twin_buffer(entries, shape.heads * shape.value_size));
        if (set->chosen.columns > 0)
            set->chosen = random_choices(test, set);
    }
    Buffer queries = twin_buffer(test->tokens, heads * shape.key_size);
    Buffer out = test->in_place ? queries : twin_buffer_of(NULL, test->tokens, heads * shape.value_size);
    device->ops->sparse->attend(device, out, queries, &span);
}

static void attention_to_chosen_entries(void **state) {
    (void)state;
    const KeySet recent = {.ratio = 1, .window = 9}, pooled = {.ratio = 16};
    const KeySet rebased = {.ratio = 1, .window = 70, .dropped = 2 * KV_PAGE_TOKENS};
    const KeySet few = {.ratio = 4, .chosen.columns = 5, .block = 1};
    const KeySet blocks = {.ratio = 1, .chosen.columns = 70, .block = 4};
    for (KvType type = KV_F32; type <= KV_Q8_0; type++) {
        KvCache plain = {.type = type, .heads = 2, .key_size = 32, .value_size = 64, .scattered = true};
        KvCache latent = {.type = type, .heads = 1, .key_size = 288, .value_size = 288, .latent = true};
        const SparseCase cases[] = {
            {plain, 2, 270, 5, false, false, {rebased, pooled}},
            {plain, 3, 0, 40, false, false, {recent, pooled}},
            {plain, 1, 0, 3, false, false, {recent, pooled}},
            {plain, 3, 18, 9, false, false, {recent, few}},
            {plain, 2, 601, 1, false, false, {blocks}},
            {latent, 66, 40, 3, true, false, {recent, few}},
            {plain, 2, 601, 3, false, true, {blocks}},
        };
        for (size_t i = 0; i < COUNT_OF(cases); i++)
            assert_twins(sparse_scene, &cases[i], type == KV_F32 ? ROUNDING_TOLERANCE : 2 * HALF_TOLERANCE);
    }
}

static void streams_scene(Device *device, const void *setting) {
    enum { TOKENS = 3, WIDTH = 300 };
    const SparseOps *ops = device->ops->sparse;
    uint32_t n = *(const uint32_t *)setting;
    StreamWeighing weighing = {.streams = n, .rounds = n % 4, .epsilon = 0.01f, .scales = twin_buffer(1, 3)};
    weighing.bases = twin_buffer(1, (2 + n) * n);
    ops->weigh_streams(device, twin_buffer(TOKENS, (2 + n) * n), &weighing);
    ops->weigh_streams(device, twin_buffer(TOKENS, n), &weighing);
    Buffer streams = twin_buffer(TOKENS, n * WIDTH), one = twin_buffer_of(NULL, TOKENS, WIDTH);
    ops->mix_streams(device, one, streams, (Buffer){0}, WIDTH, false);
    ops->mix_streams(device, streams, streams, twin_buffer(TOKENS, n * n), WIDTH, false);
    ops->mix_streams(device, streams, one, twin_buffer(TOKENS, n), WIDTH, true);
    ops->centre(device, twin_buffer(TOKENS, n * 77));
}

static void hyper_connections(void **state) {
    (void)state;
    for (uint32_t streams = 1; streams <= MAX_STREAMS; streams++)
        assert_twins(streams_scene, &streams, ROUNDING_TOLERANCE);
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(pools),
    cmocka_unit_test(choices),
    cmocka_unit_test(attention_to_chosen_entries),
    cmocka_unit_test(hyper_connections),
};
const Suite sparse_suite = {TESTS, COUNT_OF(TESTS)};
