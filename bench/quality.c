/* offload-bench quality: what an inexact setting costs and saves. The text is fed token by token, as a reply
 * would be. In one batch, a preference for cached experts would look free. */
#include "bench/quality.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "io/base/basics.h"
#include "runtime/programs/common/output_file.h"
#include "runtime/programs/common/unnamed_file.h"

enum { DEFAULT_PROMPT = 64, DEFAULT_TOKENS = 512 };

typedef struct {
    float each[MAX_STRENGTHS];
    size_t count;
} Strengths;

typedef struct {
    const char *file, *svg;
    uint32_t prompt, tokens;
    Strengths strengths;
    bool json, help;
} QualityFlags;

static const char *parse_strengths(const Flag *flag, const char *text, void *to) {
    static const char expected[] = "up to 16 numbers from 0 to 1, with commas between them";
    Strengths *strengths = to;
    char copy[256];
    if (snprintf(copy, sizeof copy, "%s", text) >= (int)sizeof copy)
        return expected;
    strengths->count = 0;
    for (char *rest = copy; rest; strengths->count++)
        if (strengths->count == MAX_STRENGTHS ||
            flag_strength(flag, strsep(&rest, ","), &strengths->each[strengths->count]))
            return expected;
    return NULL;
}

static const Flag flags[] = {
    {"-f, --file", "FILE", flag_text, offsetof(QualityFlags, file), "the text"},
    {"--strengths", "X,...", parse_strengths, offsetof(QualityFlags, strengths),
     "the values of --prefer-cached to try (0.25,0.5,0.75,1; with a quantised KV cache, 0)"},
    {"--prompt", "N", flag_positive, offsetof(QualityFlags, prompt),
     "tokens to read first, as a prompt (64)"},
    {"-n, --tokens", "N", flag_positive, offsetof(QualityFlags, tokens),
     "the most tokens to score after it (512)"},
    {"--json", NULL, flag_switch, offsetof(QualityFlags, json), "print JSON"},
    {"--svg", "FILE", flag_text, offsetof(QualityFlags, svg), "draw the misses against the divergence"},
    {"-h, --help", NULL, flag_switch, offsetof(QualityFlags, help), "this text"},
    {0},
};

static const char usage[] =
    "Usage: offload-bench quality -m MODEL -f FILE [--cache-slots N] [--kv-bits N] [FLAG]...\n\n"
    "Feeds a text to the exact model token by token, and then again for each strength of\n"
    "--prefer-cached. Only those later runs use --kv-bits or --kv-type q8_0.";

typedef struct {
    QualityFlags flags;
    EngineFlags engine;
    Output svg;
    QualityReport report;
    int32_t *tokens;
    uint32_t vocab_size;
    /* The exact model's log probabilities are too large to hold beside a model that fills its budget, so they
     * lie in a file. The two rows are for one token. */
    FILE *exact_file;
    float *exact, *own;
} QualityBench;

/* Writes log probabilities, and returns the likeliest token. */
static uint32_t log_softmax(float *out, const float *logits, uint32_t count) {
    uint32_t best = 0;
    for (uint32_t i = 1; i < count; i++)
        best = logits[i] > logits[best] ? i : best;
    double total = 0;
    for (uint32_t i = 0; i < count; i++)
        total += expf(logits[i] - logits[best]);
    float offset = logits[best] + (float)log(total);
    for (uint32_t i = 0; i < count; i++)
        out[i] = logits[i] - offset;
    return best;
}

/* Adds one token to the run's sums. The exact run also records its log probabilities for the others. */
static int score_token(QualityBench *bench, QualityRun *run, const float *logits, int32_t next) {
    uint32_t count = bench->vocab_size;
    uint32_t best = log_softmax(bench->own, logits, count);
    run->perplexity -= bench->own[next];
    if (run == bench->report.runs) {
        run->agreement++;
        if (fwrite(bench->own, sizeof(float), count, bench->exact_file) != count)
            return CONSOLE_FAIL("cannot store the exact model's logits: %s; lower -n", strerror(errno));
        return EXIT_DONE;
    }
    if (fread(bench->exact, sizeof(float), count, bench->exact_file) != count)
        return CONSOLE_FAIL("cannot read the exact model's logits back");
    uint32_t exact_best = 0;
    for (uint32_t i = 0; i < count; i++) {
        run->divergence += expf(bench->exact[i]) * (bench->exact[i] - bench->own[i]);
        exact_best = bench->exact[i] > bench->exact[exact_best] ? i : exact_best;
    }
    if (best == exact_best)
        run->agreement++;
    return EXIT_DONE;
}

/* Reads the text and takes memory, once the first model is open. */
static int prepare(QualityBench *bench, const offload_model *model) {
    offload_model_info info = {.size = sizeof info};
    size_t count;
    if (console_check(offload_model_get_info(model, &info)) ||
        tokenize_raw(model, NULL, bench->flags.file, &bench->tokens, &count))
        return EXIT_FAILED;
    if (bench->svg.stream && offload_model_has_file(model, fileno(bench->svg.stream)))
        return CONSOLE_FAIL("%s: this is a model file, and will not be overwritten", bench->svg.path);
    /* The last token is only predicted. */
    size_t fed = min_u64(subtract(count, 1), info.context);
    if (fed <= bench->flags.prompt)
        return CONSOLE_FAIL("after a prompt of %u tokens, nothing is left of the text (%zu tokens) or of -c",
                            bench->flags.prompt, count);
    bench->report.tokens = min_u64(bench->flags.tokens, fed - bench->flags.prompt);
    bench->report.cache_slots = info.cache_slots;
    bench->report.experts = info.moe_layers * info.experts;
    bench->vocab_size = info.vocab_size;
    bench->exact = calloc(info.vocab_size, sizeof(float));
    bench->own = calloc(info.vocab_size, sizeof(float));
    if (!bench->exact || !bench->own)
        return CONSOLE_FAIL("out of memory");
    int descriptor = unnamed_file_create();
    bench->exact_file = descriptor >= 0 ? fdopen(descriptor, "w+") : NULL;
    if (!bench->exact_file)
        return CONSOLE_FAIL("cannot make a temporary file in the cache folder: %s", strerror(errno));
    return EXIT_DONE;
}

static int feed_text(QualityBench *bench, QualityRun *run, offload_model *model, offload_session *session) {
    uint32_t count = bench->report.tokens;
    const int32_t *scored = bench->tokens + bench->flags.prompt;
    if (console_check(offload_session_prefill(session, bench->tokens, bench->flags.prompt)))
        return EXIT_FAILED;
    for (uint32_t i = 0; i < count; i++) {
        console_progress(NULL, OFFLOAD_STAGE_PREFILL, i, count);
        if (console_check(offload_session_decode(session, scored[i])) ||
            score_token(bench, run, offload_session_logits(session), scored[i + 1]))
            return EXIT_FAILED;
    }
    console_end_progress();
    if (fseek(bench->exact_file, 0, SEEK_SET) != 0)
        return CONSOLE_FAIL("cannot store the exact model's logits: %s; lower -n", strerror(errno));
    offload_stats stats = {.size = sizeof stats};
    offload_model_get_stats(model, OFFLOAD_PHASE_DECODE, &stats);
    run->misses = (double)(stats.misses + stats.prefetched) / count;
    run->bytes_read = (double)stats.bytes_read / count;
    run->tokens_per_second = count / stats.seconds;
    run->divergence = fmax(run->divergence / count, 0);
    run->agreement /= count;
    run->perplexity = exp(run->perplexity / count);
    return EXIT_DONE;
}

/* Each run opens the model anew, so that it starts with the same empty cache. */
static int add_run(QualityBench *bench, float strength, offload_kv_type kv_type) {
    QualityRun *run = &bench->report.runs[bench->report.run_count++];
    *run = (QualityRun){.strength = strength, .kv_type = kv_type};
    offload_model_options options = bench->engine.options;
    options.prefer_cached = strength;
    options.kv_type = kv_type;
    if (options.context == 0)
        options.context =
            min_u64((uint64_t)bench->flags.prompt + bench->flags.tokens, OFFLOAD_MAX_DEFAULT_CONTEXT);
    offload_session_options session_options = {.size = sizeof session_options, .cancel = console_interrupted};
    offload_model *model;
    offload_session *session = NULL;
    int status = console_check(offload_model_open(bench->engine.model, &options, &model));
    if (status == EXIT_DONE && !bench->tokens)
        status = prepare(bench, model);
    if (status == EXIT_DONE)
        status = console_check(offload_session_create(model, &session_options, &session));
    if (status == EXIT_DONE)
        status = feed_text(bench, run, model, session);
    offload_session_destroy(session);
    offload_model_close(model);
    return status;
}

static int run_all(QualityBench *bench) {
    offload_kv_type kv_type = bench->engine.options.kv_type;
    bool quantised = kv_type != OFFLOAD_KV_F16 && kv_type != OFFLOAD_KV_F32;
    Strengths strengths = bench->flags.strengths;
    if (strengths.count == 0 && (quantised || bench->engine.options.prefer_cached > 0))
        strengths = (Strengths){.each = {bench->engine.options.prefer_cached}, .count = 1};
    else if (strengths.count == 0)
        strengths = (Strengths){.each = {0.25f, 0.5f, 0.75f, 1}, .count = 4};
    int status = add_run(bench, 0, quantised ? OFFLOAD_KV_F16 : kv_type);
    for (size_t i = 0; i < strengths.count && status == EXIT_DONE; i++)
        status = add_run(bench, strengths.each[i], kv_type);
    return status;
}

static int report(QualityBench *bench) {
    if (!bench->flags.json)
        quality_print_table(&bench->report);
    else if (quality_print_json(&bench->report))
        return EXIT_FAILED;
    fflush(stdout);
    int status = output_start(&bench->svg);
    if (status == EXIT_DONE && bench->svg.stream)
        quality_draw_svg(&bench->report, bench->svg.stream);
    return status;
}

int bench_quality(int argc, char **argv) {
    QualityBench bench = {.flags = {.prompt = DEFAULT_PROMPT, .tokens = DEFAULT_TOKENS}};
    Command command = {.usage = usage, .flags = flags, .values = &bench.flags, .help = &bench.flags.help};
    int status = parse_with_model(argc, argv, command, &bench.engine);
    if (status != EXIT_DONE || bench.flags.help)
        return status;
    if (!bench.flags.file)
        return CONSOLE_USAGE("name a text with -f");
    if (bench.flags.strengths.count > 0 && bench.engine.options.prefer_cached > 0)
        return CONSOLE_USAGE("give --strengths or --prefer-cached, not both");
    bench.report.model = bench.engine.model;
    status = output_open(bench.flags.svg, &bench.svg);
    if (status == EXIT_DONE)
        status = output_protect(&bench.svg, bench.flags.file, "the text");
    if (status == EXIT_DONE)
        status = run_all(&bench);
    if (status == EXIT_DONE)
        status = report(&bench);
    if (bench.exact_file)
        fclose(bench.exact_file);
    free(bench.exact);
    free(bench.own);
    offload_free(bench.tokens);
    return output_close(&bench.svg) == EXIT_DONE ? status : EXIT_FAILED;
}
