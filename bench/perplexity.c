/* offload-bench perplexity: how well a model predicts a text, to put a figure on what a setting loses. */
#include <math.h>
#include <stdlib.h>

#include "bench/command_line.h"

enum { DEFAULT_WINDOW = 512 };

typedef struct {
    const char *file;
    uint32_t windows;
    bool json, help;
} PerplexityFlags;

static const Flag flags[] = {
    {"-f, --file", "FILE", flag_text, offsetof(PerplexityFlags, file), "the text"},
    {"--chunks", "N", flag_count, offsetof(PerplexityFlags, windows), "stop after this many windows (all)"},
    {"--json", NULL, flag_switch, offsetof(PerplexityFlags, json), "print JSON"},
    {"-h, --help", NULL, flag_switch, offsetof(PerplexityFlags, help), "this text"},
    {0},
};

static const char usage[] =
    "Usage: offload-bench perplexity -m MODEL -f FILE [-c 512] [--chunks N] [--json] [FLAG]...\n\n"
    "Cuts the text into windows of -c tokens and scores the second half of each, so that\n"
    "every scored token has context before it.";

typedef struct {
    offload_model_info info;
    const int32_t *window;
    uint32_t position; /* of the token whose logits come next */
    uint64_t scored;
    double loss, loss_squares;
} Score;

/* Adds the cross-entropy of the token that really came next, if that lies in the second half of the window.
 */
static void score_next_token(void *user, const float *logits) {
    Score *score = user;
    score->position++;
    uint32_t next = score->position;
    if (next < score->info.context / 2 || next == score->info.context)
        return;
    float best = logits[0];
    for (uint32_t i = 1; i < score->info.vocab_size; i++)
        best = fmaxf(best, logits[i]);
    double total = 0;
    for (uint32_t i = 0; i < score->info.vocab_size; i++)
        total += expf(logits[i] - best);
    double loss = log(total) + best - logits[score->window[next]];
    score->scored++;
    score->loss += loss;
    score->loss_squares += loss * loss;
}

static int score_windows(offload_session *session, const int32_t *tokens, size_t count, uint32_t most,
                         Score *score) {
    size_t length = score->info.context;
    size_t windows = count / length;
    if (windows == 0 || length < 2)
        return CONSOLE_FAIL("the text has %zu tokens, too few for a window of %zu; give more, or change -c",
                            count, length);
    if (most > 0 && most < windows)
        windows = most;
    for (size_t i = 0; i < windows; i++) {
        console_progress(NULL, OFFLOAD_STAGE_PREFILL, i * length, windows * length);
        score->window = tokens + i * length;
        score->position = 0;
        if (console_check(offload_session_truncate(session, 0)) ||
            console_check(offload_session_prefill(session, score->window, length)))
            return EXIT_FAILED;
    }
    console_end_progress();
    return EXIT_DONE;
}

static int print_score(const Score *score, bool json) {
    double count = (double)score->scored;
    double mean = score->loss / count;
    double error = exp(mean) * sqrt(fmax(score->loss_squares / count - mean * mean, 0) / count);
    if (json)
        return output_json(json_pack("{s:f,s:f,s:I}", "perplexity", exp(mean), "standard_error", error,
                                     "tokens", (json_int_t)score->scored));
    printf("perplexity %.4f +/- %.4f over %.0f tokens\n", exp(mean), error, count);
    return EXIT_DONE;
}

int bench_perplexity(int argc, char **argv) {
    PerplexityFlags own = {0};
    EngineFlags engine;
    Command command = {.usage = usage, .flags = flags, .values = &own, .help = &own.help};
    int status = parse_with_model(argc, argv, command, &engine);
    if (status != EXIT_DONE || own.help)
        return status;
    if (!own.file)
        return CONSOLE_USAGE("name a text with -f");
    if (engine.options.context == 0)
        engine.options.context = DEFAULT_WINDOW;

    Score score = {.info.size = sizeof score.info};
    offload_session_options options = {.size = sizeof options, .logits = score_next_token, .user = &score};
    offload_model *model;
    offload_session *session = NULL;
    int32_t *tokens = NULL;
    size_t count = 0;
    status = console_check(offload_model_open(engine.model, &engine.options, &model)) ||
             console_check(offload_model_get_info(model, &score.info)) ||
             tokenize_raw(model, NULL, own.file, &tokens, &count) ||
             console_check(offload_session_create(model, &options, &session)) ||
             score_windows(session, tokens, count, own.windows, &score) || print_score(&score, own.json);
    offload_free(tokens);
    offload_session_destroy(session);
    offload_model_close(model);
    return status;
}
