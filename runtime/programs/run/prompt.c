/* Reads the prompt and what goes with it, and turns it into tokens. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "io/base/json.h"
#include "runtime/programs/common/text_file.h"
#include "runtime/programs/run/run.h"

/* Spaces separate ids too, so that what --tokenize prints can be given back. */
static int parse_token_list(const char *list, Prompt *prompt) {
    static const char spaces[] = " \t\r\n";
    prompt->own_tokens = malloc((strlen(list) / 2 + 1) * sizeof *prompt->tokens);
    prompt->tokens = prompt->own_tokens;
    if (!prompt->tokens)
        return CONSOLE_FAIL("out of memory");
    for (const char *at = list + strspn(list, spaces);;) {
        char *end;
        long long id = strtoll(at, &end, 10);
        if (!isdigit((unsigned char)*at) || id > INT32_MAX)
            return CONSOLE_USAGE("--tokens takes ids such as 1,2,3, but entry %zu is '%.*s'",
                                 prompt->count + 1, (int)strcspn(at, ", "), at);
        prompt->own_tokens[prompt->count++] = (int32_t)id;
        at = end + strspn(end, spaces);
        if (*at == '\0')
            return EXIT_DONE;
        if (*at == ',')
            at += 1 + strspn(at + 1, spaces);
    }
}

int prompt_open_vocab(const RunFlags *flags, Prompt *prompt) {
    return prompt->early_vocab ? EXIT_DONE
                               : console_check(offload_vocab_open(flags->engine.model, &prompt->early_vocab));
}

typedef struct {
    const RunFlags *flags;
    Prompt *prompt;
    size_t bytes, least_tokens; /* of what has been read */
    bool planned;
} LengthCheck;

int prompt_count_piece(const offload_vocab *vocab, const char *piece, size_t length, size_t *least_tokens) {
    /* The cut between two pieces can add a few tokens that the whole text would not have. */
    enum { TOKENS_OF_A_CUT = 32 };
    int32_t *tokens;
    size_t count;
    if (console_check(
            offload_tokenize(vocab, piece, length, OFFLOAD_TOKENIZE_PARSE_CONTROL, &tokens, &count)))
        return EXIT_FAILED;
    offload_free(tokens);
    *least_tokens += count > TOKENS_OF_A_CUT ? count - TOKENS_OF_A_CUT : 0;
    return EXIT_DONE;
}

/* Tokenizing takes many times a text's size, so a text is counted piece by piece as it is read. */
static int check_length(void *user, const char *piece, size_t length) {
    LengthCheck *check = user;
    const EngineFlags *engine = &check->flags->engine;
    if (prompt_open_vocab(check->flags, check->prompt) ||
        prompt_count_piece(check->prompt->early_vocab, piece, length, &check->least_tokens))
        return EXIT_FAILED;
    check->bytes += length;
    uint32_t context = engine->options.context ? engine->options.context : OFFLOAD_MAX_DEFAULT_CONTEXT;
    if (check->least_tokens > context)
        return CONSOLE_FAIL(
            "the prompt does not fit in the context of %s%u: its first %zu KiB already have over "
            "%zu tokens; raise -c or shorten the prompt",
            engine->options.context ? "" : "at most ", context, check->bytes >> 10, check->least_tokens);
    /* A -c that the budget cannot hold must not let an endless text in. */
    if (check->least_tokens <= OFFLOAD_MAX_DEFAULT_CONTEXT || check->planned)
        return EXIT_DONE;
    check->planned = true;
    offload_model_info info = {.size = sizeof info};
    return console_check(offload_model_plan(engine->model, &engine->options, &info, NULL));
}

static int read_file(const RunFlags *flags, const char *path, Prompt *prompt) {
    LengthCheck check = {.flags = flags, .prompt = prompt};
    return text_file_read_checked(path, flags->tokenize ? NULL : check_length, &check, &prompt->text,
                                  &prompt->length);
}

static int read_text(const RunFlags *flags, Prompt *prompt) {
    bool wants_chat = flags->interactive || (!flags->prompt && !flags->prompt_file);
    prompt->interactive = wants_chat && isatty(STDIN_FILENO) && !flags->raw && !flags->tokenize;
    if (flags->prompt) {
        prompt->length = strlen(flags->prompt);
        prompt->text = strdup(flags->prompt);
        return prompt->text ? EXIT_DONE : CONSOLE_FAIL("out of memory");
    }
    if (flags->prompt_file)
        return read_file(flags, flags->prompt_file, prompt);
    if (prompt->interactive)
        return EXIT_DONE;
    int status = isatty(STDIN_FILENO) ? EXIT_DONE : read_file(flags, "-", prompt);
    if (status == EXIT_DONE && prompt->length == 0)
        return CONSOLE_USAGE("give a prompt with -p, -f or --tokens, or pipe one in");
    return status;
}

static int read_schema(const RunFlags *flags, json_t *request) {
    char *text = NULL;
    size_t length;
    if (flags->schema_file && text_file_read(flags->schema_file, &text, &length) != EXIT_DONE) {
        free(text);
        return EXIT_FAILED;
    }
    const char *source = flags->schema_file ? text : flags->schema;
    json_t *schema = json_parse_exactly(source, strlen(source));
    free(text);
    if (!schema)
        return CONSOLE_USAGE("the schema: %s", error_message());
    json_t *format = json_pack("{s:s, s:o}", "type", "json_schema", "schema", schema);
    return json_object_set_new(request, "response_format", format) == 0 ? EXIT_DONE
                                                                        : CONSOLE_FAIL("out of memory");
}

static int read_grammar(const RunFlags *flags, json_t *request) {
    char *text = NULL;
    size_t length;
    int status = flags->grammar_file ? text_file_read(flags->grammar_file, &text, &length) : EXIT_DONE;
    if (status == EXIT_DONE &&
        json_object_set_new(request, "grammar", json_string(text ? text : flags->grammar)) != 0)
        status = CONSOLE_FAIL("the grammar is not valid UTF-8");
    free(text);
    return status;
}

static int read_system_message(const RunFlags *flags, Prompt *prompt) {
    size_t length;
    if (flags->system_file)
        return text_file_read(flags->system_file, &prompt->system, &length);
    if (!flags->system)
        return EXIT_DONE;
    prompt->system = strdup(flags->system);
    return prompt->system ? EXIT_DONE : CONSOLE_FAIL("out of memory");
}

static int add_stop_strings(const RunFlags *flags, json_t *request) {
    json_t *list = json_array();
    if (json_object_set_new(request, "stop", list) != 0)
        return CONSOLE_FAIL("out of memory");
    for (const char *const *text = flags->stop_strings; *text; text++)
        if (json_array_append_new(list, json_string(*text)) != 0)
            return CONSOLE_USAGE("the text of -r is not valid UTF-8");
    return EXIT_DONE;
}

bool prompt_is_constrained(const Prompt *prompt) {
    return json_object_get(prompt->request, "response_format") || json_object_get(prompt->request, "grammar");
}

int prompt_read(const RunFlags *flags, Prompt *prompt) {
    *prompt = (Prompt){.request = flags->request, .time = time(NULL)};
    size_t length;
    int status = flags->schema || flags->schema_file ? read_schema(flags, prompt->request) : EXIT_DONE;
    if (status == EXIT_DONE && (flags->grammar || flags->grammar_file))
        status = read_grammar(flags, prompt->request);
    if (status == EXIT_DONE && flags->template_file)
        status = text_file_read(flags->template_file, &prompt->chat_template, &length);
    if (status == EXIT_DONE && flags->stop_strings[0])
        status = add_stop_strings(flags, prompt->request);
    if (status == EXIT_DONE)
        status = read_system_message(flags, prompt);
    if (status != EXIT_DONE)
        return status;
    return flags->token_list ? parse_token_list(flags->token_list, prompt) : read_text(flags, prompt);
}

static int add_message(json_t *messages, const char *role, const char *text, size_t length) {
    json_t *message = json_pack("{s:s, s:s%}", "role", role, "content", text, length);
    return json_array_append_new(messages, message) == 0
               ? EXIT_DONE
               : CONSOLE_FAIL("the prompt is not valid UTF-8; convert it, or use --raw");
}

int prompt_start_turn(const Prompt *prompt, const offload_vocab *vocab, json_t *messages,
                      offload_turn **turn) {
    json_t *request = json_copy(prompt->request);
    char *text =
        !messages || json_object_set(request, "messages", messages) == 0 ? json_dumps(request, 0) : NULL;
    json_decref(request);
    offload_turn_options options = {.size = sizeof options,
                                    .request = text,
                                    .chat_template = prompt->chat_template,
                                    .time = prompt->time};
    int status =
        text ? console_check(offload_turn_create(vocab, &options, turn)) : CONSOLE_FAIL("out of memory");
    free(text);
    /* A conversation says it for its first question only. */
    if (status == EXIT_DONE && offload_turn_unenforced(*turn) && json_array_size(messages) <= 2)
        console_say("these keywords of the schema are checked only once the answer is finished: %s",
                    offload_turn_unenforced(*turn));
    return status;
}

static int tokenize_as_chat(const offload_vocab *vocab, Prompt *prompt) {
    json_t *messages = json_array();
    int status =
        (prompt->system && add_message(messages, "system", prompt->system, strlen(prompt->system))) ||
        add_message(messages, "user", prompt->text, prompt->length) ||
        prompt_start_turn(prompt, vocab, messages, &prompt->turn);
    json_decref(messages);
    if (status == EXIT_DONE)
        prompt->tokens = offload_turn_prompt(prompt->turn, &prompt->count);
    return status;
}

static int tokenize_as_text(const offload_vocab *vocab, Prompt *prompt) {
    unsigned how = OFFLOAD_TOKENIZE_ADD_ENDS | OFFLOAD_TOKENIZE_PARSE_CONTROL;
    int status = console_check(
        offload_tokenize(vocab, prompt->text, prompt->length, how, &prompt->own_tokens, &prompt->count));
    prompt->tokens = prompt->own_tokens;
    return status ? status : prompt_start_turn(prompt, vocab, NULL, &prompt->turn);
}

int prompt_tokenize(const RunFlags *flags, const offload_vocab *vocab, Prompt *prompt) {
    const char *model = flags->engine.model;
    if (prompt->turn || (flags->token_list && !vocab && !json_object_size(prompt->request)))
        return EXIT_DONE;
    if (flags->token_list)
        return prompt_start_turn(prompt, vocab, NULL, &prompt->turn);
    if (!vocab)
        return CONSOLE_FAIL("%s: the model has no vocabulary; give the prompt as ids with --tokens", model);
    if (flags->raw)
        return tokenize_as_text(vocab, prompt);
    if (prompt->chat_template || offload_vocab_has_chat_template(vocab))
        return prompt->interactive ? EXIT_DONE : tokenize_as_chat(vocab, prompt);
    if (prompt->system || prompt->interactive)
        return CONSOLE_FAIL(
            "%s: the model has no chat template, which %s needs; give one with --chat-template-file", model,
            prompt->system ? "--system" : "a conversation");
    console_say("the model has no chat template; using the prompt as it is, as --raw does");
    return tokenize_as_text(vocab, prompt);
}

void prompt_release(Prompt *prompt) {
    offload_turn_destroy(prompt->turn);
    offload_vocab_close(prompt->early_vocab);
    free(prompt->text);
    free(prompt->system);
    free(prompt->chat_template);
    free(prompt->own_tokens);
}
