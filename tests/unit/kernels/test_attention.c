/* The device's KV cache and attention, against double precision. Pages start full of NaNs. */
#include <math.h>
#include <string.h>

#include "kernels/blocks.h"
#include "tests/unit/kernels/harness.h"

typedef struct {
    uint32_t heads, group, key_size, value_size, position, tokens, window;
} Shape;

typedef struct {
    Shape shape;
    KvCache cache;
    Buffer keys, values, queries;
} Scene;

static KvCache empty_cache(Device *device, KvType type, Shape shape) {
    size_t count = divide_up(shape.position + shape.tokens, KV_PAGE_TOKENS);
    DeviceMemory **pages = guarded(count * sizeof *pages);
    KvCache cache = {type, shape.heads, shape.key_size, shape.value_size, pages};
    for (size_t i = 0; i < count; i++)
        pages[i] = guarded(device->ops->kv_page_bytes(&cache));
    return cache;
}

static void store(Device *device, const Scene *scene, uint32_t first, uint32_t count) {
    device->ops->kv_store(device, &scene->cache, first, buffer_rows(scene->keys, first, count),
                          buffer_rows(scene->values, first, count));
}

static Scene random_scene(Device *device, KvType type, Shape shape) {
    size_t context = shape.position + shape.tokens;
    Scene scene = {shape, empty_cache(device, type, shape),
                   random_buffer(context, shape.heads * shape.key_size),
                   random_buffer(context, shape.heads * shape.value_size),
                   random_buffer(shape.tokens, shape.heads * shape.group * shape.key_size)};
    store(device, &scene, 0, shape.position);
    store(device, &scene, shape.position, shape.tokens);
    return scene;
}

static float score_scale(Shape shape) {
    return 8 / sqrtf((float)shape.key_size);
}

static Buffer attend(Device *device, const Scene *scene) {
    Shape shape = scene->shape;
    Buffer out = random_buffer(shape.tokens, shape.heads * shape.group * shape.value_size);
    device->ops->attend(device, out, scene->queries, &scene->cache,
                        (AttentionSpan){shape.position, shape.window, score_scale(shape)});
    assert_gaps_untouched(out);
    return out;
}

static double as_stored(const Scene *scene, float value) {
    return scene->cache.type == KV_F32 ? value : float_from_half(half_from_float(value));
}

static void expected_head(const Scene *scene, size_t token, size_t head, float *out) {
    Shape shape = scene->shape;
    const float *query = row_of(scene->queries, token) + head * shape.key_size;
    size_t end = shape.position + token + 1, kv_head = head / shape.group;
    double total = 0, sums[MAX_HEAD_SIZE] = {0};
    for (size_t t = shape.window && end > shape.window ? end - shape.window : 0; t < end; t++) {
        double score = 0;
        for (size_t i = 0; i < shape.key_size; i++)
            score += query[i] * as_stored(scene, row_of(scene->keys, t)[kv_head * shape.key_size + i]);
        double weight = exp(score * score_scale(shape));
        total += weight;
        for (size_t i = 0; i < shape.value_size; i++)
            sums[i] += weight * as_stored(scene, row_of(scene->values, t)[kv_head * shape.value_size + i]);
    }
    for (size_t i = 0; i < shape.value_size; i++)
        out[i] = (float)(sums[i] / total);
}

static const Shape SHAPES[] = {
    {1, 1, 1, 1, 0, 1, 0},      /* the least */
    {2, 3, 24, 17, 0, 70, 0},   /* a prompt that crosses a page; tiles split a token's heads */
    {2, 8, 128, 128, 63, 2, 0}, /* whole register blocks */
    {2, 2, 16, 80, 1100, 1, 0}, /* decoding, split along the context */
    {1, 7, 10, 6, 570, 13, 0},  /* the same for several tokens */
    {1, 1, 8, 8, 100, 150, 5},  /* some rows of a tile see nothing of a page */
    {1, 2, 8, 8, 900, 30, 600}, /* a window, split */
    {1, 1, 8, 8, 64, 3, 1},     /* only itself */
    {1, 19, MAX_HEAD_SIZE, MAX_HEAD_SIZE, 5, 1, 0},
};

static void attention_matches_double_precision(CpuLevel level) {
    Device *device = open_device(level, 1), *crowded = open_device(level, 5);
    for (KvType type = KV_F32; type <= KV_F16; type++) {
        for (size_t i = 0; i < COUNT_OF(SHAPES); i++) {
            Shape shape = SHAPES[i];
            Scene scene = random_scene(crowded, type, shape);
            /* Pages before the window may have been given back. */
            for (size_t page = 0;
                 shape.window && (page + 1) * KV_PAGE_TOKENS + shape.window <= shape.position + 1; page++)
                ((DeviceMemory **)scene.cache.pages)[page] = NULL;
            Buffer out = attend(device, &scene), again = attend(crowded, &scene);
            float *expected = random_floats(out.columns);
            for (size_t token = 0; token < shape.tokens; token++) {
                for (size_t head = 0; head < shape.heads * shape.group; head++)
                    expected_head(&scene, token, head, expected + head * shape.value_size);
                assert_close(row_of(out, token), expected, out.columns, ROUNDING_TOLERANCE);
                assert_memory_equal(row_of(out, token), row_of(again, token), out.columns * sizeof(float));
            }
        }
    }
}

static void export_has_the_stated_layout_and_imports(CpuLevel level) {
    Device *device = open_device(level, 2);
    Shape shape = {2, 2, 6, 5, 66, 3, 0};
    size_t tokens = shape.position + shape.tokens;
    for (KvType type = KV_F32; type <= KV_F16; type++) {
        Scene scene = random_scene(device, type, shape);
        void *exported = guarded(tokens * kv_token_bytes(&scene.cache));
        device->ops->kv_export(device, &scene.cache, tokens, exported);
        size_t keys = scene.keys.columns, width = keys + scene.values.columns;
        for (size_t i = 0; i < tokens * width; i++) {
            size_t at = i % width;
            float original =
                at < keys ? row_of(scene.keys, i / width)[at] : row_of(scene.values, i / width)[at - keys];
            float found =
                type == KV_F32 ? ((float *)exported)[i] : float_from_half(((uint16_t *)exported)[i]);
            assert_true(found == as_stored(&scene, original));
        }
        Buffer before = attend(device, &scene);
        scene.cache = empty_cache(device, type, shape);
        device->ops->kv_import(device, &scene.cache, tokens, exported);
        assert_memory_equal(row_of(attend(device, &scene), 2), row_of(before, 2),
                            before.columns * sizeof(float));
    }
}

static void damage_reaches_the_output(CpuLevel level) {
    static const float damages[] = {NAN, INFINITY, -INFINITY};
    Device *device = open_device(level, 1);
    for (size_t i = 0; i < 3 * COUNT_OF(damages); i++) {
        Scene scene = random_scene(device, KV_F16, (Shape){1, 1, 4, 4, 600, 1, 0});
        float *places[] = {row_of(scene.queries, 0), row_of(scene.keys, 70), row_of(scene.values, 70)};
        *places[i % 3] = damages[i / 3];
        store(device, &scene, 70, 1);
        assert_false(isfinite(*row_of(attend(device, &scene), 0)));
    }
}

int main(void) {
    static const LevelTest tests[] = {
        LEVEL_TEST(attention_matches_double_precision),
        LEVEL_TEST(export_has_the_stated_layout_and_imports),
        LEVEL_TEST(damage_reaches_the_output),
    };
    return run_at_each_level(tests, COUNT_OF(tests), CPU_REFERENCE);
}
