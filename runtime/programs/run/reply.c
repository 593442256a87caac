/* Generating one reply and printing it. */
#include <unistd.h>

#include "runtime/programs/run/run.h"

/* The answer goes to stdout alone, so that it can be piped. */
typedef struct {
    FILE *stream; /* the stream whose last line is unfinished, or NULL */
    bool dim;     /* thinking is printed in a dim colour */
    const Run *run;
    bool prints_ids;
    size_t count; /* of tokens */
} Printer;

static void end_line(Printer *printer) {
    if (printer->stream) {
        fputc('\n', printer->stream);
        fflush(printer->stream);
    }
    printer->stream = NULL;
}

static void print(Printer *printer, FILE *stream, const char *text, size_t length) {
    bool dim = printer->dim && stream == stderr;
    if (printer->stream != stream)
        end_line(printer);
    fputs(dim ? "\033[2m" : "", stream);
    fwrite(text, 1, length, stream);
    fputs(dim ? "\033[0m" : "", stream);
    fflush(stream);
    printer->stream = text[length - 1] == '\n' ? NULL : stream;
}

static void print_event(void *user, const offload_event *event) {
    if (event->kind != OFFLOAD_EVENT_END && event->kind != OFFLOAD_EVENT_STOP)
        print(user, event->kind == OFFLOAD_EVENT_REASONING ? stderr : stdout, event->text, event->length);
}

static void take_token(void *user, int32_t token, const float *logits) {
    (void)logits;
    Printer *printer = user;
    char text[16];
    printer->count++;
    if (printer->prints_ids && !offload_model_is_end(printer->run->model, token))
        print(printer, stdout, text,
              (size_t)snprintf(text, sizeof text, printer->stream ? " %d" : "%d", token));
}

/* Runs a reply to its end, and stores how it ended in `state`. */
static offload_status generate(Run *run, const offload_reply_options *options, offload_reply_state *state) {
    offload_reply *reply;
    offload_status status = offload_reply_create(options, &reply);
    if (status != OFFLOAD_OK)
        return status;
    while (status == OFFLOAD_OK && offload_reply_get_state(reply) == OFFLOAD_REPLY_RUNNING &&
           !ferror(stdout) && !outputs_failed(&run->outputs))
        status = offload_reply_advance(&reply, 1);
    offload_reply_cut(reply);
    *state = offload_reply_get_state(reply);
    if (status == OFFLOAD_OK)
        status = offload_reply_status(reply);
    offload_reply_destroy(reply);
    return status;
}

/* Returns what stopped a reply before the model ended it, or NULL. */
static const char *cause_of_cut(offload_status status, offload_reply_state state) {
    if (status == OFFLOAD_CANCELLED)
        return "Ctrl-C";
    if (status == OFFLOAD_CONTEXT_FULL)
        return "the end of the context";
    return state == OFFLOAD_REPLY_CUT ? "-n" : NULL;
}

offload_status run_prefill(Run *run, const int32_t *tokens, size_t count) {
    for (size_t i = 0; i < count; i++)
        offload_sampler_accept(run->sampler, tokens[i]);
    offload_status status = offload_session_prefill(run->session, tokens, count);
    console_end_progress();
    return status;
}

offload_status run_reply(Run *run, offload_turn *turn, int32_t *tokens, size_t *count) {
    Printer printer = {.dim = isatty(STDERR_FILENO), .run = run, .prints_ids = !turn};
    offload_reply_options options = {.size = sizeof options,
                                     .session = run->session,
                                     .sampler = run->sampler,
                                     .turn = turn,
                                     .tokens = tokens,
                                     .prompt_count = offload_session_length(run->session),
                                     .max_tokens = run->flags->limit < 0 ? 0 : (size_t)run->flags->limit,
                                     .biases = run->flags->biases,
                                     .bias_count = run->flags->bias_count,
                                     .on_token = take_token,
                                     .on_event = print_event,
                                     .user = &printer};
    offload_reply_state state = OFFLOAD_REPLY_CUT;
    offload_status status = run->flags->limit == 0 ? OFFLOAD_OK : generate(run, &options, &state);
    end_line(&printer);
    /* The token that ends a reply is no part of its text. */
    *count = state == OFFLOAD_REPLY_CUT ? printer.count : printer.count - 1;
    bool out_of_tokens = status == OFFLOAD_OK || status == OFFLOAD_CONTEXT_FULL;
    run->cut_short = prompt_is_constrained(&run->prompt) && state != OFFLOAD_REPLY_ENDED && out_of_tokens;
    if (run->cut_short && run->prompt.interactive)
        console_say(CUT_SHORT);
    run->cut_by = cause_of_cut(status, state);
    run->generated += *count;
    /* The context may have shrunk, if the GPU has failed. */
    offload_model_get_info(run->model, &run->outputs.info);
    if (status != OFFLOAD_CONTEXT_FULL)
        return status;
    console_say("stopped at the end of the context, %u tokens; raise -c for more", run->outputs.info.context);
    return OFFLOAD_OK;
}
