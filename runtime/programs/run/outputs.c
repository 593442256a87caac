/* The files that a run writes besides its answer. */
#include <stdlib.h>

#include "runtime/programs/common/trace_output.h"
#include "runtime/programs/run/run.h"

static int open_output(const RunFlags *flags, const char *path, Output *output) {
    return output_open(path, output) || output_protect(output, flags->prompt_file, "the prompt's file") ||
           output_protect(output, "-", "the run's input") ||
           output_protect(output, flags->system_file, "the system message's file") ||
           output_protect(output, flags->schema_file, "the schema's file") ||
           output_protect(output, flags->grammar_file, "the grammar's file") ||
           output_protect(output, flags->template_file, "the chat template's file");
}

int outputs_open(const RunFlags *flags, Outputs *outputs) {
    *outputs = (Outputs){.info.size = sizeof outputs->info, .wants_details = flags->trace_details};
    return open_output(flags, flags->logits_path, &outputs->logits) ||
           open_output(flags, flags->trace_path, &outputs->trace) ||
           open_output(flags, flags->stats_path, &outputs->stats) ||
           output_protect(&outputs->trace, flags->logits_path, "the file of --logits-out too") ||
           output_protect(&outputs->stats, flags->logits_path, "the file of --logits-out too") ||
           output_protect(&outputs->stats, flags->trace_path, "the file of --trace-out too");
}

static void write_logits(void *user, const float *logits) {
    const Outputs *outputs = user;
    fwrite(logits, sizeof *logits, outputs->info.vocab_size, outputs->logits.stream);
}

static void write_routing(void *user, offload_phase phase, const uint16_t *experts) {
    const Outputs *outputs = user;
    trace_output_add_detailed(&outputs->trace, &outputs->info, phase, experts, outputs->details);
}

static int protect_model(const Output *output, const offload_model *model) {
    if (output->stream && offload_model_has_file(model, fileno(output->stream)))
        return CONSOLE_FAIL("%s: this is a model file, and will not be overwritten", output->path);
    return EXIT_DONE;
}

int outputs_start(Outputs *outputs, const offload_model *model, offload_session_options *session) {
    const offload_model_info *info = &outputs->info;
    if (protect_model(&outputs->logits, model) || protect_model(&outputs->trace, model) ||
        protect_model(&outputs->stats, model) ||
        console_check(offload_model_get_info(model, &outputs->info)) || output_start(&outputs->logits) ||
        output_start(&outputs->trace) || output_start(&outputs->stats))
        return EXIT_FAILED;
    session->user = outputs;
    session->logits = outputs->logits.stream ? write_logits : NULL;
    if (!outputs->trace.stream)
        return EXIT_DONE;
    session->routing = write_routing;
    if (outputs->wants_details && info->moe_layers > 0) {
        outputs->details = calloc(info->moe_layers, sizeof *outputs->details);
        if (!outputs->details)
            return CONSOLE_FAIL("out of memory");
        session->routing_details = outputs->details;
    }
    trace_output_begin(&outputs->trace, model, info);
    return EXIT_DONE;
}

bool outputs_failed(const Outputs *outputs) {
    return (outputs->logits.stream && ferror(outputs->logits.stream)) ||
           (outputs->trace.stream && ferror(outputs->trace.stream));
}

int outputs_close(Outputs *outputs) {
    free(outputs->details);
    /* Each is closed even if an earlier one fails. */
    int logits = output_close(&outputs->logits);
    int trace = output_close(&outputs->trace);
    int stats = output_close(&outputs->stats);
    return logits || trace || stats ? EXIT_FAILED : EXIT_DONE;
}
