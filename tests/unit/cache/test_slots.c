/* How size classes share an arena. No bytes are read. */
#include "cache/slots.h"
#include "io/queue/queue.h"
#include "tests/unit/support.h"

/* A slab holds seven experts of the first layer, or eight of the second. */
enum { EXPERTS = 56, SLABS = 8, SLAB_BLOCKS = 7 * 8 * 4, WANTED = 40 };

static void use(Slots *slots, Policy *policy, uint32_t layer, uint16_t expert) {
    ExpertKey key = layer * EXPERTS + expert;
    policy_observe(policy, layer, &expert, 1);
    assert_true(slots_find(slots, key) || slots_admit(slots, key, ADMIT_DEMAND));
    slots_pin(slots, key, false);
}

static void a_class_grows_even_where_the_count_and_the_memory_are_both_used_up(void **state) {
    (void)state;
    Extent extents[2][EXPERTS];
    for (uint32_t i = 0; i < 2 * EXPERTS; i++)
        extents[i / EXPERTS][i % EXPERTS] = (Extent){.length = (8 - i / EXPERTS) * 4 * DIRECT_ALIGNMENT};
    LayerExperts layers[] = {{extents[0], 1, 1}, {extents[1], 1, 1}};
    ExpertLayout layout;
    Arena *arena;
    Policy *policy;
    Slots *slots;
    assert_ok(layout_init(&layout, (CacheShape){.layers = 2, .experts = EXPERTS, .top_k = 1}, layers));
    assert_ok(arena_create((ArenaShape){SLAB_BLOCKS * DIRECT_ALIGNMENT, .slabs = SLABS}, &arena));
    assert_ok(policy_create(POLICY_LRU, layout.shape, 1, &policy));
    assert_ok(slots_create(arena, &layout, policy, EXPERTS, &slots));

    for (uint32_t expert = 0; expert < EXPERTS; expert++)
        use(slots, policy, 0, expert);
    assert_int_equal(slots_held_of_layer(slots, 0), EXPERTS);
    for (uint32_t i = 0; i < 20 * WANTED; i++)
        use(slots, policy, 1, i % WANTED);
    assert_int_equal(slots_held_of_layer(slots, 1), WANTED);

    slots_destroy(slots);
    policy_destroy(policy);
    arena_destroy(arena);
    layout_release(&layout);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_class_grows_even_where_the_count_and_the_memory_are_both_used_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
