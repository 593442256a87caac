#include <stdlib.h>

#include "formats/hub/quant.h"
#include "formats/hub/repository.h"
#include "formats/hub/settings.h"
#include "io/base/basics.h"
#include "tests/unit/support.h"

static const char *const crowded[] = {
    "README.md",
    "imatrix.gguf",
    "mmproj-F16.gguf",
    "BF16/Qwen3-30B-BF16-00002-of-00002.gguf",
    "BF16/Qwen3-30B-BF16-00001-of-00002.gguf",
    "Qwen3-30B-UD-Q4_K_XL.gguf",
    "Qwen3-30B-UD-Q4_K_M.gguf",
    "Qwen3-30B-Q4_K_M.gguf",
    "Qwen3-30B-Q4_K.gguf",
    "Qwen3-30B-IQ4_NL.gguf",
    "qwen3-30b.f16.gguf",
    "qwen3_30b_q8_0.gguf",
    "Qwen3-30B-Q6_K-imatrix.gguf",
    "Q2_K/model-00001-of-00003.gguf",
    "Qwen3-30B-Compact.gguf",
};

static void a_quant_names_exactly_one_type(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", "Qwen3-30B-Q4_K_M.gguf"},
        {"q4_k", "Qwen3-30B-Q4_K.gguf"},
        {"Q4_K_M", "Qwen3-30B-Q4_K_M.gguf"},
        {"ud-q4_k_m", "Qwen3-30B-UD-Q4_K_M.gguf"},
        {"Q4_K_XL", "Qwen3-30B-UD-Q4_K_XL.gguf"},
        {"F16", "qwen3-30b.f16.gguf"},
        {"bf16", "BF16/Qwen3-30B-BF16-00001-of-00002.gguf"},
        {"Q8_0", "qwen3_30b_q8_0.gguf"},
        {"Q6_K", "Qwen3-30B-Q6_K-imatrix.gguf"},
        {"Q2_K", "Q2_K/model-00001-of-00003.gguf"},
        {"compact", "Qwen3-30B-Compact.gguf"},
        {"qwen3-30b-iq4_nl.gguf", "Qwen3-30B-IQ4_NL.gguf"},
    };
    const char *chosen;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_ok(quant_choose(crowded, COUNT_OF(crowded), cases[i][0], &chosen));
        assert_string_equal(chosen, cases[i][1]);
    }
    static const char *const near_misses[] = {"Q4_NL", "Q4", "K_M", "Q8", "imatrix.gguf", "mmproj-F16.gguf"};
    for (size_t i = 0; i < COUNT_OF(near_misses); i++)
        assert_fails(quant_choose(crowded, COUNT_OF(crowded), near_misses[i], &chosen), STATUS_NOT_FOUND,
                     "one of: BF16, UD-Q4_K_XL, UD-Q4_K_M, Q4_K_M, Q4_K, IQ4_NL, f16");
}

static void only_a_lone_model_is_taken_without_the_default_type(void **state) {
    (void)state;
    const char *const names[] = {"mmproj-F16.gguf", "a-BF16.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf"}, *chosen;
    assert_fails(quant_choose(names, 1, "", &chosen), STATUS_NOT_FOUND, "no GGUF model");
    assert_ok(quant_choose(names, 2, "", &chosen));
    assert_string_equal(chosen, "a-BF16.gguf");
    assert_fails(quant_choose(names, 2, "F16", &chosen), STATUS_NOT_FOUND, "no F16 file");
    assert_fails(quant_choose(names, 3, "", &chosen), STATUS_NOT_FOUND, "one of: BF16, Q8_0");
    assert_fails(quant_choose(names, 4, "q8_0", &chosen), STATUS_INVALID, "one of: a-Q8_0.gguf, b-Q8_0.gguf");
}

static void a_long_list_of_choices_is_cut_short(void **state) {
    (void)state;
    const char *names[500], *chosen;
    for (size_t i = 0; i < COUNT_OF(names); i++)
        names[i] = "a-Q8_0.gguf";
    assert_fails(quant_choose(names, COUNT_OF(names), "F32", &chosen), STATUS_NOT_FOUND, "Q8_0 ...");
}

static void other_parts_are_spelled_as_the_named_one(void **state) {
    (void)state;
    GgufName parsed;
    char name[64];
    assert_true(gguf_name_parse("Q8_0/a-00002-of-00012.GGUF", &parsed));
    assert_true(parsed.part == 2 && parsed.part_count == 12);
    gguf_part_name(&parsed, 11, name, sizeof name);
    assert_string_equal(name, "Q8_0/a-00011-of-00012.GGUF");
}

static void model_names_are_checked(void **state) {
    (void)state;
    static HubSettings settings;
    assert_ok(hub_settings_read("hf:Some-Owner/model_1.5:UD-Q4_K_XL", &settings));
    assert_string_equal(settings.repository, "Some-Owner/model_1.5");
    assert_string_equal(settings.quant, "UD-Q4_K_XL");
    static const char *const wrong[] = {"hf:",     "hf:name", "hf:a/",     "hf:/b",    "hf:a/b/c", "hf:a/b:",
                                        "hf:../b", "hf:a/..", "hf:a--b/c", "hf:a/b?c", "a/b"};
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_fails(hub_settings_read(wrong[i], &settings), STATUS_INVALID, "hf:OWNER/NAME");
}

static void an_address_names_a_repository_and_a_quant(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"https://huggingface.co/a/b", ""},
        {"https://hf.co/a/b/", ""},
        {"https://hf.co/a/b:Q8_0", "Q8_0"},
        {"hf:https://huggingface.co/a/b/tree/main?not-for-all-audiences=true", ""},
        {"https://huggingface.co/a/b/tree/main/x/UD-Q2_K_XL", "UD-Q2_K_XL"},
        {"https://huggingface.co/a/b/blob/main/config.json#L3", ""},
        {"https://huggingface.co/a/b/resolve/main/my%20model.gguf?download=true", "my model.gguf"},
        {"https://huggingface.co/a/b/blob/main/Q8/m-00002-of-00003.gguf", "Q8/m-00001-of-00003.gguf"},
    };
    static HubSettings settings;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_ok(hub_settings_read(cases[i][0], &settings));
        assert_string_equal(settings.repository, "a/b");
        assert_string_equal(settings.quant, cases[i][1]);
    }
    assert_fails(hub_settings_read("https://huggingface.co.invalid/a/b", &settings), STATUS_INVALID,
                 "not an address at");
    assert_fails(hub_settings_read("https://huggingface.co/datasets/a/b", &settings), STATUS_INVALID,
                 "not the address of a model");
    assert_fails(hub_settings_read("https://huggingface.co/a/b/tree/mainline", &settings), STATUS_UNSUPPORTED,
                 "only the branch main");
}

static void the_cache_is_where_huggingface_hub_puts_it(void **state) {
    (void)state;
    /* Each variable overrides those before it. */
    static const char *const steps[][3] = {
        {"HOME", "/nowhere", "/nowhere/.cache/huggingface/hub"},
        {"XDG_CACHE_HOME", "/nowhere/xdg", "/nowhere/xdg/huggingface/hub"},
        {"HF_HOME", "~/hf", "/nowhere/hf/hub"},
        {"HUGGINGFACE_HUB_CACHE", "/nowhere/old", "/nowhere/old"},
        {"HF_HUB_CACHE", "models", "models"},
    };
    static HubSettings settings;
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        setenv(steps[i][0], "", 1);
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        setenv(steps[i][0], steps[i][1], 1);
        assert_ok(hub_settings_read("hf:a/b", &settings));
        assert_string_equal(settings.cache, steps[i][2]);
    }
}

static void only_plain_paths_are_taken_from_a_server(void **state) {
    (void)state;
    static const char *const wrong[] = {"", "/a", "a/", "a//b", "./a", "..", "a/../b", "a\nb"};
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_false(is_plain_path(wrong[i]));
    assert_true(is_plain_path(".hidden/a..b/c d.gguf"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_quant_names_exactly_one_type),
        cmocka_unit_test(only_a_lone_model_is_taken_without_the_default_type),
        cmocka_unit_test(a_long_list_of_choices_is_cut_short),
        cmocka_unit_test(other_parts_are_spelled_as_the_named_one),
        cmocka_unit_test(model_names_are_checked),
        cmocka_unit_test(an_address_names_a_repository_and_a_quant),
        cmocka_unit_test(the_cache_is_where_huggingface_hub_puts_it),
        cmocka_unit_test(only_plain_paths_are_taken_from_a_server),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
