#include <ctype.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime/cli/run.h"
#include "runtime/cli/text_file.h"

/* Spaces separate ids too, so that what --tokenize prints can be given back. */
static int parse_token_list(const char *list, Prompt *prompt) {
    static const char spaces[] = " \t\r\n";
    if (!(prompt->tokens = malloc((strlen(list) / 2 + 1) * sizeof *prompt->tokens)))
        return CONSOLE_FAIL("out of memory");
    for (const char *at = list + strspn(list, spaces);;) {
        char *end;
        long long id = strtoll(at, &end, 10);
        if (!isdigit((unsigned char)*at) || id > INT32_MAX)
            return CONSOLE_USAGE("--tokens takes ids such as 1,2,3, but entry %zu is '%.*s'",
                                 prompt->count + 1, (int)strcspn(at, ", "), at);
        prompt->tokens[prompt->count++] = (int32_t)id;
        at = end + strspn(end, spaces);
        if (*at == '\0')
            return EXIT_DONE;
        if (*at == ',')
            at += 1 + strspn(at + 1, spaces);
    }
}

static int read_text(const RunFlags *flags, Prompt *prompt) {
    if (flags->prompt) {
        prompt->length = strlen(flags->prompt);
        return (prompt->text = strdup(flags->prompt)) ? EXIT_DONE : CONSOLE_FAIL("out of memory");
    }
    if (flags->prompt_file)
        return text_file_read(flags->prompt_file, &prompt->text, &prompt->length);
    int status = isatty(STDIN_FILENO) ? EXIT_DONE : text_file_read("-", &prompt->text, &prompt->length);
    if (status == EXIT_DONE && prompt->length == 0)
        return CONSOLE_USAGE("give a prompt with -p, -f or --tokens, or pipe one in");
    return status;
}

int prompt_read(const RunFlags *flags, Prompt *prompt) {
    *prompt = (Prompt){0};
    if (flags->token_list)
        return parse_token_list(flags->token_list, prompt);
    size_t length;
    int status = flags->template_file ? text_file_read(flags->template_file, &prompt->chat_template, &length)
                                      : EXIT_DONE;
    return status == EXIT_DONE ? read_text(flags, prompt) : status;
}

static int tokenize_as_chat(const RunFlags *flags, const offload_vocab *vocab, Prompt *prompt) {
    json_t *request = json_pack("{s:[{s:s,s:s%}],s:b}", "messages", "role", "user", "content", prompt->text,
                                prompt->length, "add_generation_prompt", true);
    bool valid =
        request && (!flags->system || json_array_insert_new(json_object_get(request, "messages"), 0,
                                                            json_pack("{s:s,s:s}", "role", "system",
                                                                      "content", flags->system)) == 0);
    char *text = valid ? json_dumps(request, 0) : NULL;
    json_decref(request);
    if (!text)
        return CONSOLE_FAIL("the prompt is not valid UTF-8; convert it, or use --raw");
    offload_chat chat = {.size = sizeof chat, .request = text, .chat_template = prompt->chat_template};
    int status = console_check(offload_tokenize_chat(vocab, &chat, &prompt->tokens, &prompt->count));
    free(text);
    return status;
}

int prompt_tokenize(const RunFlags *flags, const offload_vocab *vocab, Prompt *prompt) {
    if (prompt->tokens)
        return EXIT_DONE;
    if (!vocab)
        return CONSOLE_FAIL("%s: the model has no vocabulary; give the prompt as ids with --tokens",
                            flags->engine.model);
    prompt->templated = !flags->raw && (prompt->chat_template || offload_vocab_has_chat_template(vocab));
    if (prompt->templated)
        return tokenize_as_chat(flags, vocab, prompt);
    if (flags->system)
        return CONSOLE_FAIL(
            "%s: the model has no chat template, which --system needs; give one with --chat-template-file",
            flags->engine.model);
    if (!flags->raw)
        console_say("the model has no chat template; using the prompt as it is, as --raw does");
    unsigned how = OFFLOAD_TOKENIZE_ADD_ENDS | OFFLOAD_TOKENIZE_PARSE_CONTROL;
    return console_check(
        offload_tokenize(vocab, prompt->text, prompt->length, how, &prompt->tokens, &prompt->count));
}

void prompt_release(Prompt *prompt) {
    free(prompt->text);
    free(prompt->chat_template);
    free(prompt->tokens);
}
