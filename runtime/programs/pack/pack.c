/* offload-pack: makes a pack, or verifies one. */
#include <ctype.h>

#include "io/base/basics.h"
#include "io/base/report.h"
#include "runtime/programs/common/console.h"
#include "runtime/programs/common/engine_flags.h"

#define TYPE_NAMES "Q8_0|Q6_K|Q5_K|Q4_K|Q4_0"
#define MIX_NAMES "Q4_K_M|Q5_K_M|Q6_K_M|Q4_K_S|Q5_K_S"
#define AT(member) offsetof(PackFlags, member)

typedef struct {
    const char *source, *output;
    const char *mirrors[OFFLOAD_MAX_MIRRORS + 1];
    offload_pack_options options;
    bool verify, help, version;
} PackFlags;

/* Takes one of the flag's choices, in upper or lower case. */
static const char *parse_type(const Flag *flag, const char *text, void *to) {
    char upper[16] = "";
    for (size_t i = 0; text[i] && i + 1 < sizeof upper; i++)
        upper[i] = (char)toupper((unsigned char)text[i]);
    return flag_find_word(flag->value, "|", upper) >= 0 ? flag_text(flag, text, to) : flag->value;
}

static const Flag pack_flags[] = {
    {"-o, --output", "OUT", flag_text, AT(output), "the pack to write"},
    {"--type", MIX_NAMES "|" TYPE_NAMES, parse_type, AT(options.type),
     "quantise the model. Q4_K_M and the other mixes give that K type to the experts, and keep the dense "
     "weights in Q8_0. A plain type such as Q4_K is for the dense weights too, which saves little and costs "
     "quality (default: keep the source's types)"},
    {"--expert-type", TYPE_NAMES, parse_type, AT(options.expert_type),
     "the type of the routed experts alone (default: as --type says)"},
    {"--zstd", NULL, flag_switch, AT(options.zstd), "compress the pack without loss, where that saves space"},
    {"--mirror", "PATH", flag_mirror, AT(mirrors),
     "also write a copy here, for another disk; may be repeated"},
    {"-t, --threads", "N", flag_count, AT(options.threads),
     "the number of threads (default: one for each physical core, without efficiency cores)"},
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
        if (verify_copy(*mirror, &flags->options) != EXIT_DONE)
            status = EXIT_FAILED;
    return status;
}

static int dispatch(PackFlags *flags, const FlagTable *table) {
    const offload_pack_options *options = &flags->options;
    if (flags->help) {
        puts("Usage: offload-pack SOURCE -o OUT [flags]\n"
             "       offload-pack --verify PACK\n\n"
             "Turns a model into a pack: one file with checksums, in which each expert's weights lie "
             "together.\n"
             "It can quantise the model on the way, as llama-quantize does. You need no pack to run a GGUF.\n"
             "SOURCE is a GGUF, a Hugging Face folder, a pack, or hf:OWNER/NAME[:QUANT], which is packed as "
             "it\n"
             "downloads. After an interruption, the same command resumes.");
        flags_print_help(stdout, table, 1);
        puts("\nExamples:\n"
             "  offload-pack Qwen3-30B-A3B-Q4_K_M.gguf -o qwen.pack\n"
             "  offload-pack hf:Qwen/Qwen3-30B-A3B -o qwen.pack --type Q4_K_M\n"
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
    const FlagTable table = {"Flags", pack_flags, &flags};
    console_start("offload-pack");
    int status = flags_parse(argc, argv, &table, 1, (Operands){&flags.source, 1});
    status = console_finish(status ? status : dispatch(&flags, &table));
    console_honour_interrupt();
    return status;
}
