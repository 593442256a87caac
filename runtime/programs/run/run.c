/* offload-run: one prompt in, its continuation or its answer out; or a conversation on a terminal. */
#include <stdlib.h>
#include <string.h>

#include "io/base/basics.h"
#include "runtime/programs/run/run.h"

/* A longer prompt is tokenized before the model is opened. */
enum { LONG_TEXT_BYTES = 16 << 10 };
/* These parts of the budget are set aside for what this program allocates once the model is open. */
enum { GRAMMAR_BYTES = 16 << 20, CONVERSATION_BYTES = 16 << 20 };

static int tokenize_without_model(Run *run) {
    return prompt_open_vocab(run->flags, &run->prompt) ||
           prompt_tokenize(run->flags, run->prompt.early_vocab, &run->prompt);
}

static int open_model(Run *run) {
    offload_model_options options = run->flags->engine.options;
    const json_t *request = run->prompt.request;
    if (prompt_is_constrained(&run->prompt) || json_object_get(request, "thinking_budget"))
        options.caller_bytes += GRAMMAR_BYTES;
    if (run->prompt.interactive)
        options.caller_bytes += CONVERSATION_BYTES;
    double start = clock_seconds();
    int status = console_check(offload_model_open(run->flags->engine.model, &options, &run->model));
    run->load_seconds = clock_seconds() - start;
    return status;
}

static int prepare(Run *run) {
    const RunFlags *flags = run->flags;
    offload_sampling sampling;
    offload_session_options session = {
        .size = sizeof session, .progress = console_progress, .cancel = console_interrupted};
    /* Tokenizing a long text takes more memory than an open model leaves of the budget. */
    return (run->prompt.length > LONG_TEXT_BYTES && tokenize_without_model(run)) || open_model(run) ||
           prompt_tokenize(flags, offload_model_vocab(run->model), &run->prompt) ||
           sampling_flags_apply(&flags->sampling, run->model, &sampling) ||
           console_check(offload_sampler_create(run->model, &sampling, &run->sampler)) ||
           outputs_start(&run->outputs, run->model, &session) ||
           console_check(offload_session_create(run->model, &session, &run->session));
}

static int answer(Run *run) {
    int32_t *tokens = malloc((run->outputs.info.context + (size_t)1) * sizeof *tokens);
    if (!tokens)
        return CONSOLE_FAIL("out of memory");
    offload_status status = run_prefill(run, run->prompt.tokens, run->prompt.count);
    if (status == OFFLOAD_OK) {
        memcpy(tokens, run->prompt.tokens, run->prompt.count * sizeof *tokens);
        status = run_reply(run, run->prompt.turn, tokens, &(size_t){0});
    }
    free(tokens);
    return status == OFFLOAD_CANCELLED ? EXIT_DONE : console_check(status);
}

static int run_model(Run *run) {
    console_catch_interrupts();
    int status = outputs_open(run->flags, &run->outputs);
    if (status == EXIT_DONE)
        status = prepare(run);
    if (status == EXIT_DONE)
        status = run->prompt.interactive ? run_chat(run) : answer(run);
    if (status == EXIT_DONE)
        status = outputs_report(&run->outputs, run->model, run->load_seconds, run->generated);
    if (status == EXIT_DONE && run->cut_short && !run->prompt.interactive)
        status = CONSOLE_FAIL(CUT_SHORT);
    return outputs_close(&run->outputs) == EXIT_DONE ? status : EXIT_FAILED;
}

static int print_token_ids(Run *run) {
    int status = tokenize_without_model(run);
    for (size_t i = 0; status == EXIT_DONE && i < run->prompt.count; i++)
        printf(i ? " %d" : "%d", run->prompt.tokens[i]);
    if (status == EXIT_DONE)
        putchar('\n');
    return status;
}

static int run_prompt(const RunFlags *flags) {
    Run run = {.flags = flags};
    int status = prompt_read(flags, &run.prompt);
    if (status == EXIT_DONE)
        status = flags->tokenize ? print_token_ids(&run) : run_model(&run);
    offload_sampler_destroy(run.sampler);
    prompt_release(&run.prompt);
    offload_session_destroy(run.session);
    offload_model_close(run.model);
    return status;
}

static int run_command(const RunFlags *flags) {
    if (flags->cache_list || flags->cache_remove)
        return run_downloads(flags);
    if (flags->self_test)
        return run_self_test(flags);
    if (flags->plan.wanted)
        return plan_run(&flags->plan, flags->engine.model, &flags->engine.options, flags->stats_path);
    return run_prompt(flags);
}

int main(int argc, char **argv) {
    RunFlags flags;
    console_start("offload-run");
    int status = run_parse_flags(argc, argv, &flags);
    if (status == EXIT_DONE && !flags.help && !flags.version)
        status = run_command(&flags);
    json_decref(flags.request);
    status = console_finish(status);
    console_honour_interrupt();
    return status;
}
