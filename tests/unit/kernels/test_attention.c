/* The device's KV cache and attention, against double precision. Pages start full of NaNs. */
#include <math.h>
#include <string.h>

#include "kernels/cpu/attention.h"
#include "kernels/types/blocks.h"
#include "tests/unit/kernels/harness.h"

typedef struct {
    uint32_t heads, group, key_size, value_size, position, tokens, window;
} AttentionShape;

typedef struct {
    AttentionShape shape;
    KvCache cache;
    Buffer keys, values, queries, sinks;
    RelativeBias relative;
} AttentionTest;

static KvCache empty_cache(Device *device, KvType type, AttentionShape shape) {
    size_t count = divide_up(shape.position + shape.tokens, KV_PAGE_TOKENS);
    DeviceMemory **pages = guarded(count * sizeof *pages);
    KvCache cache = {type, shape.heads, shape.key_size, shape.value_size, .pages = pages};
    for (size_t i = 0; i < count; i++)
        pages[i] = guarded(device->ops->kv_page_bytes(&cache));
    return cache;
}

static void store(Device *device, const AttentionTest *scene, uint32_t first, uint32_t count) {
    device->ops->kv_store(device, &scene->cache, first, buffer_rows(scene->keys, first, count),
                          buffer_rows(scene->values, first, count));
}

static AttentionTest random_scene(Device *device, KvType type, AttentionShape shape) {
    size_t context = shape.position + shape.tokens;
    AttentionTest scene = {
        shape, empty_cache(device, type, shape), random_buffer(context, shape.heads * shape.key_size),
        random_buffer(context, shape.heads * shape.value_size),
        .queries = random_buffer(shape.tokens, shape.heads * shape.group * shape.key_size)};
    store(device, &scene, 0, shape.position);
    store(device, &scene, shape.position, shape.tokens);
    return scene;
}

static float score_scale(AttentionShape shape) {
    return 8 / sqrtf((float)shape.key_size);
}

static Buffer attend(Device *device, const AttentionTest *scene) {
    AttentionShape shape = scene->shape;
    Buffer out = random_buffer(shape.tokens, shape.heads * shape.group * shape.value_size);
    device->ops->attend(
        device, out, scene->queries, &scene->cache,
        (AttentionSpan){shape.position, shape.window, score_scale(shape), scene->sinks, scene->relative});
    assert_gaps_untouched(out);
    return out;
}

/* Element (i, j) of the rotation, as docs/reference/file-formats.md defines it. */
static double rotation(const uint32_t *signs, size_t size, size_t i, size_t j) {
    return ((__builtin_parityll(i & j) ^ signs[j / 32] >> (j % 32)) & 1 ? -1 : 1) / sqrt((double)size);
}

/* Reads an exported row, and returns its end. */
static const uint8_t *decode_row(float *out, const uint8_t *row, int bits, size_t size,
                                 const uint32_t *signs) {
    const uint8_t *codes = row + 2 * kv_scale_count(bits, size);
    memset(out, 0, size * sizeof *out);
    for (size_t i = 0; i < size; i++) {
        uint32_t code = 0;
        for (size_t bit = i * bits; bit < (i + 1) * bits; bit++)
            code |= (uint32_t)(codes[bit / 8] >> (bit % 8) & 1) << (bit - i * bits);
        if (bits == 8) {
            out[i] = float_from_half(load_u16(row + i / KV_RUN * 2)) * (float)(int8_t)code;
            continue;
        }
        float value = float_from_half(load_u16(row)) * kv_levels(bits)[code];
        for (size_t j = 0; j < size; j++)
            out[j] += (float)(value * rotation(signs, size, i, j));
    }
    return codes + size * bits / 8;
}

static uint8_t *export_all(Device *device, const AttentionTest *scene) {
    uint8_t *exported = guarded(scene->keys.rows * kv_token_bytes(&scene->cache));
    device->ops->kv_export(device, &scene->cache, 0, scene->keys.rows, exported);
    return exported;
}

/* Replaces the originals by what the cache holds, which must be about as near to them as its bits allow. */
static void adopt_stored(Device *device, const AttentionTest *scene) {
    static const double most_error[] = {[2] = 0.16, [3] = 0.045, [4] = 0.013, [8] = 4e-5};
    const uint8_t *row = export_all(device, scene);
    double errors[2] = {0}, squares[2] = {0};
    const int bits[] = {kv_key_bits(scene->cache.type), kv_value_bits(scene->cache.type)};
    for (size_t i = 0; i < 2 * (size_t)scene->keys.rows; i++) {
        size_t side = i % 2, size = side ? scene->shape.value_size : scene->shape.key_size;
        float *original = row_of(side ? scene->values : scene->keys, i / 2), stored[MAX_HEAD_SIZE];
        for (size_t head = 0; head < scene->shape.heads; head++, original += size) {
            row = decode_row(stored, row, bits[side], size, side ? kv_value_signs : kv_key_signs);
            for (size_t j = 0; j < size; j++) {
                errors[side] += pow((double)stored[j] - original[j], 2);
                squares[side] += pow(original[j], 2);
                original[j] = stored[j];
            }
        }
    }
    for (int side = 0; side < 2; side++)
        assert_true(errors[side] < most_error[bits[side]] * squares[side]);
}

static double as_stored(const AttentionTest *scene, float value) {
    return scene->cache.type == KV_F16 ? float_from_half(half_from_float(value)) : value;
}

static double expected_bias(const AttentionTest *scene, size_t token, size_t head, size_t distance) {
    Buffer table = scene->relative.table;
    double bias = 0;
    for (size_t i = 0; i < table.rows && distance < table.columns; i++)
        bias += (double)row_of(scene->relative.features, token)[head * table.rows + i] *
                row_of(table, i)[table.columns - 1 - distance];
    return bias;
}

static void expected_head(const AttentionTest *scene, size_t token, size_t head, float *out) {
    AttentionShape shape = scene->shape;
    const float *query = row_of(scene->queries, token) + head * shape.key_size;
    size_t end = shape.position + token + 1, kv_head = head / shape.group;
    double total =
               scene->sinks.memory ? exp((double)row_of(scene->sinks, token % scene->sinks.rows)[head]) : 0,
           sums[MAX_HEAD_SIZE] = {0};
    for (size_t t = shape.window && end > shape.window ? end - shape.window : 0; t < end; t++) {
        double score = 0;
        for (size_t i = 0; i < shape.key_size; i++)
            score += query[i] * as_stored(scene, row_of(scene->keys, t)[kv_head * shape.key_size + i]);
        double weight = exp(score * score_scale(shape) + expected_bias(scene, token, head, end - 1 - t));
        total += weight;
        for (size_t i = 0; i < shape.value_size; i++)
            sums[i] += weight * as_stored(scene, row_of(scene->values, t)[kv_head * shape.value_size + i]);
    }
    for (size_t i = 0; i < shape.value_size; i++)
        out[i] = (float)(sums[i] / total);
}

static const AttentionShape SHAPES[] = {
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

static const AttentionShape QUANTISED_SHAPES[] = {
    {2, 3, 32, 64, 0, 70, 0},                               /* a prompt that crosses a page */
    {1, 8, 128, 128, 63, 2, 0},                             /* keys and values both take several slices */
    {2, 2, 64, 32, 600, 1, 0},                              /* decoding, split along the context */
    {1, 1, 32, 128, 100, 50, 5},                            /* some rows see nothing of a slice */
    {1, 2, 512, 256, 9, 9, 0},   {1, 2, 96, 608, 60, 9, 0}, /* for q8_0 alone */
};

static void check_scene(Device *device, Device *crowded, const AttentionTest *scene) {
    AttentionShape shape = scene->shape;
    Buffer out = attend(device, scene), again = attend(crowded, scene);
    float *expected = random_floats(out.columns);
    for (size_t token = 0; token < shape.tokens; token++) {
        for (size_t head = 0; head < shape.heads * shape.group; head++)
            expected_head(scene, token, head, expected + head * shape.value_size);
        assert_close(row_of(out, token), expected, out.columns, ROUNDING_TOLERANCE);
        assert_memory_equal(row_of(out, token), row_of(again, token), out.columns * sizeof(float));
    }
}

static void check_attention(Device *device, Device *crowded, KvType type, AttentionShape shape) {
    AttentionTest scene = random_scene(crowded, type, shape);
    if (kv_is_quantised(type))
        adopt_stored(device, &scene);
    /* Pages before the window may have been given back. */
    for (size_t page = 0; shape.window && (page + 1) * KV_PAGE_TOKENS + shape.window <= shape.position + 1;
         page++)
        ((DeviceMemory **)scene.cache.pages)[page] = NULL;
    check_scene(device, crowded, &scene);
}

static void attention_matches_double_precision(CpuLevel level) {
    Device *device = open_device(level, 1), *crowded = open_device(level, 5);
    for (KvType type = KV_F32; type <= KV_F16; type++)
        for (size_t i = 0; i < COUNT_OF(SHAPES); i++)
            check_attention(device, crowded, type, SHAPES[i]);
}

static void quantised_attention_matches_its_exported_rows(CpuLevel level) {
    Device *device = open_device(level, 1), *crowded = open_device(level, 5);
    for (KvType type = KV_Q8_0; type < KV_TYPE_COUNT; type++)
        for (size_t i = 0; i < COUNT_OF(QUANTISED_SHAPES); i++)
            if (!kv_unmet_need(type, QUANTISED_SHAPES[i].key_size))
                check_attention(device, crowded, type, QUANTISED_SHAPES[i]);
}

static void sinks_take_a_share_of_the_softmax(CpuLevel level) {
    Device *device = open_device(level, 2);
    for (size_t i = 0; i < 4; i++) {
        AttentionTest scene = random_scene(device, KV_F32, SHAPES[i]);
        scene.sinks = random_buffer(1, SHAPES[i].heads * SHAPES[i].group);
        device->ops->scale(device, scene.sinks, 9);
        check_scene(device, device, &scene);
    }
}

static void relative_biases_and_sinks_by_token(CpuLevel level) {
    static const AttentionShape shapes[] = {
        {2, 3, 32, 32, 0, 70, 0}, {1, 2, 32, 32, 700, 3, 0}, {1, 1, 32, 32, 100, 90, 40}};
    static const uint32_t extents[] = {9, 150, 40};
    Device *device = open_device(level, 1), *crowded = open_device(level, 5);
    for (size_t i = 0; i < 2 * COUNT_OF(shapes); i++) {
        AttentionShape shape = shapes[i / 2];
        uint32_t heads = shape.heads * shape.group;
        AttentionTest scene = random_scene(device, i % 2 ? KV_Q8_0 : KV_F32, shape);
        if (kv_is_quantised(scene.cache.type))
            adopt_stored(device, &scene);
        scene.sinks = random_buffer(shape.tokens, heads);
        scene.relative =
            (RelativeBias){random_buffer(shape.tokens, heads * 5), random_buffer(5, extents[i / 2])};
        for (RowKind kind = ROWS_DECODED; kind <= ROWS_OF_PROMPT; kind++) {
            device->row_kind = kind;
            crowded->row_kind = kind;
            check_scene(device, crowded, &scene);
        }
    }
}

/* The shapes are Qwen3-30B-A3B's. */
static void one_token_gives_32_threads_a_piece_each_and_the_same_bits(CpuLevel level) {
    enum { THREADS = 32 };
    static const uint32_t positions[] = {255, 600, 2100};
    Device *device = open_device(level, 1), *crowded = open_device(level, THREADS);
    for (size_t i = 0; i < COUNT_OF(positions); i++) {
        AttentionShape shape = {4, 8, 128, 128, positions[i], 1, 0};
        AttentionTest scene = random_scene(device, i % 2 ? KV_Q8_0 : KV_F16, shape);
        Buffer alone = attend(device, &scene), shared = random_buffer(1, alone.columns);
        AttentionSpan span = {.position = shape.position, .scale = score_scale(shape)};
        AttentionJob job = attention_job(crowded, shared, scene.queries, &scene.cache, span);
        attention_run(&job, shape.position / KV_PAGE_TOKENS + 1);
        assert_true(shape.heads * job.tiles * job.parts >= THREADS);
        assert_memory_equal(row_of(alone, 0), row_of(shared, 0), alone.columns * sizeof(float));
    }
}

static void drafted_tokens_get_the_bits_that_they_would_alone(CpuLevel level) {
    static const AttentionShape shapes[] = {
        {2, 3, 32, 32, 50, 30, 0},    /* across a page's end */
        {1, 8, 32, 32, 500, 20, 0},   /* the later tokens split the context, and the earlier ones do not */
        {1, 2, 32, 32, 900, 40, 600}, /* the window's start crosses a page */
        {4, 8, 32, 512, 1030, 9, 0},  /* there is not room for all the tokens' parts at once */
    };
    Device *device = open_device(level, 3);
    device->row_kind = ROWS_DECODED;
    for (size_t i = 0; i < 2 * COUNT_OF(shapes); i++) {
        AttentionShape shape = shapes[i / 2];
        AttentionTest scene = random_scene(device, i % 2 ? KV_Q8_0 : KV_F16, shape);
        Buffer together = attend(device, &scene), alone = random_buffer(1, together.columns);
        for (uint32_t token = 0; token < shape.tokens; token++) {
            AttentionSpan span = {
                .position = shape.position + token, .window = shape.window, .scale = score_scale(shape)};
            device->ops->attend(device, alone, buffer_rows(scene.queries, token, 1), &scene.cache, span);
            assert_memory_equal(row_of(together, token), row_of(alone, 0), alone.columns * sizeof(float));
        }
    }
}

/* Against a plain cache whose values are copies, and after an export in two parts. */
static void latent_values_are_the_start_of_the_keys(CpuLevel level) {
    static const AttentionShape shapes[] = {{1, 20, 576, 512, 60, 9, 0},
                                            {1, 3, 96, 64, 700, 1, 0},
                                            {1, 2, 64, 64, 70, 9, 5},
                                            {1, 2, 27, 21, 0, 70, 0}};
    Device *device = open_device(level, 2);
    for (size_t i = 0; i < 3 * COUNT_OF(shapes); i++) {
        AttentionShape shape = shapes[i / 3];
        KvType type = (KvType)(i % 3);
        uint32_t tokens = shape.position + shape.tokens;
        if (kv_unmet_need(type, shape.key_size))
            continue;
        AttentionTest scene = random_scene(device, type, shape);
        scene.values = buffer_columns(scene.keys, 0, shape.value_size);
        store(device, &scene, 0, tokens);
        Buffer expected = attend(device, &scene);

        scene.cache = empty_cache(device, type, shape);
        scene.cache.latent = true;
        assert_int_equal(device->ops->kv_page_bytes(&scene.cache),
                         KV_PAGE_TOKENS * kv_row_bytes(kv_key_bits(type), shape.key_size));
        scene.values = (Buffer){0};
        store(device, &scene, 0, tokens);
        uint8_t *head = export_all(device, &scene),
                *tail = guarded((tokens - 3) * kv_token_bytes(&scene.cache));
        device->ops->kv_export(device, &scene.cache, 3, tokens - 3, tail);
        scene.cache.pages = empty_cache(device, type, shape).pages;
        device->ops->kv_import(device, &scene.cache, 0, 3, head);
        device->ops->kv_import(device, &scene.cache, 3, tokens - 3, tail);
        Buffer out = attend(device, &scene);
        for (size_t token = 0; token < shape.tokens; token++)
            assert_close(row_of(out, token), row_of(expected, token), out.columns, ROUNDING_TOLERANCE);
    }
}

static void quantised_rows_are_the_references_and_import(CpuLevel level) {
    Device *device = open_device(level, 2), *reference = open_device(CPU_REFERENCE, 1);
    AttentionShape shape = {2, 2, 128, 64, 66, 3, 0};
    uint32_t tokens = shape.position + shape.tokens;
    for (KvType type = KV_Q8_0; type < KV_TYPE_COUNT; type++) {
        AttentionTest scene = random_scene(device, type, shape);
        assert_int_equal(device->ops->kv_page_bytes(&scene.cache),
                         KV_PAGE_TOKENS * kv_token_bytes(&scene.cache));
        memset(row_of(scene.keys, 1), 0, scene.keys.columns * sizeof(float));
        memset(row_of(scene.values, 2), 0, scene.values.columns * sizeof(float));
        store(device, &scene, 1, 2);
        const uint8_t *exported = export_all(device, &scene);
        Buffer before = attend(device, &scene);
        assert_true(isfinite(*row_of(before, 2)));
        store(reference, &scene, 0, tokens);
        assert_memory_equal(export_all(reference, &scene), exported, tokens * kv_token_bytes(&scene.cache));
        scene.cache = empty_cache(device, type, shape);
        device->ops->kv_import(device, &scene.cache, 0, tokens, exported);
        assert_memory_equal(row_of(attend(device, &scene), 2), row_of(before, 2),
                            before.columns * sizeof(float));
    }
}

static void export_has_the_stated_layout_and_imports(CpuLevel level) {
    Device *device = open_device(level, 2);
    AttentionShape shape = {2, 2, 6, 5, 66, 3, 0};
    size_t tokens = shape.position + shape.tokens;
    for (KvType type = KV_F32; type <= KV_F16; type++) {
        AttentionTest scene = random_scene(device, type, shape);
        void *exported = guarded(tokens * kv_token_bytes(&scene.cache));
        device->ops->kv_export(device, &scene.cache, 0, tokens, exported);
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
        device->ops->kv_import(device, &scene.cache, 0, tokens, exported);
        assert_memory_equal(row_of(attend(device, &scene), 2), row_of(before, 2),
                            before.columns * sizeof(float));
    }
}

static void damage_reaches_the_output(CpuLevel level) {
    static const float damages[] = {NAN, INFINITY, -INFINITY};
    Device *device = open_device(level, 1);
    for (KvType type = KV_F16; type < KV_TYPE_COUNT; type++) {
        uint32_t size = kv_is_quantised(type) ? KV_RUN : 4;
        for (size_t i = 0; i < 3 * COUNT_OF(damages); i++) {
            AttentionTest scene = random_scene(device, type, (AttentionShape){1, 1, size, size, 600, 1, 0});
            float *places[] = {row_of(scene.queries, 0), row_of(scene.keys, 70), row_of(scene.values, 70)};
            *places[i % 3] = damages[i / 3];
            store(device, &scene, 70, 1);
            assert_false(isfinite(*row_of(attend(device, &scene), 0)));
        }
    }
}

int main(void) {
    static const LevelTest tests[] = {
        LEVEL_TEST(attention_matches_double_precision),
        LEVEL_TEST(export_has_the_stated_layout_and_imports),
        LEVEL_TEST(quantised_attention_matches_its_exported_rows),
        LEVEL_TEST(quantised_rows_are_the_references_and_import),
        LEVEL_TEST(sinks_take_a_share_of_the_softmax),
        LEVEL_TEST(relative_biases_and_sinks_by_token),
        LEVEL_TEST(one_token_gives_32_threads_a_piece_each_and_the_same_bits),
        LEVEL_TEST(drafted_tokens_get_the_bits_that_they_would_alone),
        LEVEL_TEST(latent_values_are_the_start_of_the_keys),
        LEVEL_TEST(damage_reaches_the_output),
    };
    return run_at_each_level(tests, COUNT_OF(tests), CPU_REFERENCE);
}
