/* The KV cache and attention. */
#include <math.h>
#include <string.h>

#include "tests/gpu/kernels/agreement.h"

static void check(AttentionCase test) {
    double tolerance = test.shape.type == KV_F32 ? ROUNDING_TOLERANCE : 2 * HALF_TOLERANCE;
    check_devices_agree(attention_test, &test, tolerance, harness_cache_draws(test.shape.type), __FILE__,
                        __LINE__);
}

static KvCache shape_of(KvType type, uint32_t heads, uint32_t key_size, uint32_t value_size) {
    return (KvCache){.type = type, .heads = heads, .key_size = key_size, .value_size = value_size};
}

static void every_cache_type(void **state) {
    (void)state;
    for (KvType type = 0; type < KV_TYPE_COUNT; type++) {
        assert_true(test_gpu()->ops->has_kv_type(type));
        check((AttentionCase){shape_of(type, 2, 32, 64), .group = 3, .position = 50, .tokens = 27});
        check((AttentionCase){shape_of(type, 2, 64, 32), .group = 2, .position = 280, .tokens = 1,
                              .sinks = true});
    }
    check((AttentionCase){shape_of(KV_BITS_3, 1, 512, 512), .group = 2, .position = 3, .tokens = 2});
}

static void heads_of_any_size(void **state) {
    (void)state;
    static const uint32_t sizes[][2] = {{1, 1},     {7, 19},    {24, 40},
                                        {128, 128}, {192, 130}, {MAX_HEAD_SIZE, 300}};
    for (KvType type = KV_F32; type <= KV_F16; type++) {
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            check((AttentionCase){shape_of(type, 1, sizes[i][0], sizes[i][1]), .group = 1, .tokens = 1});
            check((AttentionCase){shape_of(type, 2, sizes[i][0], sizes[i][1]), .group = 3, .position = 62,
                                  .tokens = 7});
        }
    }
}

static void windows_and_sinks(void **state) {
    (void)state;
    static const uint32_t windows[] = {1, 5, 64, 270};
    for (KvType type = KV_F32; type <= KV_F16; type++) {
        for (size_t i = 0; i < COUNT_OF(windows); i++) {
            check((AttentionCase){shape_of(type, 1, 16, 16), 1, 0, 150, windows[i], .sinks = i % 2});
            check((AttentionCase){shape_of(type, 1, 16, 16), 1, 300, 60, windows[i], .sinks = i % 2});
            check((AttentionCase){shape_of(type, 3, 16, 16), 4, 300, 1, windows[i], .sinks = true});
        }
    }
}

static void relative_biases_and_sinks_by_token(void **state) {
    (void)state;
    static const AttentionCase cases[] = {
        {.group = 3, .position = 0, .tokens = 70, .relative_extent = 9},
        {.group = 2, .position = 300, .tokens = 40, .window = 70, .relative_extent = 70},
        {.group = 4, .position = 400, .tokens = 1, .relative_extent = 150},
    };
    for (KvType type = KV_F32; type <= KV_F16; type++) {
        for (size_t i = 0; i < COUNT_OF(cases); i++) {
            AttentionCase test = cases[i];
            test.shape = shape_of(type, 2, 16, 16);
            test.sinks = true;
            test.sinks_by_token = true;
            test.relative_size = 5;
            check(test);
        }
    }
}

static void calibrated_caches(void **state) {
    (void)state;
    KvCache small = shape_of(KV_BITS_3_5, 2, 32, 64), large = shape_of(KV_BITS_4, 1, 256, 256);
    small.calibrated = large.calibrated = true;
    check((AttentionCase){small, .group = 3, .tokens = 20});
    check((AttentionCase){small, .group = 3, .position = 50, .tokens = 90});
    check((AttentionCase){small, .group = 2, .position = 330, .tokens = 1, .sinks = true});
    check((AttentionCase){large, .group = 2, .position = 63, .tokens = 3});
}

static void latent_values(void **state) {
    (void)state;
    for (KvType type = KV_F32; type <= KV_Q8_0; type++) {
        KvCache large = shape_of(type, 1, 576, 512), small = shape_of(type, 1, 64, type == KV_Q8_0 ? 32 : 43);
        large.latent = small.latent = true;
        check((AttentionCase){large, .group = 5, .position = 260, .tokens = 1});
        check((AttentionCase){small, .group = 70, .position = 63, .tokens = 2});
    }
}

static void more_pages_than_travel_with_a_launch(void **state) {
    (void)state;
    check((AttentionCase){shape_of(KV_F16, 1, 8, 8), .group = 2, .position = 13000, .tokens = 1});
}

static void more_rotated_queries_than_fit_at_once(void **state) {
    (void)state;
    check((AttentionCase){shape_of(KV_BITS_4, 1, 512, 32), .group = 64, .tokens = 9, .window = 2});
}

static void a_damaged_key_spoils_those_who_see_it(void **state) {
    (void)state;
    for (KvType type = 0; type < KV_TYPE_COUNT; type++) {
        check((AttentionCase){shape_of(type, 2, 32, 32), .group = 2, .tokens = 5, .damaged = true});
        check((AttentionCase){shape_of(type, 2, 32, 32), .group = 1, .position = 260, .tokens = 1,
                              .damaged = true});
    }
}

/* Exported bytes, as numbers to compare. */
static void export_bytes(Harness *harness, const KvCache *cache, uint32_t first, uint32_t count) {
    Device *device = harness_device(harness);
    size_t size = count * kv_token_bytes(cache);
    uint8_t *bytes = harness_host_memory(harness, size);
    float *numbers = harness_floats(harness, size);
    device->ops->kv_export(device, cache, first, count, bytes);
    for (size_t i = 0; i < size; i++)
        numbers[i] = bytes[i];
    harness_buffer_of(harness, numbers, count, kv_token_bytes(cache));
}

static void import_test(Harness *harness, const void *shape) {
    Device *device = harness_device(harness);
    enum { TOKENS = 140, FIRST = 9 };
    const KvCache *cache = harness_cache(harness, *(const KvCache *)shape, TOKENS);
    size_t size = (TOKENS - FIRST) * kv_token_bytes(cache);
    uint8_t *bytes = harness_host_memory(harness, size);
    for (size_t i = 0; i < size; i++)
        bytes[i] = harness_random(harness, 256);
    device->ops->kv_import(device, cache, FIRST, TOKENS - FIRST, bytes);
    memset(bytes, 0, size);
    export_bytes(harness, cache, FIRST + 1, TOKENS - FIRST - 2);
}

static void store_test(Harness *harness, const void *shape) {
    export_bytes(harness, harness_filled_cache(harness, *(const KvCache *)shape, 70, false), 0, 70);
}

/* A rotated row's scale is a sum, whose last bit may differ. Attention checks those. */
static void saved_bytes_are_those_of_the_cpu(void **state) {
    (void)state;
    for (KvType type = 0; type < KV_TYPE_COUNT; type++) {
        KvCache shape = shape_of(type, 2, 64, 32);
        assert_devices_agree(import_test, &shape, 0);
        if (!kv_is_rotated(type))
            assert_devices_agree(store_test, &shape, 0);
    }
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(every_cache_type),
    cmocka_unit_test(heads_of_any_size),
    cmocka_unit_test(windows_and_sinks),
    cmocka_unit_test(relative_biases_and_sinks_by_token),
    cmocka_unit_test(calibrated_caches),
    cmocka_unit_test(latent_values),
    cmocka_unit_test(more_pages_than_travel_with_a_launch),
    cmocka_unit_test(more_rotated_queries_than_fit_at_once),
    cmocka_unit_test(a_damaged_key_spoils_those_who_see_it),
    cmocka_unit_test(saved_bytes_are_those_of_the_cpu),
};
const Suite attention_suite = {TESTS, COUNT_OF(TESTS)};
