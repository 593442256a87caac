#include "tests/unit/support.h"

#include <string.h>
#include <zstd.h>

#include "formats/trace.h"
#include "io/base/basics.h"

#define HEADER "# offload-trace 1 model=Two Words layers=2 experts=300 top_k=2"
#define HEADER_2 "# offload-trace 2 model=m layers=2 experts=300 top_k=2"
#define ELEVEN "0,1,2,3,4,5,6,7,8,9,10"
static const char CLEAN[] = HEADER "\np\t1,2\t3,299\nd\t2,1\t0,4\n\nd\t5,6\t7,8\n";

static void expect_clean_tokens(const void *data, size_t size) {
    static const uint16_t ROUTES[][4] = {{1, 2, 3, 299}, {2, 1, 0, 4}, {5, 6, 7, 8}};
    TraceReader *reader;
    assert_ok(trace_open(scratch_file("good.trace", data, size), &reader));
    const TraceHeader *header = trace_header(reader);
    assert_string_equal(header->model, "Two Words");
    assert_true(header->layers == 2 && header->experts == 300 && header->top_k == 2);
    TraceToken token;
    for (size_t i = 0; i < COUNT_OF(ROUTES); i++) {
        assert_ok(trace_next(reader, &token));
        assert_memory_equal(token.routes, ROUTES[i], sizeof ROUTES[i]);
        assert_int_equal(token.prompt, i == 0);
        assert_int_equal(token.starts_conversation, i != 1);
    }
    assert_ok(trace_next(reader, &token));
    assert_null(token.routes);
    trace_close(reader);
}

static Status read_to_end(const void *data, size_t size) {
    TraceReader *reader;
    TRY(trace_open(scratch_file("bad.trace", data, size), &reader));
    TraceToken token;
    Status status;
    do
        status = trace_next(reader, &token);
    while (status == STATUS_OK && token.routes);
    trace_close(reader);
    return status;
}

static void reads_what_editors_save(void **state) {
    (void)state;
    const char *texts[] = {
        CLEAN,
        HEADER "\np\t1,2\t3,299\nd\t2,1\t0,4\n\nd\t5,6\t7,8",
        "\xef\xbb\xbf" HEADER "\r\np\t1,2\t3,299\r\nd\t2,1\t0,4\r\n\r\nd\t5,6\t7,8\r\n\r\n\r\n",
        HEADER " later=field \n\np\t1,2\t3,299 \nd\t2,1\t0,4\t\n \n\nd\t5,6\t7,8\n\n",
    };
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        expect_clean_tokens(texts[i], strlen(texts[i]));
}

static void reads_zstd_frames_and_notices_a_cut(void **state) {
    (void)state;
    char packed[512];
    size_t split = 70, first = ZSTD_compress(packed, sizeof packed, CLEAN, split, 3);
    size_t size =
        first + ZSTD_compress(packed + first, sizeof packed - first, CLEAN + split, strlen(CLEAN) - split, 3);
    expect_clean_tokens(packed, size);
    for (size_t cut = 4; cut < size; cut++)
        assert_fails(read_to_end(packed, cut), STATUS_DAMAGED, cut == first ? "line 2" : "ends early");
    packed[first] ^= 1;
    assert_fails(read_to_end(packed, size), STATUS_DAMAGED, "zstd data is damaged");
}

static TraceReader *open_text(const char *text) {
    TraceReader *reader;
    assert_ok(trace_open(scratch_file("good.trace", text, strlen(text)), &reader));
    return reader;
}

static void reads_sizes_for_all_layers_or_for_each(void **state) {
    (void)state;
    const struct {
        const char *text;
        uint64_t bytes[2];
    } cases[] = {
        {HEADER, {0, 0}},
        {HEADER_2, {0, 0}},
        {HEADER_2 " expert_bytes=5000000000", {5000000000, 5000000000}},
        {HEADER_2 " expert_bytes=7,9 later=field", {7, 9}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        TraceReader *reader = open_text(cases[i].text);
        for (uint32_t layer = 0; layer < 2; layer++)
            assert_int_equal(trace_expert_bytes(reader, layer), cases[i].bytes[layer]);
        trace_close(reader);
    }
}

static void reads_scores_guesses_and_repeated_experts(void **state) {
    (void)state;
    TraceReader *reader = open_text(HEADER_2 "\nd\t1,2;r=5;s=2500,1000,250;g=2,7\t3,4;g=9\nd\t6,6\t3,4\n");
    TraceToken token;
    assert_ok(trace_next(reader, &token));
    const TraceDetail *first = &token.details[0];
    assert_true(first->runner_up_count == 1 && first->runners_up[0] == 5);
    assert_true(first->scores[0] == 2.5f && first->scores[1] == 1 && first->scores[2] == 0.25f);
    assert_true(first->guess_count == 2 && first->guesses[0] == 2 && first->guesses[1] == 7);
    assert_true(!token.details[1].scores && token.details[1].guess_count == 1);

    assert_ok(trace_next(reader, &token));
    assert_true(token.routes[0] == 6 && token.routes[1] == 6);
    assert_true(!token.details[0].scores && token.details[0].guess_count == 0);
    trace_close(reader);
}

static void names_the_line_and_the_fault(void **state) {
    (void)state;
    const char *cases[][2] = {
        {"", "bad.trace: line 1: a trace starts with"},
        {"d\t1,2\t3,4\n", "line 1: a trace starts with"},
        {"\xff\xfe#_", "UTF-16"},
        {HEADER "\rd\t1,2\t3,4\r", "CR alone"},
        {"# offload-trace 1 model=m layers=2 top_k=2", "lacks experts=N"},
        {"# offload-trace 1 layers=2 experts=4 top_k=2", "lacks model=NAME"},
        {"# offload-trace 1 model=m layers=0 experts=4 top_k=2", "'layers=0'"},
        {"# offload-trace 1 model=m layers=4294967297 experts=4 top_k=2", "'layers=4294967297'"},
        {"# offload-trace 1 model=m layers=2 experts=4 top_k=5",
         "'top_k=5' must be a whole number from 1 to 4"},
        {HEADER "\n\nx\t1,2\t3,4", "line 3: a token's line starts"},
        {HEADER "\nd 1,2 3,4", "line 2: a token's line starts"},
        {HEADER "\nd\t1,2", "line 2: the token has 1 layers"},
        {HEADER "\nd\t1,2\t3,4\t5,6", "line 2: the token has 3 layers"},
        {HEADER "\nd\t1,2\t3", "layer 1 has 1 expert ids"},
        {HEADER "\nd\t1,2\t3,4,5", "layer 1 has 3 expert ids"},
        {HEADER "\nd\t1,300\t3,4", "'300' is not an expert id from 0 to 299"},
        {HEADER "\nd\t1,-2\t3,4", "'-2' is not"},
        {HEADER "\nd\t1,4294967298\t3,4", "'4294967298' is not"},
        {HEADER "\nd\t1,\t3,4", "'' is not"},
        {HEADER "\nd\t1,2;g=1\t3,4", "'2;g=1' is not an expert id"},
        {HEADER_2 " expert_bytes=0", "expert_bytes must be"},
        {HEADER_2 " expert_bytes=1,2,3", "one for each of the 2 layers"},
        {HEADER_2 " expert_bytes=4K", "expert_bytes must be"},
        {HEADER_2 "\nd\t1,2;r=3\t3,4", "the scores do not follow"},
        {HEADER_2 "\nd\t1,2;r=3;s=9,8\t3,4", "2 scores for 3 experts"},
        {HEADER_2 "\nd\t1,2;s=9,0.5\t3,4", "'0.5' is not a score"},
        {HEADER_2 "\nd\t1,2\t3,4;g=300", "layer 1: '300' is not an expert id"},
        {HEADER_2 "\nd\t1,2;g=1;s=9,8\t3,4", "in that order"},
        {HEADER_2 "\nd\t1,2;g=" ELEVEN "," ELEVEN "," ELEVEN "\t3,4", "more than 32 guesses"},
        {HEADER_2 "\nd\t1,2;r=" ELEVEN "," ELEVEN "," ELEVEN "\t3,4", "more than 32 runners-up"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_fails(read_to_end(cases[i][0], strlen(cases[i][0])), STATUS_DAMAGED, cases[i][1]);
    assert_fails(read_to_end(CLEAN, sizeof CLEAN), STATUS_DAMAGED, "line 6: this is binary");
    assert_fails(read_to_end("# offload-trace 3", 17), STATUS_UNSUPPORTED, "version 3");
    char endless[50000];
    memset(endless, 'd', sizeof endless);
    assert_fails(read_to_end(endless, sizeof endless), STATUS_DAMAGED, "too long");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_what_editors_save),
        cmocka_unit_test(reads_zstd_frames_and_notices_a_cut),
        cmocka_unit_test(reads_sizes_for_all_layers_or_for_each),
        cmocka_unit_test(reads_scores_guesses_and_repeated_experts),
        cmocka_unit_test(names_the_line_and_the_fault),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
