/* offload-run: one prompt in, its continuation or its answer out. */
#include "runtime/cli/run.h"

#include <errno.h>
#include <string.h>

enum { LONG_TEXT_BYTES = 16 << 10 };

typedef struct {
    const RunFlags *flags;
    Prompt prompt;
    Outputs outputs;
    offload_model *model;
    offload_session *session;
    offload_sampler *sampler;
    offload_text_stream *text; /* NULL if the model has no vocabulary */
    double load_seconds;
    uint64_t generated;
    bool line_open;
} Run;

static void print_text(Run *run, const char *text, size_t length) {
    if (length == 0)
        return;
    fwrite(text, 1, length, stdout);
    run->line_open = text[length - 1] != '\n';
}

static void print_token(Run *run, int32_t token) {
    if (run->text) {
        size_t length;
        const char *text = offload_text_stream_push(run->text, token, &length);
        print_text(run, text, length);
    } else {
        printf(run->line_open ? " %d" : "%d", token);
        run->line_open = true;
    }
    fflush(stdout);
}

static void end_text(Run *run) {
    if (run->text) {
        size_t length;
        const char *text = offload_text_stream_flush(run->text, &length);
        print_text(run, text, length);
    }
    if (run->line_open)
        putchar('\n');
    fflush(stdout);
}

static offload_status generate(Run *run) {
    uint64_t limit = (uint64_t)run->flags->limit;
    while (run->generated < limit && !ferror(stdout) && !outputs_failed(&run->outputs)) {
        int32_t token = offload_sampler_sample(run->sampler, offload_session_logits(run->session));
        if (offload_model_is_end(run->model, token))
            break;
        print_token(run, token);
        /* Nothing needs the logits that would follow the last token. */
        offload_status status =
            ++run->generated < limit ? offload_session_decode(run->session, token) : OFFLOAD_OK;
        if (status != OFFLOAD_OK)
            return status;
    }
    return OFFLOAD_OK;
}

static int tokenize_without_model(const RunFlags *flags, Prompt *prompt) {
    offload_vocab *vocab;
    int status = console_check(offload_vocab_open(flags->engine.model, &vocab)) ||
                 prompt_tokenize(flags, vocab, prompt);
    offload_vocab_close(vocab);
    return status;
}

static int prepare(Run *run) {
    const RunFlags *flags = run->flags;
    /* Tokenizing a long text takes more memory than an open model leaves of the budget. */
    if (run->prompt.length > LONG_TEXT_BYTES && tokenize_without_model(flags, &run->prompt))
        return EXIT_FAILED;
    double start = console_seconds();
    if (console_check(offload_model_open(flags->engine.model, &flags->engine.options, &run->model)))
        return EXIT_FAILED;
    run->load_seconds = console_seconds() - start;
    const offload_vocab *vocab = offload_model_vocab(run->model);
    offload_sampling sampling;
    offload_session_options session = {
        .size = sizeof session, .progress = console_progress, .cancel = console_interrupted};
    return prompt_tokenize(flags, vocab, &run->prompt) ||
           sampling_flags_apply(&flags->sampling, run->model, &sampling) ||
           console_check(offload_sampler_create(run->model, &sampling, &run->sampler)) ||
           (vocab && console_check(offload_text_stream_create(
                         vocab, run->prompt.templated ? OFFLOAD_TEXT_START : 0, &run->text))) ||
           outputs_start(&run->outputs, run->model, &session) ||
           console_check(offload_session_create(run->model, &session, &run->session));
}

static int answer(Run *run) {
    for (size_t i = 0; i < run->prompt.count; i++)
        offload_sampler_accept(run->sampler, run->prompt.tokens[i]);
    offload_status status = offload_session_prefill(run->session, run->prompt.tokens, run->prompt.count);
    console_end_progress();
    if (status == OFFLOAD_OK) {
        status = generate(run);
        end_text(run);
        if (status == OFFLOAD_CONTEXT_FULL) {
            console_say("stopped at the end of the context, %u tokens; raise -c for more",
                        run->outputs.info.context);
            status = OFFLOAD_OK;
        }
    }
    if (status != OFFLOAD_OK && status != OFFLOAD_CANCELLED)
        return console_check(status);
    return outputs_report(&run->outputs, run->model, run->load_seconds, run->generated);
}

static int run_model(const RunFlags *flags) {
    Run run = {.flags = flags};
    int status = prompt_read(flags, &run.prompt);
    console_catch_interrupts();
    status = status ? status : outputs_open(flags, &run.outputs);
    status = status ? status : prepare(&run);
    status = status ? status : answer(&run);
    if (outputs_close(&run.outputs) != EXIT_DONE)
        status = EXIT_FAILED;
    offload_text_stream_destroy(run.text);
    offload_sampler_destroy(run.sampler);
    offload_session_destroy(run.session);
    offload_model_close(run.model);
    prompt_release(&run.prompt);
    return status;
}

static int print_token_ids(const RunFlags *flags) {
    Prompt prompt;
    int status = prompt_read(flags, &prompt);
    status = status ? status : tokenize_without_model(flags, &prompt);
    for (size_t i = 0; status == EXIT_DONE && i < prompt.count; i++)
        printf(i ? " %d" : "%d", prompt.tokens[i]);
    if (status == EXIT_DONE)
        putchar('\n');
    prompt_release(&prompt);
    return status;
}

int main(int argc, char **argv) {
    RunFlags flags;
    console_start("offload-run");
    int status = run_parse_flags(argc, argv, &flags);
    if (status == EXIT_DONE && !flags.help && !flags.version)
        status = flags.plan       ? run_plan(&flags.engine)
                 : flags.tokenize ? print_token_ids(&flags)
                                  : run_model(&flags);
    errno = 0;
    if (fflush(stdout) != 0 || ferror(stdout))
        status = CONSOLE_FAIL("cannot write to stdout: %s", errno ? strerror(errno) : "it is closed or full");
    console_honour_interrupt();
    return status;
}
