#include "runtime/programs/common/engine_flags.h"

#include <float.h>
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
    if (strcmp(text, "2") == 0)
        return "3, 3.5 or 4 (with 2 bits a model's answers are unusable)";
    const char *expected = flag_choice(flag, text, to);
    if (!expected)
        *(offload_kv_type *)to += OFFLOAD_KV_BITS_3;
    return expected;
}

static const char *parse_draft(const Flag *flag, const char *text, void *to) {
    const char *word;
    const char *expected = flag_word(flag, text, &word);
    *(bool *)to = strcmp(text, "off") == 0;
    return expected;
}

/* As in llama.cpp, -1 and 0 ask for the default. */
static const char *parse_threads(const Flag *flag, const char *text, void *to) {
    return flag_count(flag, strcmp(text, "-1") == 0 ? "0" : text, to);
}

/* Also takes llama.cpp's names: "none" for the CPU, and CUDA0, CUDA1 and so on. */
static const char *parse_device(const Flag *flag, const char *text, void *to) {
    EngineFlags *engine = to;
    const char **device = &engine->options.device;
    uint32_t number;
    if (strcmp(text, "none") == 0)
        return flag_text(flag, "cpu", device);
    if (strncmp(text, "CUDA", 4) == 0 && flag_count(flag, text + 4, &number) == NULL) {
        snprintf(engine->device, sizeof engine->device, "cuda:%u", number);
        return flag_text(flag, engine->device, device);
    }
    return strncmp(text, "cuda:", 5) == 0 ? flag_text(flag, text, device) : flag_word(flag, text, device);
}

/* In llama.cpp, 0 layers on the GPU means the CPU. Any other number leaves the split to us: it takes back an
 * earlier -ngl 0, but not a --device. */
static const char *parse_gpu_layers(const Flag *flag, const char *text, void *to) {
    (void)flag;
    static const char no_layers[] = "cpu";
    const char **device = to;
    if (strcmp(text, "0") == 0)
        *device = no_layers;
    else if (*device == no_layers)
        *device = NULL;
    return NULL;
}

/* As in llama.cpp, 0 and -1 keep the model's own value. */
static const char *parse_rope_number(const Flag *flag, const char *text, void *to) {
    FlagNumber number;
    if (flag_number(flag, text, &number) || (number.value < 0 && number.value != -1) ||
        number.value > FLT_MAX)
        return "a number above 0, or 0 for the model's own";
    *(float *)to = number.value > 0 ? (float)number.value : 0;
    return NULL;
}

/* llama.cpp's --rope-freq-scale is the reciprocal of --rope-scale. */
static const char *parse_frequency_scale(const Flag *flag, const char *text, void *to) {
    float *scale = to;
    const char *expected = parse_rope_number(flag, text, scale);
    if (!expected && *scale > 0)
        *scale = 1 / *scale;
    return expected;
}

const char *flag_strength(const Flag *flag, const char *text, void *to) {
    FlagNumber number;
    if (flag_number(flag, text, &number) || number.value < 0 || number.value > 1)
        return "a number from 0 to 1";
    *(float *)to = (float)number.value;
    return NULL;
}

const char *flag_mirror(const Flag *flag, const char *text, void *to) {
    (void)flag;
    return flag_append(to, OFFLOAD_MAX_MIRRORS, text) ? NULL : "at most 7 paths";
}

static const Flag flags[] = {
    {"-m, --model", "MODEL", parse_model, offsetof(EngineFlags, model),
     "the model: a GGUF file, a pack from offload-pack, a Hugging Face folder, hf:OWNER/NAME[:QUANT] to "
     "download one, or ollama:NAME:TAG"},
    {"-hf, -hfr, --hf-repo", "OWNER/NAME[:QUANT]", parse_model, offsetof(EngineFlags, model),
     "the same as -m hf:OWNER/NAME[:QUANT]"},
    {"--mirror", "PATH", flag_mirror, offsetof(EngineFlags, mirrors),
     "also read from this copy of the pack, on another disk; may be repeated"},
    {"--mem", "SIZE", flag_size, OPTION(memory_bytes),
     "the most RAM that the whole process may use, such as 8G; experts that do not fit are read from disk "
     "(default: what the machine can spare)"},
    {"--cache-slots", "N", parse_slots, OPTION(cache_slots),
     "the most experts to keep in RAM, counted over all layers (default: as many as --mem allows)"},
    {"-c, --ctx-size", "N", flag_count, OPTION(context),
     "the context size in tokens (default: the model's, lowered to fit in memory)"},
    {"-b, --batch-size", "N", flag_positive, OPTION(chunk),
     "how many prompt tokens are computed together (default: as many as fit, up to 4096)"},
    {"-t, --threads", "N", parse_threads, OPTION(threads),
     "the number of compute threads (default: one for each physical core, without efficiency cores)"},
    {"--preload", NULL, flag_switch, OPTION(preload), "fill the expert cache before reading the prompt"},
    {"--no-profile", NULL, flag_switch, OPTION(no_profile),
     "neither read nor save the record of which experts are used most"},
    {"--cache-policy", "lfu|lru", flag_choice, OPTION(policy),
     "evict the least frequently or the least recently used expert (default: lfu)"},
    {"--prefetch", "auto|on|off", flag_choice, OPTION(prefetch),
     "guess which experts the next layers need, and read them early (default: auto)"},
    {"--draft", "auto|off", parse_draft, OPTION(no_draft),
     "speculative decoding from the context, a grammar or the model's MTP head, where it is faster (default: "
     "auto)"},
    {"--draft-head", "FILE", flag_text, OPTION(draft_head),
     "an mtp-*.gguf, for a model that does not hold its MTP head itself"},
    {"--prefer-cached", "X", flag_strength, OPTION(prefer_cached),
     "from 0 to 1: use a cached expert in place of a missing one that scored a little higher; this changes "
     "the answers (default: 0, exact)"},
    {"--prefill-order", "auto|chunks|layers", flag_choice, OPTION(prefill_order),
     "take a long prompt a chunk at a time, or a layer at a time, which reads each expert once (default: "
     "auto)"},
    {"--io", "auto|uring|threads", flag_choice, OPTION(io),
     "read experts with io_uring or with a pool of threads (default: auto)"},
    {"--kv-type", "f16|f32|q8_0", flag_choice, OPTION(kv_type),
     "the type of the KV cache, for both keys and values (default: f16)"},
    {"--kv-bits", "3|3.5|4", parse_kv_bits, OPTION(kv_type),
     "quantise the KV cache to this many bits, in place of --kv-type; this costs some quality"},
    {"--device", "auto|cpu|cuda", parse_device, 0,
     "where to compute; cuda:N names one of several GPUs (default: auto, the GPU if it works)"},
    {"--graphs", "auto|on|off", flag_choice, OPTION(graphs),
     "let the GPU decode a token without waiting for the host in each layer (default: auto)"},
    {"--vram", "SIZE", flag_size, OPTION(vram_bytes),
     "the most GPU memory to use (default: what is free, less 512M)"},
    {"-cmoe, --cpu-moe", NULL, flag_switch, OPTION(cpu_moe),
     "keep all routed experts on the CPU, and use the GPU for the rest"},
    {"--cpu-level", "auto|reference|avx2|avx512|neon", flag_word, OPTION(cpu_level),
     "which CPU instructions to use (default: auto, the fastest available)"},
    {"--rope-scaling", "none|linear|yarn", flag_word, OPTION(rope_scaling),
     "how RoPE is stretched for a longer context (default: the model's)"},
    {"--rope-scale", "X", parse_rope_number, OPTION(rope_scale),
     "make the context X times as long as in training (default: the model's)"},
    {"--rope-freq-base", "X", parse_rope_number, OPTION(rope_base),
     "RoPE's base frequency (default: the model's)"},
    {"--yarn-orig-ctx", "N", flag_count, OPTION(yarn_original_context),
     "the context size in training, for YaRN (default: the model's)"},
    {"--yarn-beta-fast", "X", parse_rope_number, OPTION(yarn_beta_fast),
     "YaRN leaves alone the dimensions that turn more than X times in that context (default: the model's, or "
     "32)"},
    {"--yarn-beta-slow", "X", parse_rope_number, OPTION(yarn_beta_slow),
     "YaRN fully stretches those that turn fewer than X times (default: the model's, or 1)"},

    /* These are llama.cpp's spellings, which the help leaves out. */
    {"-ngl, --gpu-layers, --n-gpu-layers", "N", parse_gpu_layers, OPTION(device), NULL},
    {"--rope-freq-scale", "X", parse_frequency_scale, OPTION(rope_scale), NULL},
    {0},
};

FlagTable engine_flags_table(EngineFlags *engine) {
    *engine = (EngineFlags){.options = {.size = sizeof engine->options,
                                        .progress = console_progress,
                                        .cancel = console_interrupted,
                                        .mirrors = engine->mirrors}};
    return (FlagTable){"Model, memory and speed", flags, engine};
}

int engine_flags_finish(const EngineFlags *engine) {
    if (engine->model[0] == '\0')
        return CONSOLE_USAGE("name a model with -m; see --help");
    if (engine->options.vram_bytes > 0 && engine->options.device &&
        strcmp(engine->options.device, "cpu") == 0)
        console_say("--vram has no effect without a GPU");
    return EXIT_DONE;
}
