/* What the Python comparisons cannot reach: raw bytes, streaming, threads and damaged metadata. */
#include "tests/unit/support.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "runtime/text/jinja/chat_template.h"

enum { NORMAL = 1, CONTROL = 3, USER_DEFINED = 4, UNUSED = 5, BYTE = 6 };
/* Ids below 256 are the bytes. */
enum { BOS = 256, EOS, TURN_END, SPACE, SPACE_A, LETTER_A, THINK, PADDING, NUMBERS, NUMBER_COUNT = 20000 };

static void add_token(json_t *metadata, const char *text, int type) {
    json_array_append_new(json_object_get(metadata, "tokenizer.ggml.tokens"), json_string(text));
    json_array_append_new(json_object_get(metadata, "tokenizer.ggml.token_type"), json_integer(type));
}

static json_t *make_metadata(int numbers) {
    json_t *metadata = json_pack("{s:s, s:[], s:[], s:i, s:i}", "tokenizer.ggml.model", "llama",
                                 "tokenizer.ggml.tokens", "tokenizer.ggml.token_type",
                                 "tokenizer.ggml.bos_token_id", BOS, "tokenizer.ggml.eos_token_id", EOS);
    char text[16];
    for (int byte = 0; byte < 256; byte++) {
        snprintf(text, sizeof text, "<0x%02X>", byte);
        add_token(metadata, text, BYTE);
    }
    add_token(metadata, "<s>", CONTROL);
    add_token(metadata, "</s>", CONTROL);
    add_token(metadata, "<|im_end|>", NORMAL);
    add_token(metadata, "▁", NORMAL);
    add_token(metadata, "▁a", NORMAL);
    add_token(metadata, "a", NORMAL);
    add_token(metadata, "<think>", USER_DEFINED);
    add_token(metadata, "[PAD]", UNUSED);
    for (int i = 0; i < numbers; i++) {
        snprintf(text, sizeof text, "<%d>", i);
        add_token(metadata, text, USER_DEFINED);
    }
    return metadata;
}

static int set_up(void **state) {
    json_t *metadata = make_metadata(NUMBER_COUNT);
    Status status = tokenizer_from_gguf(metadata, (Tokenizer **)state);
    json_decref(metadata);
    return status;
}

static int tear_down(void **state) {
    tokenizer_destroy(*state);
    return 0;
}

#define assert_encodes(text, literal, flags, ...)                                                            \
    check_ids(*state, text, literal, flags, (int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__}))

static void check_ids(const Tokenizer *tokenizer, const char *text, const uint8_t *literal, unsigned flags,
                      const int32_t *expected, size_t size) {
    int32_t *ids;
    size_t count;
    assert_ok(tokenizer_encode_marked(tokenizer, text, literal, strlen(text), flags, &ids, &count));
    assert_int_equal(count * sizeof *ids, size);
    assert_memory_equal(ids, expected, size);
    free(ids);
}

static void control_tokens_need_permission(void **state) {
    assert_encodes("a</s>", NULL, ENCODE_ADD_ENDS | ENCODE_PARSE_CONTROL, BOS, SPACE_A, EOS);
    assert_encodes("<s><think>", NULL, 0, SPACE, '<', 's', '>', THINK);
    const uint8_t literal[] = {0, 0, 0, 0, 0, 1, 0, 0, 0};
    assert_encodes("<s><s><s>", literal, ENCODE_PARSE_CONTROL, BOS, SPACE, '<', 's', '>', BOS);
}

static void unmarked_turn_ends_are_recognised(void **state) {
    assert_true(tokenizer_is_end(*state, EOS) && tokenizer_is_end(*state, TURN_END));
    assert_false(tokenizer_is_end(*state, BOS) || tokenizer_is_end(*state, -1) ||
                 tokenizer_is_end(*state, INT32_MAX));
    assert_int_equal(tokenizer_find_added(*state, "<|im_end|>"), TURN_END);
    assert_int_equal(tokenizer_find_added(*state, "<think>x"), NO_TOKEN);
}

static void many_added_tokens_are_found(void **state) {
    static char text[NUMBER_COUNT * 8];
    size_t length = 0, count;
    int32_t *ids;
    for (int i = 0; i < NUMBER_COUNT; i++)
        length += (size_t)snprintf(text + length, sizeof text - length, "<%d>", i);
    assert_ok(tokenizer_encode(*state, text, length, 0, &ids, &count));
    assert_int_equal(count, NUMBER_COUNT);
    for (int i = 0; i < NUMBER_COUNT; i++)
        assert_int_equal(ids[i], NUMBERS + i);
    free(ids);
}

static void any_bytes_survive_encoding(void **state) {
    uint64_t seed = 1;
    for (int round = 0; round < 2000; round++) {
        char text[24] = "a", joined[32];
        for (size_t i = 1; i < sizeof text; i++)
            text[i] = (char)next_random(&seed);
        int32_t *ids;
        size_t count, at = 0, length;
        assert_ok(tokenizer_encode(*state, text, sizeof text, 0, &ids, &count));
        for (size_t i = 0; i < count; i++, at += length) {
            const char *bytes = tokenizer_bytes(*state, ids[i], &length);
            assert_true(at + length <= sizeof joined);
            memcpy(joined + at, bytes, length);
        }
        assert_int_equal(at, 1 + sizeof text);
        assert_memory_equal(joined + 1, text, sizeof text);
        free(ids);
    }
}

static void the_stream_gives_whole_characters(void **state) {
    static const struct {
        int32_t id;
        const char *text;
    } steps[] = {
        {BOS, ""},
        {SPACE_A, "a"},
        {SPACE_A, " a"},
        {0xE2, ""},
        {0x82, ""},
        {0xAC, "€"},
        {0xE2, ""},
        {LETTER_A, "\uFFFDa"},
        {0xFF, "\uFFFD"},
        {0xED, ""},
        {0xA0, "\uFFFD\uFFFD"},
        {PADDING, ""},
        {INT32_MAX, ""},
        {-1, ""},
        {THINK, "<think>"},
        {0xF0, ""},
    };
    Detokenizer stream;
    detokenizer_start(&stream, *state, DECODE_TEXT_START);
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        assert_string_equal(detokenizer_push(&stream, steps[i].id, NULL), steps[i].text);
    assert_string_equal(detokenizer_flush(&stream, NULL), "\uFFFD");
    assert_string_equal(detokenizer_flush(&stream, NULL), "");

    detokenizer_start(&stream, *state, DECODE_SHOW_CONTROL);
    assert_string_equal(detokenizer_push(&stream, SPACE_A, NULL), " a");
    assert_string_equal(detokenizer_push(&stream, EOS, NULL), "</s>");
}

static void bad_metadata_is_refused_by_name(void **state) {
    static const struct {
        const char *changes;
        Status status;
        const char *words;
    } cases[] = {
        {"{\"tokenizer.ggml.model\": \"no_vocab\"}", STATUS_NOT_FOUND, "no vocabulary"},
        {"{\"tokenizer.ggml.model\": \"bert\"}", STATUS_UNSUPPORTED, "bert"},
        {"{\"tokenizer.ggml.model\": \"gpt2\", \"tokenizer.ggml.pre\": \"qwen\"}", STATUS_UNSUPPORTED,
         "\"qwen\""},
        {"{\"tokenizer.ggml.model\": \"gemma4\"}", STATUS_DAMAGED, "merges"},
        {"{\"tokenizer.ggml.tokens\": 7}", STATUS_DAMAGED, "tokenizer.ggml.tokens"},
        {"{\"tokenizer.ggml.tokens\": [7], \"tokenizer.ggml.token_type\": [1]}", STATUS_DAMAGED, "entry 0"},
        {"{\"tokenizer.ggml.token_type\": [1]}", STATUS_DAMAGED, "token_type"},
        {"{\"tokenizer.ggml.scores\": [1]}", STATUS_DAMAGED, "scores"},
    };
    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        json_t *metadata = make_metadata(0);
        Tokenizer *tokenizer;
        assert_int_equal(json_object_update_new(metadata, json_loads(cases[i].changes, 0, NULL)), 0);
        assert_fails(tokenizer_from_gguf(metadata, &tokenizer), cases[i].status, cases[i].words);
        json_decref(metadata);
    }
}

static void every_kind_of_preset_splits_words(void **state) {
    static const char *const names[] = {
        "default",    "falcon", "gpt-2",   "olmo",         "smollm",         "command-r",  "llama-bpe",
        "dbrx",       "glm4",   "qwen2",   "hunyuan",      "qwen35",         "bailingmoe", "gpt-4o",
        "minimax-m2", "tekken", "kimi-k2", "deepseek-llm", "deepseek-coder", "joyai-llm",  "spark2_5"};
    (void)state;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        /* Unsplit, the best merge would join the words. */
        json_t *metadata = json_pack("{s:s, s:s, s:[sssss], s:[ss]}", "tokenizer.ggml.model", "gpt2",
                                     "tokenizer.ggml.pre", names[i], "tokenizer.ggml.tokens", "a", "Ġ", "aĠ",
                                     "Ġa", "1", "tokenizer.ggml.merges", "a Ġ", "Ġ a");
        Tokenizer *tokenizer;
        assert_ok(tokenizer_from_gguf(metadata, &tokenizer));
        check_ids(tokenizer, "a a1\xFF", NULL, 0, (int32_t[]){0, 3, 4}, 3 * sizeof(int32_t));
        tokenizer_destroy(tokenizer);
        json_decref(metadata);
    }
}

static void a_broken_template_fails_only_when_rendered(void **state) {
    json_t *metadata = make_metadata(0), *request = json_pack("{s:[]}", "messages");
    ChatTemplate *chat;
    int32_t *ids;
    size_t count;
    assert_fails(chat_template_from_gguf(metadata, &chat), STATUS_NOT_FOUND, "missing");
    json_object_set_new(metadata, "tokenizer.chat_template", json_string("\n{% if %}"));
    assert_ok(chat_template_from_gguf(metadata, &chat));
    json_decref(metadata);
    assert_fails(chat_encode(chat, *state, request, &ids, &count), STATUS_DAMAGED, "line 2");
    assert_fails(chat_encode(chat, *state, NULL, &ids, &count), STATUS_INVALID, "messages");
    chat_template_destroy(chat);
    json_decref(request);
}

typedef struct {
    const Tokenizer *tokenizer;
    ChatTemplate *chat;
    json_t *request;
} Shared;

/* Gives its argument back if every answer was right. */
static void *converse(void *argument) {
    static const int32_t expected[] = {BOS, SPACE_A, '<', 's', '>', TURN_END};
    const Shared *shared = argument;
    bool right = true;
    for (int i = 0; i < 200 && right; i++) {
        int32_t *ids = NULL;
        size_t count;
        right = chat_encode(shared->chat, shared->tokenizer, shared->request, &ids, &count) == STATUS_OK &&
                count == COUNT_OF(expected) && memcmp(ids, expected, sizeof expected) == 0;
        free(ids);
    }
    return right ? argument : NULL;
}

static void threads_share_a_tokenizer_and_a_template(void **state) {
    Shared shared = {*state, NULL, json_pack("{s:[{s:s}]}", "messages", "content", "a<s>")};
    assert_ok(
        chat_template_from_text("{{ bos_token + messages[0].content }}<|im_end|>", "test", &shared.chat));
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, converse, &shared), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        void *result;
        assert_int_equal(pthread_join(threads[i], &result), 0);
        assert_non_null(result);
    }
    chat_template_destroy(shared.chat);
    json_decref(shared.request);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(control_tokens_need_permission),
        cmocka_unit_test(unmarked_turn_ends_are_recognised),
        cmocka_unit_test(many_added_tokens_are_found),
        cmocka_unit_test(any_bytes_survive_encoding),
        cmocka_unit_test(the_stream_gives_whole_characters),
        cmocka_unit_test(bad_metadata_is_refused_by_name),
        cmocka_unit_test(every_kind_of_preset_splits_words),
        cmocka_unit_test(a_broken_template_fails_only_when_rendered),
        cmocka_unit_test(threads_share_a_tokenizer_and_a_template),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
