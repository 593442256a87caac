/* The APIs' readers, with no socket and no model. */
#include <stdlib.h>
#include <string.h>

#include "io/base/shortage.h"
#include "runtime/programs/serve/api/reply.h"
#include "tests/unit/support.h"

enum { ALLOWANCE = 1 << 20 };

static const RequestRules rules = {
    .tree_bytes = 1 << 20, .text_bytes = 1 << 16, .context = 4096, .vocab_size = 300};

/* Apostrophes stand for quotes. */
static const struct {
    const Api *api;
    const char *body, *turn;
} examples[] = {
    {&chat_api,
     "{'messages': [{'role': 'developer', 'content': [{'type': 'text', 'text': 'a'}, {'type': 'file'}]},"
     " {'role': 'assistant', 'reasoning': 'r', 'tokens': [1], 'tool_calls': [{'id': 'c', 'function':"
     " {'name': 'f', 'arguments': '{}'}}]}, {'role': 'tool', 'tool_call_id': 'c', 'content': 'b'}],"
     " 'tools': [{'type': 'function', 'function': {'name': 'f', 'parameters': {}}}], 'logit_bias': {'7': 1},"
     " 'chat_template_kwargs': {'x': 1, 'bos_token': 'y'}, 'stream_options': {'include_usage': true}, "
     "'seed': 1}",
     "{'messages': [{'role': 'developer', 'content': 'a\\n[attachment omitted: this model reads only text]'},"
     " {'role': 'assistant', 'content': '', 'reasoning_content': 'r', 'tool_calls': [{'id': 'c', 'type':"
     " 'function', 'function': {'name': 'f', 'arguments': '{}'}}]}, {'role': 'tool', 'tool_call_id': 'c',"
     " 'content': 'b'}], 'tools': [{'type': 'function', 'function': {'name': 'f', 'parameters': {}}}],"
     " 'chat_template_kwargs': {'x': 1}}"},
    {&completions_api, "{'prompt': [[1, 2]], 'logprobs': 2, 'stop': ['s'], 'max_tokens': 3}",
     "{'stop': ['s']}"},
    {&llama_cpp_api, "{'prompt': ['a', [1, 'b']], 'n_cmpl': 2, 'n_probs': 2, 'n_predict': 0, 'stop': ['s']}",
     "{'stop': ['s']}"},
    {&messages_api,
     "{'system': 'x-anthropic-billing-header: cch=1;\\ns', 'messages': [{'role': 'assistant', 'content':"
     " [{'type': 'redacted_thinking'}, {'type': 'tool_use', 'id': 'c', 'name': 'f', 'input': {'k': 1}}]},"
     " {'role': 'user', 'content': [{'type': 'tool_result', 'tool_use_id': 'c', 'is_error': true, 'content':"
     " [{'type': 'document', 'source': {'type': 'text', 'data': 'd'}}]}]}], 'thinking': {'type': 'enabled',"
     " 'budget_tokens': 9}, 'tool_choice': {'type': 'any', 'disable_parallel_tool_use': true},"
     " 'output_config': {'effort': 'low', 'format': {'type': 'json_schema', 'schema': {}}}}",
     "{'messages': [{'role': 'system', 'content': 's'}, {'role': 'assistant', 'content': '', 'tool_calls':"
     " [{'id': 'c', 'type': 'function', 'function': {'name': 'f', 'arguments': {'k': 1}}}]}, {'role': 'tool',"
     " 'tool_call_id': 'c', 'content': 'Error:\\nd'}], 'enable_thinking': true, 'thinking_budget': 9,"
     " 'tool_choice': 'required', 'parallel_tool_calls': false, 'reasoning_effort': 'low', 'response_format':"
     " {'type': 'json_schema', 'schema': {}}}"},
    {&responses_api,
     "{'input': [{'type': 'reasoning', 'content': [{'text': 'r'}]}, {'type': 'custom_tool_call', 'call_id': "
     "'c',"
     " 'namespace': 'n', 'name': 'f', 'input': 'i'}, {'type': 'custom_tool_call_output', 'call_id': 'c', "
     "'output':"
     " 'o'}], 'tools': [{'type': 'namespace', 'name': 'n', 'tools': [{'type': 'function', 'name': 'g'}]}],"
     " 'tool_choice': {'namespace': 'n', 'name': 'g'}, 'reasoning': {'effort': 'high', 'summary': 'auto'}}",
     "{'messages': [{'role': 'assistant', 'content': '', 'reasoning_content': 'r', 'tool_calls': [{'id': 'c',"
     " 'type': 'function', 'function': {'name': 'n__f', 'arguments': {'input': 'i'}}}]}, {'role': 'tool',"
     " 'tool_call_id': 'c', 'content': 'o'}], 'tools': [{'type': 'function', 'function': {'name': 'n__g'}}],"
     " 'tool_choice': {'type': 'function', 'function': {'name': 'n__g'}}, 'reasoning_effort': 'high'}"},
};

static json_t *parse(const char *example) {
    char text[2048];
    snprintf(text, sizeof text, "%s", example);
    for (char *at = text; (at = strchr(at, '\''));)
        *at = '"';
    json_t *value = json_loads(text, JSON_DECODE_ANY, NULL);
    assert_non_null(value);
    return value;
}

static bool read_json(Request *request, const Api *api, json_t *body) {
    Blob text = {0};
    blob_add_json(&text, json_incref(body));
    return request_read(request, api->read, &rules, &text);
}

static void each_api_becomes_one_form(void **state) {
    (void)state;
    for (size_t i = 0; i < sizeof examples / sizeof *examples; i++) {
        json_t *body = parse(examples[i].body), *expected = parse(examples[i].turn);
        Request request;
        if (!read_json(&request, examples[i].api, body) || !json_equal(request.turn, expected))
            fail_msg("%s %s", request.problem.text, json_dumps(request.turn, 0));
        request_clear(&request);
        json_decref(body);
        json_decref(expected);
    }
}

/* Returns how many of the bodies were refused. */
static size_t try_other_values(const Api *api, json_t *body, json_t *parent, const json_t *others) {
    size_t refused = 0, count = json_array_size(parent) + json_object_size(parent);
    void *member = json_object_iter(parent);
    for (size_t i = 0; i < count; i++, member = json_object_iter_next(parent, member)) {
        json_t *own = json_incref(member ? json_object_iter_value(member) : json_array_get(parent, i));
        for (size_t other = 0; other <= json_array_size(others); other++) {
            json_t *value = other < json_array_size(others) ? json_array_get(others, other) : own;
            assert_int_equal(
                member ? json_object_iter_set(parent, member, value) : json_array_set(parent, i, value), 0);
            Request request;
            if (!read_json(&request, api, body)) {
                assert_int_equal(request.problem.kind, PROBLEM_INVALID);
                assert_ptr_not_equal(value, own);
                refused++;
            }
            request_clear(&request);
        }
        refused += try_other_values(api, body, own, others);
        json_decref(own);
    }
    return refused;
}

static void any_value_anywhere_is_read_or_refused(void **state) {
    (void)state;
    json_t *others = parse("[null, true, -7, 1e300, '', 'x', [], [[]], [null], {}, {'type': 5}]");
    allowance_set(ALLOWANCE);
    for (size_t i = 0; i < sizeof examples / sizeof *examples; i++) {
        json_t *body = parse(examples[i].body);
        assert_true(try_other_values(examples[i].api, body, body, others) > json_object_size(body));
        json_decref(body);
    }
    assert_true(allowance_take(ALLOWANCE));
    allowance_give_back(ALLOWANCE);
    json_decref(others);
}

static void a_body_cut_anywhere_is_refused(void **state) {
    (void)state;
    static const char body[] = "{\"prompt\": \"\\ud83d\\ude42\\ud83d\\\\\", \"seed\": -99999999999999999999}";
    for (size_t length = 0; length <= strlen(body); length++) {
        Blob text = {0};
        blob_add(&text, body, length);
        Request request;
        assert_int_equal(request_read(&request, completions_api.read, &rules, &text), length == strlen(body));
        if (length == strlen(body))
            assert_string_equal(json_string_value(json_array_get(request.prompts, 0)),
                                "\xf0\x9f\x99\x82\xef\xbf\xbd\\");
        request_clear(&request);
    }
}

/* Fails as the allocator of io/base/json.c does when the system has no memory left. */
static void *no_memory(size_t size) {
    (void)size;
    shortage_note();
    return NULL;
}

static void a_lack_of_memory_is_not_the_clients_fault(void **state) {
    (void)state;
    Blob text = {0};
    blob_add_text(&text, "{\"prompt\": \"a\"}");
    Request request;
    json_set_alloc_funcs(no_memory, free);
    bool read = request_read(&request, completions_api.read, &rules, &text);
    json_set_alloc_funcs(malloc, free);
    assert_false(read);
    assert_int_equal(request.problem.kind, PROBLEM_BUSY);
    request_clear(&request);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_api_becomes_one_form),
        cmocka_unit_test(any_value_anywhere_is_read_or_refused),
        cmocka_unit_test(a_body_cut_anywhere_is_refused),
        cmocka_unit_test(a_lack_of_memory_is_not_the_clients_fault),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
