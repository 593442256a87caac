/* offload-bench turns: a long prompt and then shorter turns in one session, as an agent makes them. */
#include <stdlib.h>

#include "bench/command_line.h"
#include "io/base/basics.h"

typedef struct {
    const char *file;
    uint32_t first, later, reply, turns;
    bool json, help;
} TurnFlags;

static const Flag flags[] = {
    {"-f, --file", "FILE", flag_text, offsetof(TurnFlags, file), "the text, repeated as often as needed"},
    {"--first", "N", flag_count, offsetof(TurnFlags, first), "tokens of the first prompt (20000)"},
    {"--later", "N", flag_count, offsetof(TurnFlags, later), "tokens of each later one (500)"},
    {"-n, --n-predict", "N", flag_count, offsetof(TurnFlags, reply), "tokens to decode after each (64)"},
    {"--turns", "N", flag_count, offsetof(TurnFlags, turns), "the number of prompts (4)"},
    {"--json", NULL, flag_switch, offsetof(TurnFlags, json), "print JSON"},
    {"-h, --help", NULL, flag_switch, offsetof(TurnFlags, help), "this text"},
    {0},
};

static const char usage[] =
    "Usage: offload-bench turns -m MODEL -f FILE [FLAG]...\n\n"
    "Times each turn of a conversation. Its prompts and replies are all taken from the text.";

typedef struct {
    const TurnFlags *flags;
    offload_session *session;
    int32_t *tokens;
    size_t position;
    json_t *results; /* NULL to print them as they come */
} BenchConversation;

static int take_turn(BenchConversation *talk, uint32_t prompt) {
    size_t context = talk->position;
    double start = clock_seconds();
    if (console_check(offload_session_prefill(talk->session, talk->tokens + talk->position, prompt)))
        return EXIT_FAILED;
    talk->position += prompt;
    double prefilled = clock_seconds();
    for (uint32_t i = 0; i < talk->flags->reply; i++)
        if (console_check(offload_session_decode(talk->session, talk->tokens[talk->position + i])))
            return EXIT_FAILED;
    talk->position += talk->flags->reply;
    double wait = prefilled - start;
    double decode_rate = talk->flags->reply / (clock_seconds() - prefilled);
    if (!talk->results) {
        printf("%u tokens after %zu: %.2f s, %.1f tok/s; decode %.1f tok/s\n", prompt, context, wait,
               prompt / wait, decode_rate);
        return EXIT_DONE;
    }
    json_t *result =
        json_pack("{sI sI sf sf}", "context", (json_int_t)context, "prompt_tokens", (json_int_t)prompt,
                  "prefill_tok_s", prompt / wait, "decode_tok_s", decode_rate);
    return json_array_append_new(talk->results, result) == 0 ? EXIT_DONE : CONSOLE_FAIL("out of memory");
}

/* Lengthens the text's `count` tokens to `wanted` by repeating them. */
static int repeat_text(BenchConversation *talk, size_t count, size_t wanted) {
    if (count == 0)
        return CONSOLE_FAIL("%s holds no text", talk->flags->file);
    int32_t *tokens = realloc(talk->tokens, wanted * sizeof *tokens);
    if (!tokens)
        return CONSOLE_FAIL("out of memory");
    for (size_t i = count; i < wanted; i++)
        tokens[i] = tokens[i - count];
    talk->tokens = tokens;
    return EXIT_DONE;
}

int bench_turns(int argc, char **argv) {
    TurnFlags own = {.first = 20000, .later = 500, .reply = 64, .turns = 4};
    EngineFlags engine;
    Command command = {.usage = usage, .flags = flags, .values = &own, .help = &own.help};
    int status = parse_with_model(argc, argv, command, &engine);
    if (status != EXIT_DONE || own.help)
        return status;
    if (!own.file || !own.first || !own.later || !own.reply || !own.turns)
        return CONSOLE_USAGE("name a text with -f, and give no count of 0");
    double total = (double)own.first - own.later + own.turns * ((double)own.later + own.reply);
    if (total > (engine.options.context ? engine.options.context : UINT32_MAX))
        return CONSOLE_USAGE("the %.0f tokens of these turns do not fit in the context", total);
    if (engine.options.context == 0)
        engine.options.context = (uint32_t)total;

    BenchConversation talk = {.flags = &own, .results = own.json ? json_array() : NULL};
    offload_session_options options = {.size = sizeof options};
    offload_model *model;
    size_t count = 0;
    status = console_check(offload_model_open(engine.model, &engine.options, &model)) ||
             tokenize_raw(model, NULL, own.file, &talk.tokens, &count) ||
             repeat_text(&talk, count, (size_t)total) ||
             console_check(offload_session_create(model, &options, &talk.session));
    for (uint32_t turn = 0; status == EXIT_DONE && turn < own.turns; turn++)
        status = take_turn(&talk, turn == 0 ? own.first : own.later);
    if (status == EXIT_DONE && own.json)
        status = output_json(json_incref(talk.results));
    json_decref(talk.results);
    free(talk.tokens);
    offload_session_destroy(talk.session);
    offload_model_close(model);
    return status;
}
