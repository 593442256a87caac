/* Sparse attention and hyper-connections. */
#include "tests/gpu/kernels/agreement.h"

static void pools(void **state) {
    (void)state;
    static const uint32_t spans[][2] = {{0, 1}, {0, 8}, {1, 1}, {3, 1}, {4, 1}, {6, 13}};
    for (size_t i = 0; i < COUNT_OF(spans); i++)
        for (int kind = 0; kind < 4; kind++)
            assert_devices_agree(pool_test,
                                 (&(PoolCase){.size = 37,
                                              .ratio = 4,
                                              .overlaps = kind / 2,
                                              .gated = kind % 2,
                                              .unbiased = i % 2,
                                              .position = spans[i][0],
                                              .tokens = spans[i][1]}),
                                 ROUNDING_TOLERANCE);
}

static void choices(void **state) {
    (void)state;
    for (KvType type = KV_F32; type <= KV_F16; type++) {
        const ChoiceCase cases[] = {
            {type, 3, 8, 0, 30, 4, 5, .weighted = true},
            {type, 2, 5, 1500, 2, 1, 600, .weighted = false},
            {type, 70, 16, 600, 1, 2, 9, .weighted = true},
            {type, 4, 136, 90, 1, 1, 1, .weighted = true},
            {type, 2, 8, 70, 2, 1, 6, .weighted = true, .damaged = true},
            {type, 3, 8, 20, 14, 2, 3, .weighted = true, .block = 3},
            {type, 5, 16, 498, 4, 1, 2, .block = 100, .by_head = true},
            {type, 3, 8, 8, 14, 1, 5, .weighted = true, .candidates = 3, .candidate_block = 4},
            {type, 3, 8, 900, 2, 1, 70, .weighted = true, .candidates = 40, .candidate_block = 8},
            {type, 2, 8, 70, 2, 1, 6, .damaged = true, .candidates = 4, .candidate_block = 2},
        };
        for (size_t i = 0; i < COUNT_OF(cases); i++)
            assert_devices_agree(choice_test, &cases[i], 0);
    }
}

static void attention_to_chosen_entries(void **state) {
    (void)state;
    const KeySet recent = {.ratio = 1, .window = 9}, pooled = {.ratio = 16};
    const KeySet rebased = {.ratio = 1, .window = 70, .dropped = 2 * KV_PAGE_TOKENS};
    const KeySet few = {.ratio = 4, .chosen.columns = 5, .block = 1};
    const KeySet blocks = {.ratio = 1, .chosen.columns = 70, .block = 4};
    const KeySet by_head = {
        .ratio = 1, .chosen.columns = 3, .block = 8, .keeps_newest_block = true, .by_head = true};
    for (KvType type = KV_F32; type <= KV_Q8_0; type++) {
        KvCache plain = {.type = type, .heads = 2, .key_size = 32, .value_size = 64, .scattered = true};
        KvCache latent = {.type = type, .heads = 1, .key_size = 288, .value_size = 288, .latent = true};
        const SparseCase cases[] = {
            {plain, 2, 270, 5, false, false, {rebased, pooled}},
            {plain, 3, 0, 40, false, false, {recent, pooled}},
            {plain, 1, 0, 3, false, false, {recent, pooled}},
            {plain, 3, 18, 9, false, false, {recent, few}},
            {plain, 2, 601, 1, false, false, {blocks}},
            {plain, 3, 29, 12, false, false, {by_head}},
            {plain, 2, 95, 1, false, false, {by_head}},
            {latent, 66, 40, 3, true, false, {recent, few}},
            {plain, 2, 601, 3, false, true, {blocks}},
        };
        for (size_t i = 0; i < COUNT_OF(cases); i++)
            assert_devices_agree(sparse_test, &cases[i],
                                 type == KV_F32 ? ROUNDING_TOLERANCE : 2 * HALF_TOLERANCE);
    }
}

static void hyper_connections(void **state) {
    (void)state;
    for (uint32_t streams = 1; streams <= MAX_STREAMS; streams++)
        assert_devices_agree(
            streams_test,
            (&(StreamsCase){.streams = streams, .width = 300, .rounds = streams % 4, .tokens = 3}),
            ROUNDING_TOLERANCE);
}

static const struct CMUnitTest TESTS[] = {
    cmocka_unit_test(pools),
    cmocka_unit_test(choices),
    cmocka_unit_test(attention_to_chosen_entries),
    cmocka_unit_test(hyper_connections),
};
const Suite sparse_suite = {TESTS, COUNT_OF(TESTS)};
