/* Generating one reply and printing it. */
#include <unistd.h>

#include "runtime/programs/run/run.h"

/* The answer goes to stdout alone, so that it can be piped. */
typedef struct {
    FILE *stream; /* that has a line open, or NULL */
    bool dim;
    bool ended; /* by the model */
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

/* True if the reply has ended. */
static bool print_events(Printer *printer, offload_turn *turn) {
    offload_event event = {.size = sizeof event};
    while (offload_turn_next_event(turn, &event)) {
        printer->ended = event.kind == OFFLOAD_EVENT_END;
        if (event.kind == OFFLOAD_EVENT_END || event.kind == OFFLOAD_EVENT_STOP)
            return true;
        print(printer, event.kind == OFFLOAD_EVENT_REASONING ? stderr : stdout, event.text, event.length);
    }
    return false;
}

static bool print_id(Printer *printer, const offload_model *model, int32_t token) {
    char text[16];
    if (offload_model_is_end(model, token))
        return true;
    print(printer, stdout, text, (size_t)snprintf(text, sizeof text, printer->stream ? " %d" : "%d", token));
    return false;
}

static offload_status generate(Run *run, offload_turn *turn, Printer *printer, int32_t *tokens,
                               size_t *count) {
    uint64_t limit = (uint64_t)run->flags->limit;
    while (*count < limit && !ferror(stdout) && !outputs_failed(&run->outputs)) {
        int32_t token = offload_sampler_sample(run->sampler, offload_session_logits(run->session));
        offload_status status = turn ? offload_turn_push(turn, token) : OFFLOAD_OK;
        if (status != OFFLOAD_OK ||
            (turn ? print_events(printer, turn) : print_id(printer, run->model, token)))
            return status;
        if (tokens)
            tokens[*count] = token;
        /* Nothing needs the logits that would follow the last token. */
        if (++*count < limit && (status = offload_session_decode(run->session, token)) != OFFLOAD_OK)
            return status;
    }
    return OFFLOAD_OK;
}

offload_status run_prefill(Run *run, const int32_t *tokens, size_t count) {
    for (size_t i = 0; i < count; i++)
        offload_sampler_accept(run->sampler, tokens[i]);
    offload_status status = offload_session_prefill(run->session, tokens, count);
    console_end_progress();
    return status;
}

offload_status run_reply(Run *run, offload_turn *turn, int32_t *tokens, size_t *count) {
    Printer printer = {.dim = isatty(STDERR_FILENO)};
    uint64_t room = run->outputs.info.context - offload_session_length(run->session) + 1,
             limit = (uint64_t)run->flags->limit;
    uint32_t most = (uint32_t)(limit < room ? limit : room);
    *count = 0;
    offload_status status = offload_sampler_constrain(run->sampler, turn, most);
    status = status ? status : generate(run, turn, &printer, tokens, count);
    if (turn && status != OFFLOAD_INVALID && offload_turn_flush(turn) == OFFLOAD_OK)
        print_events(&printer, turn);
    end_line(&printer);
    bool out_of_tokens = status == OFFLOAD_OK || status == OFFLOAD_CONTEXT_FULL;
    run->cut_short = prompt_is_constrained(&run->prompt) && !printer.ended && out_of_tokens;
    if (run->cut_short && run->prompt.interactive)
        console_say(CUT_SHORT);
    run->generated += *count;
    /* The context may have shrunk, if the GPU has failed. */
    offload_model_get_info(run->model, &run->outputs.info);
    if (status != OFFLOAD_CONTEXT_FULL)
        return status;
    console_say("stopped at the end of the context, %u tokens; raise -c for more", run->outputs.info.context);
    return OFFLOAD_OK;
}
