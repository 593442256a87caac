#include "runtime/programs/serve/api/prompt_list.h"

#include "runtime/programs/serve/api/tokenizing.h"

typedef struct {
    size_t tokens, text_bytes;
} PromptEnd;

/* Adds a string or a token id. As in llama.cpp, only a string that begins the prompt gets a BOS token. */
static bool add_part(PromptList *list, const offload_vocab *vocab, const json_t *part, bool first,
                     Problem *problem) {
    if (json_is_integer(part)) {
        int32_t token = (int32_t)json_integer_value(part);
        blob_add(&list->tokens, &token, sizeof token);
        return true;
    }
    unsigned flags = OFFLOAD_TOKENIZE_PARSE_CONTROL | (first ? OFFLOAD_TOKENIZE_ADD_ENDS : 0);
    int32_t *tokens;
    size_t count;
    offload_status status =
        offload_tokenize(vocab, json_string_value(part), json_string_length(part), flags, &tokens, &count);
    if (!problem_check(problem, status))
        return false;
    blob_add(&list->tokens, tokens, count * sizeof *tokens);
    offload_free(tokens);
    return true;
}

static bool add_prompt(PromptList *list, const Request *request, const json_t *prompt, Problem *problem) {
    const RequestRules *rules = request->rules;
    size_t start = blob_token_count(&list->tokens);
    if (json_is_string(prompt) && !add_part(list, rules->vocab, prompt, true, problem))
        return false;
    for (size_t i = 0; i < json_array_size(prompt); i++)
        if (!add_part(list, rules->vocab, json_array_get(prompt, i), i == 0, problem))
            return false;
    if (list->tokens.failed)
        return problem_no_memory(problem);
    size_t count = blob_token_count(&list->tokens) - start;
    if (!problem_check_prompt(problem, count, rules->context))
        return false;

    if (request->echo && json_is_string(prompt))
        blob_add(&list->text, json_string_value(prompt), json_string_length(prompt));
    else if (request->echo)
        tokenizing_add_prompt(rules->vocab, blob_tokens(&list->tokens) + start, count, &list->text);
    PromptEnd end = {.tokens = start + count, .text_bytes = list->text.length};
    blob_add(&list->ends, &end, sizeof end);
    if (list->text.failed || list->ends.failed)
        return problem_no_memory(problem);
    return true;
}

bool prompt_list_fill(PromptList *list, const Request *request, Problem *problem) {
    for (size_t i = 0; i < json_array_size(request->prompts); i++)
        if (!add_prompt(list, request, json_array_get(request->prompts, i), problem))
            return false;
    return true;
}

PlainPrompt prompt_list_get(const PromptList *list, size_t index) {
    const PromptEnd *ends = (const PromptEnd *)(const void *)list->ends.data;
    PromptEnd start = index > 0 ? ends[index - 1] : (PromptEnd){0};
    return (PlainPrompt){.tokens = blob_tokens(&list->tokens) + start.tokens,
                         .count = ends[index].tokens - start.tokens,
                         .text = list->text.data ? list->text.data + start.text_bytes : "",
                         .length = ends[index].text_bytes - start.text_bytes};
}

void prompt_list_free(PromptList *list) {
    blob_free(&list->tokens);
    blob_free(&list->text);
    blob_free(&list->ends);
}
