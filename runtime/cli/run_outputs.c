/* The files that a run writes besides its answer. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/cli/run.h"

/* A slip of the hand must not cost a download of many gigabytes. */
static bool holds_a_model(const char *path) {
    struct stat info;
    char head[10];
    FILE *file = stat(path, &info) == 0 && S_ISREG(info.st_mode) ? fopen(path, "rbe") : NULL;
    if (!file)
        return false;
    bool whole = fread(head, sizeof head, 1, file) == 1;
    fclose(file);
    return whole && (memcmp(head, "GGUF", 4) == 0 || memcmp(head, "OFFLPACK", 8) == 0 ||
                     memcmp(head + 4, "\0\0\0\0{\"", 6) == 0);
}

static int open_output(const char *path, Output *output) {
    *output = (Output){.path = path};
    if (!path)
        return EXIT_DONE;
    if (holds_a_model(path))
        return CONSOLE_FAIL("%s: this is a model file, and will not be overwritten", path);
    output->created = access(path, F_OK) != 0;
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0 || !(output->stream = fdopen(fd, "wb")))
        return CONSOLE_FAIL("%s: cannot write: %s", path, strerror(errno));
    return EXIT_DONE;
}

int outputs_open(const RunFlags *flags, Outputs *outputs) {
    *outputs = (Outputs){.info.size = sizeof outputs->info};
    int status = open_output(flags->logits_path, &outputs->logits);
    status = status ? status : open_output(flags->trace_path, &outputs->trace);
    return status ? status : open_output(flags->stats_path, &outputs->stats);
}

static void write_logits(void *user, const float *logits) {
    const Outputs *outputs = user;
    fwrite(logits, sizeof *logits, outputs->info.vocab_size, outputs->logits.stream);
}

static void write_routing(void *user, offload_phase phase, const uint16_t *experts) {
    const Outputs *outputs = user;
    FILE *stream = outputs->trace.stream;
    fputc(phase == OFFLOAD_PHASE_PREFILL ? 'p' : 'd', stream);
    for (uint32_t i = 0; i < outputs->info.moe_layers * outputs->info.top_k; i++)
        fprintf(stream, "%c%u", i % outputs->info.top_k ? ',' : '\t', experts[i]);
    fputc('\n', stream);
}

static int empty_output(const Output *output) {
    /* A pipe or a device has nothing to empty. */
    if (output->stream && ftruncate(fileno(output->stream), 0) != 0 && errno != EINVAL)
        return CONSOLE_FAIL("%s: cannot write: %s", output->path, strerror(errno));
    return EXIT_DONE;
}

int outputs_start(Outputs *outputs, const offload_model *model, offload_session_options *session) {
    const offload_model_info *info = &outputs->info;
    outputs->started = true;
    if (console_check(offload_model_get_info(model, &outputs->info)) || empty_output(&outputs->logits) ||
        empty_output(&outputs->trace) || empty_output(&outputs->stats))
        return EXIT_FAILED;
    session->user = outputs;
    session->logits = outputs->logits.stream ? write_logits : NULL;
    if (!outputs->trace.stream)
        return EXIT_DONE;
    session->routing = write_routing;
    fprintf(outputs->trace.stream, "# offload-trace 1 model=%s layers=%u experts=%u top_k=%u\n", info->family,
            info->moe_layers, info->experts, info->top_k);
    if (info->moe_layers == 0)
        console_say("%s: a dense model has no routing to trace", outputs->trace.path);
    return EXIT_DONE;
}

bool outputs_failed(const Outputs *outputs) {
    return (outputs->logits.stream && ferror(outputs->logits.stream)) ||
           (outputs->trace.stream && ferror(outputs->trace.stream));
}

static int close_output(const Output *output, bool started) {
    if (!output->stream)
        return EXIT_DONE;
    if (output->created && !started)
        unlink(output->path);
    bool failed_earlier = ferror(output->stream);
    if (fclose(output->stream) != 0)
        return CONSOLE_FAIL("%s: cannot write: %s", output->path, strerror(errno));
    return failed_earlier ? CONSOLE_FAIL("%s: cannot write all of it; is the disk full?", output->path)
                          : EXIT_DONE;
}

int outputs_close(Outputs *outputs) {
    return close_output(&outputs->logits, outputs->started) |
           close_output(&outputs->trace, outputs->started) | close_output(&outputs->stats, outputs->started);
}
