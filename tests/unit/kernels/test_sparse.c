/* The sparse operations against plain double precision. Pages start full of NaNs. */
#include <math.h>
#include <string.h>

#include "kernels/sparse.h"
#include "tests/unit/kernels/harness.h"

/* A cache, and in `keys` and `values` what it was given. */
typedef struct {
    KvCache cache;
    Buffer keys, values;
} KeyStore;

static KeyStore random_store(Device *device, KvCache cache, size_t entries) {
    size_t count = divide_up(entries, KV_PAGE_TOKENS);
    DeviceMemory **pages = guarded(count * sizeof *pages);
    for (size_t i = 0; i < count; i++)
        pages[i] = guarded(device->ops->kv_page_bytes(&cache));
    cache.pages = pages;
    KeyStore store = {cache, random_buffer(entries, cache.heads * cache.key_size), {0}};
    store.values = cache.latent ? store.keys : random_buffer(entries, cache.heads * cache.value_size);
    device->ops->kv_store(device, &cache, 0, store.keys, store.values);
    return store;
}

/* ---- choose ---- */

/* Small whole numbers make every score exact, and ties common. */
static void make_whole(Buffer buffer) {
    for (size_t row = 0; row < buffer.rows; row++)
        for (size_t i = 0; i < buffer.columns; i++)
            row_of(buffer, row)[i] = roundf(2 * row_of(buffer, row)[i]);
}

typedef struct {
    uint32_t heads, size, position, tokens, ratio, count;
    bool weighted, by_head;
    uint32_t block, candidates, candidate_block;
} ChoiceShape;

static void check_choice(const float *chosen, const double *scores, size_t visible, size_t count) {
    size_t found = 0;
    for (size_t entry = 0; entry < visible; entry++) {
        size_t better = 0;
        for (size_t other = 0; other < visible && better < count; other++)
            better += scores[other] > scores[entry] || (scores[other] == scores[entry] && other < entry);
        if (better < count)
            assert_true(chosen[found++] == (float)entry);
    }
    assert_int_equal(found, count);
}

/* Each token's candidates are spread evenly, from a start of its own. */
static Buffer spread_candidates(ChoiceShape shape) {
    Buffer candidates = random_buffer(shape.tokens, shape.candidates);
    for (size_t token = 0; token < shape.tokens; token++) {
        size_t newest = visible_entries(shape.position + token, shape.ratio) - 1;
        size_t step = newest / shape.candidate_block / shape.candidates;
        for (size_t i = 0; step > 0 && i < shape.candidates; i++) {
            size_t block = i * step + token % step;
            row_of(candidates, token)[i] = (float)block;
        }
    }
    return candidates;
}

static bool competes(const KeyScoring *scoring, size_t token, size_t visible, size_t entry) {
    if (!scoring->candidates.memory)
        return true;
    size_t newest = (visible - 1) / scoring->candidate_block, block = entry / scoring->candidate_block;
    bool found = newest <= scoring->candidates.columns || block == newest;
    for (size_t i = 0; i < scoring->candidates.columns; i++)
        found |= row_of(scoring->candidates, token)[i] == (float)block;
    return found;
}

static double expected_score(const KeyScoring *scoring, const float *key, size_t token, size_t choice) {
    size_t size = scoring->keys->key_size;
    const float *queries = row_of(scoring->queries, token);
    if (scoring->by_head)
        return dot(queries + choice * size, key, size);
    double score = 0;
    for (size_t head = 0; head < scoring->queries.columns / size; head++)
        score += (scoring->weights.memory ? row_of(scoring->weights, token)[head] : 1) *
                 fmax(0, dot(queries + head * size, key, size));
    return score;
}

static void check_choosing(Device *device, KvType type, ChoiceShape shape) {
    size_t entries = (shape.position + shape.tokens) / shape.ratio;
    size_t choices = shape.by_head ? shape.heads : 1, block = max_u64(shape.block, 1);
    KeyStore store = random_store(device, (KvCache){type, 1, shape.size, .latent = true}, entries);
    KeyScoring scoring = {.keys = &store.cache,
                          .position = shape.position,
                          .ratio = shape.ratio,
                          .queries = random_buffer(shape.tokens, shape.heads * shape.size),
                          .weights = shape.weighted ? random_buffer(shape.tokens, shape.heads) : (Buffer){0},
                          .block = shape.block,
                          .by_head = shape.by_head,
                          .candidates = shape.candidates ? spread_candidates(shape) : (Buffer){0},
                          .candidate_block = shape.candidate_block};
    Buffer chosen = random_buffer(shape.tokens, choices * shape.count);
    make_whole(store.keys), make_whole(scoring.queries), make_whole(scoring.weights);
    device->ops->kv_store(device, &store.cache, 0, store.keys, store.keys);
    device->ops->sparse->choose(device, chosen, &scoring);
    assert_gaps_untouched(chosen);
    double *scores = guarded(entries * sizeof *scores);
    for (size_t i = 0; i < shape.tokens * choices; i++) {
        size_t token = i / choices, choice = i % choices;
        size_t visible = visible_entries(shape.position + token, shape.ratio);
        for (size_t entry = 0; entry < visible; entry++) {
            double score = expected_score(&scoring, row_of(store.keys, entry), token, choice);
            score = competes(&scoring, token, visible, entry) ? score : -INFINITY;
            scores[entry / block] = entry % block ? fmax(scores[entry / block], score) : score;
        }
        size_t range = shape.block ? (visible - 1) / block : visible;
        if (range > shape.count)
            check_choice(row_of(chosen, token) + choice * shape.count, scores, range, shape.count);
    }
}

static void chooses_the_best_entries_with_ties_to_the_lower(CpuLevel level) {
    static const ChoiceShape shapes[] = {
        {3, 7, 0, 90, 4, 5, .weighted = true},
        {70, 32, 60, 9, 1, 17, .weighted = true},
        {2, 16, 2100, 1, 1, 1, .weighted = false},
        {4, 16, 6500, 3, 4, 700,
         .weighted = true}, /* cut into parts, which have fewer entries than are chosen */
        {3, 7, 4, 170, 2, 4, .weighted = true, .block = 3},
        {4, 16, 2300, 2, 1, 5, .by_head = true, .block = 100}, /* in parts, and across pages */
        {2, 16, 0, 40, 1, 2, .by_head = true, .block = 4},
        {3, 7, 0, 90, 1, 9, .weighted = true, .candidates = 3, .candidate_block = 3},
        {3, 7, 2300, 2, 1, 30, .weighted = true, .candidates = 50, .candidate_block = 8}, /* in parts */
    };
    Device *device = open_device(level, 3);
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        for (KvType type = KV_F32; type <= KV_F16; type++)
            check_choosing(device, type, shapes[i]);
}

static void damage_reaches_a_choice_of_blocks_and_a_choice_among_them(CpuLevel level) {
    Device *device = open_device(level, 2);
    KeyStore store = random_store(device, (KvCache){KV_F32, 1, 16, 16, .latent = true}, 100);
    Buffer queries = random_buffer(2, 32), blocks = random_buffer(2, 4), chosen = random_buffer(2, 8);
    row_of(queries, 0)[1] = NAN;
    device->ops->sparse->choose(device, blocks, &(KeyScoring){&store.cache, 98, 1, queries, .block = 4});
    row_of(queries, 0)[1] = 1;
    device->ops->sparse->choose(
        device, chosen,
        &(KeyScoring){&store.cache, 98, 1, queries, .candidates = blocks, .candidate_block = 4});
    assert_true(isnan(row_of(blocks, 0)[0]) && isnan(row_of(chosen, 0)[0]) && isfinite(row_of(chosen, 1)[0]));
}

static void a_damaged_score_spoils_the_attention(CpuLevel level) {
    Device *device = open_device(level, 2);
    KeyStore store = random_store(device, (KvCache){KV_F32, 1, 16, 16, .latent = true}, 100);
    Buffer queries = random_buffer(2, 32), weights = random_buffer(2, 2), chosen = random_buffer(2, 8);
    row_of(weights, 0)[1] = NAN;
    device->ops->sparse->choose(device, chosen,
                                &(KeyScoring){&store.cache, 98, 1, queries, .weights = weights});
    device->ops->sparse->attend(
        device, queries, queries,
        &(SparseSpan){98, 1, .sets = {{&store.cache, 1, .chosen = chosen, .block = 1}}, .set_count = 1});
    for (size_t i = 0; i < queries.columns; i++)
        assert_true(isnan(row_of(queries, 0)[i]) && isfinite(row_of(queries, 1)[i]));
}

/* ---- attend ---- */

typedef struct {
    KvCache cache;
    uint32_t group, position, tokens, window, ratio, count, block; /* a window makes it two sets */
    bool by_head;                                                  /* and then the newest block is kept too */
} SparseShape;

/* Each token chooses blocks that are spread evenly, from a start of its own. */
static Buffer spread_choices(SparseShape shape) {
    Buffer chosen = random_buffer(shape.tokens, (shape.by_head ? shape.cache.heads : 1) * shape.count);
    for (size_t token = 0; token < shape.tokens; token++) {
        size_t visible = visible_entries(shape.position + token, shape.ratio);
        size_t step = (shape.by_head ? visible - 1 : visible) / shape.block / shape.count;
        for (size_t i = 0; step > 0 && i < chosen.columns; i++) {
            size_t block = i % shape.count * step + (token + i / shape.count) % step;
            row_of(chosen, token)[i] = (float)block;
        }
    }
    return buffer_columns(chosen, 0, shape.count);
}

static bool sees(const KeySet *set, size_t token, size_t head, size_t visible, size_t entry) {
    if (!set->chosen.memory)
        return !set->window || entry + set->window >= visible;
    size_t blocks = (set->keeps_newest_block ? visible - 1 : visible) / set->block,
           block = entry / set->block;
    size_t start = set->by_head ? head * set->chosen.columns : 0;
    bool seen = blocks <= set->chosen.columns || block == blocks;
    for (size_t i = 0; i < set->chosen.columns; i++)
        seen |= row_of(set->chosen, token)[start + i] == (float)block;
    return seen;
}

static void expect_head(float *out, const float *query, const SparseSpan *span, const KeyStore *stores,
                        size_t token, size_t head, double sum) {
    const KvCache *cache = &stores->cache;
    double sums[MAX_HEAD_SIZE] = {0};
    for (size_t s = 0; s < span->set_count; s++) {
        size_t visible = visible_entries(span->position + token, span->sets[s].ratio);
        for (size_t entry = 0; entry < visible; entry++) {
            if (!sees(&span->sets[s], token, head, visible, entry))
                continue;
            const float *key = row_of(stores[s].keys, entry) + head * cache->key_size;
            const float *value =
                cache->latent ? key : row_of(stores[s].values, entry) + head * cache->value_size;
            double weight = exp(span->scale * dot(query, key, cache->key_size));
            sum += weight;
            for (size_t i = 0; i < cache->value_size; i++)
                sums[i] += weight * value[i];
        }
    }
    for (size_t i = 0; i < cache->value_size; i++)
        out[i] = (float)(sums[i] / sum);
}

static void check_attention(Device *device, Device *other, SparseShape shape, double tolerance) {
    const KvCache *cache = &shape.cache;
    size_t heads = cache->heads * shape.group, context = shape.position + shape.tokens;
    KeyStore stores[] = {random_store(device, *cache, context), random_store(device, *cache, context)};
    SparseSpan span = {shape.position, 8 / sqrtf((float)cache->key_size), .set_count = 0};
    if (shape.window) {
        span.sinks = random_buffer(1, heads);
        span.sets[span.set_count++] = (KeySet){&stores[0].cache, 1, .window = shape.window};
    }
    span.sets[span.set_count] = (KeySet){&stores[span.set_count].cache,
                                         shape.ratio,
                                         0,
                                         shape.count ? spread_choices(shape) : (Buffer){0},
                                         .block = shape.block,
                                         .keeps_newest_block = shape.by_head,
                                         .by_head = shape.by_head};
    span.set_count++;
    Buffer queries = random_buffer(shape.tokens, heads * cache->key_size);
    Buffer out = random_buffer(shape.tokens, heads * cache->value_size);
    device->ops->sparse->attend(device, out, queries, &span);
    assert_gaps_untouched(out);
    for (size_t i = 0; i < shape.tokens * heads; i++) {
        size_t token = i / heads, head = i % heads;
        float expected[MAX_HEAD_SIZE];
        expect_head(expected, row_of(queries, token) + head * cache->key_size, &span, stores, token,
                    head / shape.group, shape.window ? exp((double)row_of(span.sinks, 0)[head]) : 0);
        assert_close(row_of(out, token) + head * cache->value_size, expected, cache->value_size, tolerance);
    }
    /* The same again, in place if it can be, and with the pages before the window gone. */
    if (shape.window && shape.position >= shape.window + KV_PAGE_TOKENS) {
        span.sets[0].dropped = KV_PAGE_TOKENS;
        stores[0].cache.pages++;
    }
    Buffer again = cache->key_size == cache->value_size ? queries : random_buffer(out.rows, out.columns);
    other->ops->sparse->attend(other, again, queries, &span);
    assert_same_rows(out, again);
}

static void attends_to_windows_prefixes_and_choices(CpuLevel level) {
    static const SparseShape shapes[] = {
        {{KV_F32, 1, 96, 96, .latent = true, .scattered = true}, 6, 0, 40, 13, 4, 5, 1, false},
        {{KV_F32, 1, 37, 21, .latent = true, .scattered = true}, 3, 140, 9, 70, 16, 0, 1, false},
        {{KV_F32, 1, 576, 512, .latent = true, .scattered = true},
         20,
         900,
         1,
         0,
         1,
         520,
         1,
         false}, /* two tiles, two parts */
        {{KV_F32, 2, 32, 24, .latent = false}, 3, 10, 30, 0, 1, 4, 4, false},
        {{KV_F32, 2, 64, 64, .scattered = true}, 2, 300, 2, 0, 1, 20, 4, false},
        {{KV_F32, 3, 32, 32, .scattered = true}, 2, 5, 50, 0, 1, 2, 4, true},
    };
    static const double tolerances[KV_TYPE_COUNT] = {[KV_F32] = 2e-5, [KV_F16] = 3e-3, [KV_Q8_0] = 4e-2};
    Device *device = open_device(level, 1), *other = open_device(level, 3);
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        SparseShape shape = shapes[i];
        for (; shape.cache.type <= KV_Q8_0; shape.cache.type++)
            if (!kv_unmet_need(shape.cache.type, shape.cache.key_size) &&
                !kv_unmet_need(shape.cache.type, shape.cache.value_size))
                check_attention(device, other, shape, tolerances[shape.cache.type]);
    }
}

static void with_every_entry_it_is_ordinary_attention_in_every_type(CpuLevel level) {
    Device *device = open_device(level, 2);
    for (KvType type = 0; type < KV_TYPE_COUNT; type++) {
        KeyStore store = random_store(device, (KvCache){type, 2, 64, 32, .latent = false}, 150);
        Buffer queries = random_buffer(3, 4 * 64), out = random_buffer(3, 4 * 32),
               dense = random_buffer(3, 4 * 32);
        device->ops->attend(device, dense, queries, &store.cache, (AttentionSpan){147, .scale = 1});
        device->ops->sparse->attend(
            device, out, queries,
            &(SparseSpan){147, 1, .sets = {{&store.cache, .ratio = 1}}, .set_count = 1});
        for (size_t row = 0; row < out.rows; row++)
            assert_close(row_of(out, row), row_of(dense, row), out.columns, 1e-5);
    }
}

/* ---- pool and the streams ---- */

static float expected_entry(const Pooling *all, size_t size, size_t entry, size_t column) {
    size_t start = entry * all->ratio, own = all->values.columns - size;
    double sum = 0, value = 0;
    for (size_t token = own && entry ? start - all->ratio : start; token < start + all->ratio; token++) {
        size_t at = column + (token >= start ? own : 0);
        double gate = all->gates.memory ? row_of(all->gates, token)[at] : 0;
        if (all->gates.memory && all->bias.memory)
            gate += row_of(all->bias, token % all->ratio)[at];
        sum += exp(gate);
        value += exp(gate) * row_of(all->values, token)[at];
    }
    return (float)(value / sum);
}

static void check_pooling(Device *device, uint32_t ratio, size_t halves, bool gated, size_t chunk) {
    enum { SIZE = 70, TOKENS = 43 };
    size_t width = halves * SIZE;
    Pooling all = {0, ratio, random_buffer(TOKENS, width), .bias = random_buffer(ratio, width)};
    all.gates = gated ? random_buffer(TOKENS, width) : (Buffer){0};
    if (ratio == 2)
        all.bias = (Buffer){0};
    Buffer entries = random_buffer(TOKENS / ratio + 1, SIZE);
    Buffer states[] = {random_buffer(POOLING_ROWS, width), random_buffer(POOLING_ROWS, width)};
    for (size_t at = 0; at < TOKENS; at += chunk) {
        size_t count = min_u64(chunk, TOKENS - at);
        Pooling part = {at,
                        ratio,
                        buffer_rows(all.values, at, count),
                        gated ? buffer_rows(all.gates, at, count) : all.gates,
                        all.bias,
                        states[at / chunk % 2],
                        states[1 - at / chunk % 2]};
        device->ops->sparse->pool(device, buffer_rows(entries, at / ratio, (at + count) / ratio - at / ratio),
                                  &part);
    }
    assert_gaps_untouched(entries);
    for (size_t entry = 0; entry < TOKENS / ratio; entry++) {
        float expected[SIZE];
        for (size_t i = 0; i < SIZE; i++)
            expected[i] = expected_entry(&all, SIZE, entry, i);
        assert_close(row_of(entries, entry), expected, SIZE, 1e-5);
    }
}

static void pools_alike_however_the_tokens_come(CpuLevel level) {
    Device *device = open_device(level, 2);
    for (size_t chunk = 1; chunk <= 49; chunk *= 7) {
        check_pooling(device, 4, 2, true, chunk);
        check_pooling(device, 16, 1, true, chunk);
        check_pooling(device, 3, 1, false, chunk);
        check_pooling(device, 2, 1, true, chunk); /* with no bias */
    }
}

static void mixes_streams_in_place(CpuLevel level) {
    enum { TOKENS = 3, STREAMS = 3, WIDTH = 530 };
    Device *device = open_device(level, 2);
    Buffer streams = random_buffer(TOKENS, STREAMS * WIDTH), before = random_buffer(TOKENS, STREAMS * WIDTH);
    Buffer weights = random_buffer(TOKENS, STREAMS * STREAMS), single = random_buffer(TOKENS, WIDTH);
    device->ops->copy(device, before, streams);
    device->ops->sparse->mix_streams(device, streams, streams, weights, WIDTH, false);
    device->ops->sparse->mix_streams(device, streams, single, (Buffer){0}, WIDTH, true);
    assert_gaps_untouched(streams);
    for (size_t token = 0; token < TOKENS; token++) {
        float expected[STREAMS * WIDTH];
        for (size_t i = 0; i < COUNT_OF(expected); i++) {
            expected[i] = row_of(single, token)[i % WIDTH];
            for (size_t j = 0; j < STREAMS; j++)
                expected[i] += row_of(weights, token)[j * STREAMS + i / WIDTH] *
                               row_of(before, token)[j * WIDTH + i % WIDTH];
        }
        assert_close(row_of(streams, token), expected, COUNT_OF(expected), 1e-5);
    }
}

/* Balancing only scales rows and columns, so it keeps the ratio of any 2 x 2 block's diagonals. */
static void weighs_streams_with_a_doubly_stochastic_mix(CpuLevel level) {
    enum { N = 4, MIXING = 2 * N, COLUMNS = MIXING + N * N };
    Device *device = open_device(level, 2);
    Buffer logits = random_buffer(1, COLUMNS);
    StreamWeighing weighing = {N, 30, 1e-7f, random_buffer(1, 3), random_buffer(1, COLUMNS)};
    float x[COLUMNS], *weights = row_of(logits, 0);
    for (size_t i = 0; i < COLUMNS; i++)
        x[i] = weights[i] * row_of(weighing.scales, 0)[min_u64(i / N, 2)] + row_of(weighing.bases, 0)[i];
    device->ops->sparse->weigh_streams(device, logits, &weighing);
    const float *mix = weights + MIXING, *scores = x + MIXING;
    for (size_t i = 0; i < N; i++) {
        assert_float_equal(weights[i], 1 / (1 + expf(-x[i])), 1e-5f);
        assert_float_equal(weights[N + i], 2 / (1 + expf(-x[N + i])), 1e-5f);
        assert_float_equal(mix[i * N] + mix[i * N + 1] + mix[i * N + 2] + mix[i * N + 3], 1, 1e-4f);
        assert_float_equal(mix[i] + mix[N + i] + mix[2 * N + i] + mix[3 * N + i], 1, 1e-4f);
        assert_float_equal(logf(mix[0] * mix[3 * N + i] / mix[i] / mix[3 * N]),
                           scores[0] + scores[3 * N + i] - scores[i] - scores[3 * N], 1e-4f);
    }
}

static void centres_rows(CpuLevel level) {
    Device *device = open_device(level, 2);
    Buffer x = random_buffer(2, 3);
    device->ops->upload(device, x, (float[]){1, 2, 6, -4, 0, 1});
    device->ops->sparse->centre(device, x);
    assert_close(row_of(x, 0), ((float[]){-2, -1, 3}), 3, 1e-6);
    assert_close(row_of(x, 1), ((float[]){-3, 1, 2}), 3, 1e-6);
}

int main(void) {
    static const LevelTest tests[] = {
        LEVEL_TEST(chooses_the_best_entries_with_ties_to_the_lower),
        LEVEL_TEST(damage_reaches_a_choice_of_blocks_and_a_choice_among_them),
        LEVEL_TEST(a_damaged_score_spoils_the_attention),
        LEVEL_TEST(attends_to_windows_prefixes_and_choices),
        LEVEL_TEST(with_every_entry_it_is_ordinary_attention_in_every_type),
        LEVEL_TEST(pools_alike_however_the_tokens_come),
        LEVEL_TEST(mixes_streams_in_place),
        LEVEL_TEST(weighs_streams_with_a_doubly_stochastic_mix),
        LEVEL_TEST(centres_rows),
    };
    return run_at_each_level(tests, COUNT_OF(tests), CPU_REFERENCE);
}
