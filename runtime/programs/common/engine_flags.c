#include "runtime/programs/common/engine_flags.h"

#include <string.h>

#include "runtime/programs/common/console.h"

#define OPTION(member) offsetof(EngineFlags, options.member)

static const char *parse_model(const Flag *flag, const char *text, void *to) {
    const char *prefix = strncmp(flag->names, "-hf", 3) == 0 ? "hf:" : "";
    return snprintf(to, PATH_MAX, "%s%s", prefix, text) < PATH_MAX ? NULL : "a shorter name";
}

/* The library takes 0 for its default, so 0 becomes the next smallest count, and is refused as that is. */
static const char *parse_slots(const Flag *flag, const char *text, void *to) {
    const char *expected = flag_count(flag, text, to);
    if (!expected && *(uint32_t *)to == 0)
        *(uint32_t *)to = 1;
    return expected;
}

static const char *parse_kv_bits(const Flag *flag, const char *text, void *to) {
    const char *expected = flag_choice(flag, text, to);
    if (!expected)
        *(offload_kv_type *)to += OFFLOAD_KV_BITS_2;
    return expected;
}

static const char *parse_draft(const Flag *flag, const char *text, void *to) {
    const char *word;
    const char *expected = flag_word(flag, text, &word);
    *(bool *)to = strcmp(text, "off") == 0;
    return expected;
}

static const char *parse_device(const Flag *flag, const char *text, void *to) {
    return strncmp(text, "cuda:", 5) == 0 ? flag_text(flag, text, to) : flag_word(flag, text, to);
}

/* In llama.cpp, 0 layers on the GPU means the CPU; any other number leaves the split to us. */
static const char *parse_gpu_layers(const Flag *flag, const char *text, void *to) {
    return flag_text(flag, strcmp(text, "0") == 0 ? "cpu" : "auto", to);
}

const char *flag_mirror(const Flag *flag, const char *text, void *to) {
    (void)flag;
    return flag_append(to, OFFLOAD_MAX_MIRRORS, text) ? NULL : "at most 7 paths";
}

static const Flag flags[] = {
    {"-m, --model", "MODEL", parse_model, offsetof(EngineFlags, model),
     "a GGUF, a pack, a Hugging Face folder, hf:OWNER/NAME[:QUANT], or ollama:NAME:TAG"},
    {"--mirror", "PATH", flag_mirror, offsetof(EngineFlags, mirrors),
     "a copy of the pack on another disk; may be repeated"},
    {"--mem", "SIZE", flag_size, OPTION(memory_bytes),
     "budget for the whole process (what the machine can spare)"},
    {"--cache-slots", "N", parse_slots, OPTION(cache_slots),
     "experts held in RAM, over all layers (what --mem leaves)"},
    {"-c, --ctx-size", "N", flag_count, OPTION(context), "context in tokens (the model's, lowered to fit)"},
    {"-b, --batch-size", "N", flag_positive, OPTION(chunk),
     "prompt tokens computed together (what fits, up to 4096)"},
    {"-t, --threads", "N", flag_positive, OPTION(threads), "compute threads (the physical cores)"},
    {"--preload", NULL, flag_switch, OPTION(preload), "fill the slots before the prompt"},
    {"--no-profile", NULL, flag_switch, OPTION(no_profile), "neither read nor save the usage profile"},
    {"--cache-policy", "lfu|lru", flag_choice, OPTION(policy), "which expert to evict (lfu)"},
    {"--prefetch", "auto|on|off", flag_choice, OPTION(prefetch),
     "read experts that later layers may choose (auto)"},
    {"--draft", "auto|off", parse_draft, OPTION(no_draft),
     "check several tokens at once where the reply repeats earlier text (auto)"},
    {"--io", "auto|uring|threads", flag_choice, OPTION(io), "how experts are read (auto)"},
    {"--kv-type", "f16|f32|q8_0", flag_choice, OPTION(kv_type), "type of the cached keys and values (f16)"},
    {"--kv-bits", "2|3|3.5|4", parse_kv_bits, OPTION(kv_type),
     "a smaller, lossier cache, in place of --kv-type"},
    {"--device", "auto|cpu|cuda", parse_device, OPTION(device),
     "where to compute; cuda:N names one of several GPUs (auto)"},
    {"--vram", "SIZE", flag_size, OPTION(vram_bytes), "budget on the GPU (what is free, less 512M)"},
    {"-cmoe, --cpu-moe", NULL, flag_switch, OPTION(cpu_moe), "run no routed expert on the GPU"},
    {"--cpu-level", "auto|reference|avx2|avx512|neon", flag_word, OPTION(cpu_level),
     "the CPU's kernels (auto)"},

    {"-hf, -hfr, --hf-repo", "OWNER/NAME[:QUANT]", parse_model, offsetof(EngineFlags, model), NULL},
    {"-ngl, --gpu-layers, --n-gpu-layers", "N", parse_gpu_layers, OPTION(device), NULL},
    {"-ctk, -ctv, --cache-type-k, --cache-type-v",
     .help = "use --kv-type or --kv-bits, which set keys and values together"},
    {"-ub, --ubatch-size", .help = "use -b"},
    {"-tb, --threads-batch", .help = "use -t"},
    {"-hff, --hf-file", .help = "use -m hf:OWNER/NAME:QUANT"},
    {"-hft, --hf-token", .help = "set HF_TOKEN"},
    {"--mlock, --no-mmap, --mmap", .help = "nothing is mapped; use --mem and --preload"},
    {"-ncmoe, --n-cpu-moe, -ot, --override-tensor",
     .help = "the most used experts stay on the GPU by themselves; use --vram, or --cpu-moe for none"},
    {"-fa, --flash-attn", .help = "attention is always tiled; leave the flag out"},
    {0},
};

FlagTable engine_flags_table(EngineFlags *engine) {
    *engine = (EngineFlags){.options = {.size = sizeof engine->options,
                                        .progress = console_progress,
                                        .cancel = console_interrupted,
                                        .mirrors = engine->mirrors}};
    return (FlagTable){"Model and engine (defaults in brackets)", flags, engine};
}

int engine_flags_finish(const EngineFlags *engine) {
    if (engine->model[0] == '\0')
        return CONSOLE_USAGE("name a model with -m; see --help");
    if (engine->options.vram_bytes > 0 && engine->options.device &&
        strcmp(engine->options.device, "cpu") == 0)
        console_say("--vram has no effect without a GPU");
    return EXIT_DONE;
}
