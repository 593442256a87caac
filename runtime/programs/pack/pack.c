/* offload-pack: makes a pack, or verifies one. */
#include <string.h>
#include <strings.h>

#include "io/base/basics.h"
#include "io/base/report.h"
#include "runtime/programs/common/console.h"
#include "runtime/programs/common/engine_flags.h"

#define TYPE_NAMES "Q8_0|Q6_K|Q5_K|Q4_K|Q4_0"
#define AT(member) offsetof(PackFlags, member)

typedef struct {
    const char *source, *output;
    const char *mirrors[OFFLOAD_MAX_MIRRORS + 1];
    offload_pack_options options;
    bool verify, help, version;
} PackFlags;

static const char *parse_type(const Flag *flag, const char *text, void *to) {
    size_t length = strlen(text);
    for (const char *name = flag->value; *name; name += *name == '|') {
        if (strcspn(name, "|") == length && strncasecmp(name, text, length) == 0)
            return flag_text(flag, text, to);
        name += strcspn(name, "|");
    }
    return flag->value;
}

static const Flag pack_flags[] = {
    {"-o, --output", "OUT", flag_text, AT(output), "the pack to write"},
    {"--type", TYPE_NAMES, parse_type, AT(options.type),
     "quantise every matrix but the routers (keep the source's types)"},
    {"--expert-type", TYPE_NAMES, parse_type, AT(options.expert_type),
     "quantise the routed experts (as --type)"},
    {"--zstd", NULL, flag_switch, AT(options.zstd), "compress the segments that shrink"},
    {"--mirror", "PATH", flag_mirror, AT(mirrors),
     "also write a copy here, for another disk; may be repeated"},
    {"-t, --threads", "N", flag_count, AT(options.threads), "threads (the physical cores)"},
    {"--verify", NULL, flag_switch, AT(verify), "check every byte of PACK, and of each --mirror"},
    {"-h, --help", NULL, flag_switch, AT(help), "print this help"},
    {"--version", NULL, flag_switch, AT(version), "print the version"},
    {0},
};

static int create(PackFlags *flags) {
    offload_pack_info info = {.size = sizeof info};
    double start = clock_seconds();
    flags->options.mirrors = flags->mirrors;
    if (console_check(offload_pack_create(flags->source, flags->output, &flags->options, &info)))
        return EXIT_FAILED;
    if (flags->options.zstd)
        console_say("%llu of %llu segments shrank: the pack is %.1f%% of its %s of content",
                    (unsigned long long)info.compressed_segments, (unsigned long long)info.segments,
                    100.0 * (double)info.file_bytes / (double)info.content_bytes,
                    size_text(info.content_bytes).text);
    console_say("wrote %s: %s in %s; peak memory %s", flags->output, size_text(info.file_bytes).text,
                console_duration(clock_seconds() - start).text, size_text(offload_peak_memory_bytes()).text);
    return EXIT_DONE;
}

static int verify_copy(const char *path, const offload_pack_options *options) {
    offload_pack_info info = {.size = sizeof info};
    if (console_check(offload_pack_verify(path, options, &info)))
        return EXIT_FAILED;
    console_say("%s: intact: %s in %llu segments", path, size_text(info.file_bytes).text,
                (unsigned long long)info.segments);
    return EXIT_DONE;
}

static int verify(const PackFlags *flags) {
    int status = verify_copy(flags->source, &flags->options);
    for (const char *const *mirror = flags->mirrors; *mirror && !console_interrupted(NULL); mirror++)
        status |= verify_copy(*mirror, &flags->options);
    return status;
}

static int dispatch(PackFlags *flags, const FlagTable *table) {
    const offload_pack_options *options = &flags->options;
    if (flags->help) {
        puts("Usage: offload-pack SOURCE -o OUT [flags]\n"
             "       offload-pack --verify PACK\n\n"
             "Turns a model into one checksummed file with a contiguous record for each expert. SOURCE is a "
             "GGUF,\n"
             "a Hugging Face folder, a pack, or hf:OWNER/NAME[:QUANT], which is packed as it downloads.\n"
             "After an interruption, the same command resumes.");
        flags_print_help(stdout, table, 1);
        puts("\nExamples:\n"
             "  offload-pack Qwen3-30B-A3B-Q4_K_M.gguf -o qwen.pack\n"
             "  offload-pack hf:Qwen/Qwen3-30B-A3B -o qwen.pack --type Q8_0 --expert-type Q4_K\n"
             "  offload-pack --verify qwen.pack");
        return EXIT_DONE;
    }
    if (flags->version) {
        printf("offload-pack %s\n", offload_version());
        return EXIT_DONE;
    }
    if (!flags->source)
        return CONSOLE_USAGE("name %s; see --help", flags->verify ? "the pack to verify" : "a model to pack");
    if (flags->verify && (flags->output || options->type || options->expert_type || options->zstd))
        return CONSOLE_USAGE("--verify writes nothing, so it takes no -o, --type, --expert-type or --zstd");
    if (!flags->verify && !flags->output)
        return CONSOLE_USAGE("name the pack to write with -o; see --help");
    console_catch_interrupts();
    return flags->verify ? verify(flags) : create(flags);
}

int main(int argc, char **argv) {
    PackFlags flags = {.options = {.size = sizeof flags.options,
                                   .progress = console_progress,
                                   .cancel = console_interrupted}};
    const FlagTable table = {"Flags (defaults in brackets)", pack_flags, &flags};
    console_start("offload-pack");
    int status = flags_parse(argc, argv, &table, 1, (Operands){&flags.source, 1});
    status = console_finish(status ? status : dispatch(&flags, &table));
    console_honour_interrupt();
    return status;
}
