/* The fast path of prefill attention. It is taken only if the context is not split among blocks. So that
 * holds on any card, no token here attends to more than 192. */
#include "tests/gpu/kernels/agreement.h"
#include "tests/gpu/simulator/inspect.h"

static KvCache halves(uint32_t heads, uint32_t size) {
    return (KvCache){.type = KV_F16, .heads = heads, .key_size = size, .value_size = size};
}

static void use_registers(void) {
    if (test_gpu()->card.capability < GPU_MMA_CAPABILITY)
        skip();
    test_gpu()->fast_paths[FAST_ATTENTION] = true;
}

static void check(AttentionCase test) {
    assert_devices_agree(attention_test, &test, 2 * HALF_TOLERANCE);
}

/* The plain kernel runs first, so the simulator must then see exactly one kernel that is new to it. */
static void register_attention_has_a_kernel_for_each_size(void **state) {
    (void)state;
    for (uint32_t size = 64; size <= 256; size *= 2) {
        AttentionCase test = {halves(2, size), .group = 3, .position = 110, .tokens = 27};
        test_gpu()->fast_paths[FAST_ATTENTION] = false;
        check(test);
        uint32_t before = sim_counters ? sim_counters()->launched_kernels : 0;
        use_registers();
        check(test);
        if (sim_counters)
            assert_int_equal(sim_counters()->launched_kernels, before + 1);
    }
}

/* The last token ends a page, begins one, or leaves most of its step unwritten. */
static void register_attention_with_ragged_tiles(void **state) {
    (void)state;
    use_registers();
    check((AttentionCase){halves(1, 64), .group = 1, .tokens = 9});
    check((AttentionCase){halves(1, 64), .group = 1, .tokens = 128});
    check((AttentionCase){halves(1, 64), .group = 70, .position = 56, .tokens = 9});
    KvCache latent = halves(1, 128);
    latent.latent = true;
    check((AttentionCase){latent, .group = 2, .position = 3, .tokens = 33});
}

/* With a short window, some rows see nothing of their block's first step, and some nothing of its last. */
static void register_attention_with_windows_and_sinks(void **state) {
    (void)state;
    use_registers();
    static const uint32_t windows[] = {1, 5, 64, 130};
    for (size_t i = 0; i < COUNT_OF(windows); i++) {
        AttentionCase test = {halves(1, i == 1 ? 256 : 64), .group = 1, .position = 300, .tokens = 70};
        test.window = windows[i];
        test.sinks = i > 0;
        test.sinks_by_token = i > 1;
        check(test);
    }
    /* The addresses of this many pages do not fit among the kernel's parameters. */
    check((AttentionCase){halves(1, 64), .group = 1, .tokens = 130 * KV_PAGE_TOKENS, .window = 2});
}

/* An infinite key gives some queries a score of infinity, and others of minus infinity. */
static void register_attention_never_hides_damage(void **state) {
    (void)state;
    use_registers();
    check((AttentionCase){halves(2, 64), .group = 8, .position = 60, .tokens = 12, .damaged = true});
}

static void register_attention_leaves_the_rest_to_the_plain_kernel(void **state) {
    (void)state;
    use_registers();
    AttentionCase test = {halves(1, 64), .group = 2, .tokens = 12, .relative_size = 4, .relative_extent = 9};
    check(test);
    test.relative_size = 0;
    test.shape.type = KV_Q8_0;
    check(test);
    test.shape = halves(1, 64);
    test.shape.key_size = 128;
    check(test);
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(register_attention_has_a_kernel_for_each_size),
    cmocka_unit_test(register_attention_with_ragged_tiles),
    cmocka_unit_test(register_attention_with_windows_and_sinks),
    cmocka_unit_test(register_attention_never_hides_damage),
    cmocka_unit_test(register_attention_leaves_the_rest_to_the_plain_kernel),
};
const Suite register_attention_suite = {TESTS, COUNT_OF(TESTS)};
