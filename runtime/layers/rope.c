#include "runtime/layers/rope.h"

#include <math.h>
#include <string.h>

/* transformers 5 writes rope_parameters, earlier versions rope_scaling. */
#define ROPE_KEY(name) "rope_parameters." name "|rope_scaling." name
#define FACTOR_KEY ROPE_KEY("factor") "|rope.scaling.factor|rope.scale_linear"
#define ORIGINAL_CONTEXT_KEY                                                                                 \
    ROPE_KEY("original_max_position_embeddings") "|rope.scaling.original_context_length"

struct Rope {
    RopePairing pairing;
    uint32_t pairs;
    float base, magnitude;
    Buffer angles;                        /* of the current pass */
    Buffer divisors;                      /* a GGUF's form of Llama 3 scaling; may be absent */
    float frequencies[MAX_HEAD_SIZE / 2]; /* radians a token */
};

static float ramp(float value, float low, float high) {
    return fminf(fmaxf((value - low) / (high - low), 0), 1);
}

/* Slows a pair by `factor`, to the degree `share`. */
static void stretch(Rope *rope, uint32_t pair, float factor, float share) {
    float frequency = rope->frequencies[pair];
    rope->frequencies[pair] = frequency / factor * share + frequency * (1 - share);
}

static void scale_as_llama3(Rope *rope, Builder *builder, float factor) {
    float context = (float)config_count(builder, ORIGINAL_CONTEXT_KEY);
    float low = config_real_or(builder, ROPE_KEY("low_freq_factor"), 1);
    float high = config_real_or(builder, ROPE_KEY("high_freq_factor"), 4);
    for (uint32_t pair = 0; pair < rope->pairs; pair++)
        stretch(rope, pair, factor,
                1 - ramp(context * rope->frequencies[pair] / (2 * (float)M_PI), low, high));
}

static float yarn_magnitude(float factor, float strength) {
    return factor > 1 ? 0.1f * strength * logf(factor) + 1 : 1;
}

static void scale_as_yarn(Rope *rope, Builder *builder, float factor) {
    double context = config_count_or(builder, ORIGINAL_CONTEXT_KEY, builder->network->trained_context);
    double fast = config_real_or(builder, ROPE_KEY("beta_fast") "|rope.scaling.yarn_beta_fast", 32);
    double slow = config_real_or(builder, ROPE_KEY("beta_slow") "|rope.scaling.yarn_beta_slow", 1);
    /* The pairs that turn `fast` and `slow` times within the original context. */
    double low = rope->pairs * log(context / (fast * 2 * M_PI)) / log((double)rope->base);
    double high = rope->pairs * log(context / (slow * 2 * M_PI)) / log((double)rope->base);
    if (config_flag_or(builder, ROPE_KEY("truncate"), true)) {
        low = floor(low);
        high = ceil(high);
    }
    low = fmax(low, 0);
    high = fmax(fmin(high, 2 * rope->pairs - 1), low + 0.001);
    for (uint32_t pair = 0; pair < rope->pairs; pair++)
        stretch(rope, pair, factor, ramp((float)pair, (float)low, (float)high));

    float strength = config_real_or(builder, ROPE_KEY("mscale"), 0);
    float common = config_real_or(builder, ROPE_KEY("mscale_all_dim"), 0);
    float magnitude = strength != 0 && common != 0
                          ? yarn_magnitude(factor, strength) / yarn_magnitude(factor, common)
                          : yarn_magnitude(factor, 1);
    rope->magnitude =
        config_real_or(builder, ROPE_KEY("attention_factor") "|rope.scaling.yarn_attn_factor", magnitude);
    config_refuse(builder, "rope.scaling.yarn_log_multiplier");
}

static void apply_scaling(Rope *rope, Builder *builder) {
    float factor = config_real_or(builder, FACTOR_KEY, 1);
    const char *kind =
        config_text_or(builder, ROPE_KEY("rope_type") "|" ROPE_KEY("type") "|rope.scaling.type", "linear");
    if (factor == 0 || strcmp(kind, "default") == 0 || strcmp(kind, "none") == 0)
        return;
    if (strcmp(kind, "llama3") == 0)
        scale_as_llama3(rope, builder, factor);
    else if (strcmp(kind, "yarn") == 0)
        scale_as_yarn(rope, builder, factor);
    else if (strcmp(kind, "linear") == 0)
        for (uint32_t pair = 0; pair < rope->pairs; pair++)
            stretch(rope, pair, factor, 1);
    else
        builder_fail(builder, STATUS_UNSUPPORTED, "RoPE scaling of the kind '%s' is not supported", kind);
}

static void compute_angles(void *shared, Pass *pass) {
    Rope *rope = shared;
    float *table = pass_host_memory(pass, (size_t)pass->token_count * 2 * rope->pairs * sizeof *table);
    rope->angles = pass_buffer(pass, pass->token_count, 2 * rope->pairs);
    pass_share_rows(pass, &rope->angles);
    if (pass_is_measuring(pass))
        return;
    float frequencies[MAX_HEAD_SIZE / 2];
    if (rope->divisors.memory)
        pass->device->ops->download(pass->device, frequencies, rope->divisors);
    for (uint32_t pair = 0; pair < rope->pairs; pair++)
        frequencies[pair] = rope->frequencies[pair] / (rope->divisors.memory ? frequencies[pair] : 1);
    for (uint32_t token = 0; token < pass->token_count; token++) {
        float *row = table + (size_t)token * 2 * rope->pairs;
        for (uint32_t pair = 0; pair < rope->pairs; pair++) {
            float angle = (float)(pass_position(pass, token)) * frequencies[pair];
            row[pair] = cosf(angle) * rope->magnitude;
            row[rope->pairs + pair] = sinf(angle) * rope->magnitude;
        }
    }
    pass->device->ops->upload(pass->device, rope->angles, table);
}

const Rope *rope_create(Builder *builder, RopeSpec spec) {
    if (spec.rotated == 0 || spec.rotated % 2 != 0 || spec.rotated > MAX_HEAD_SIZE)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "RoPE over %u values is not supported: it needs an even number up to %d", spec.rotated,
                     MAX_HEAD_SIZE);
    Rope *rope = builder_allocate(builder, sizeof *rope);
    if (!rope)
        return NULL;
    rope->pairing = spec.pairing;
    rope->pairs = spec.rotated / 2;
    rope->base =
        config_real_or(builder, "rope_parameters.rope_theta|rope_theta|rope.freq_base", spec.default_base);
    rope->magnitude = 1;
    for (uint32_t pair = 0; pair < rope->pairs; pair++)
        rope->frequencies[pair] = 1 / powf(rope->base, (float)pair / (float)rope->pairs);
    apply_scaling(rope, builder);
    rope->magnitude *= config_real_or(builder, "rope.scaling.attn_factor", 1);
    if (weights_exist(builder, "rope_freqs"))
        weights_vector(builder, "rope_freqs", rope->pairs, &rope->divisors);
    builder_add_preparation(builder, (Preparation){compute_angles, rope});
    return rope;
}

void rope_apply(const Rope *rope, Pass *pass, Buffer x, uint32_t head_size) {
    pass->device->ops->rope(pass->device, x, head_size, rope->angles, rope->pairing);
}
