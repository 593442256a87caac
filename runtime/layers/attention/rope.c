#include "runtime/layers/attention/rope.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

struct Rope {
    Preparation preparation; /* computes the angles of each pass */
    RopeSpec spec;
    uint32_t pairs, lag;
    bool inverse;
    const Rope *original; /* whose frequencies it has: itself, unless it is a variant */
    float base, magnitude, score_factor;
    const float *divisors;                /* a GGUF's form of Llama 3 and proportional scaling; may be NULL */
    float frequencies[MAX_HEAD_SIZE / 2]; /* radians a token */
};

typedef struct {
    char text[320];
} RopeKeys;

/* Returns every spelling of a RoPE setting. transformers 5 writes rope_parameters, earlier versions
 * rope_scaling. */
static RopeKeys rope_keys(const char *section, const char *name, const char *others) {
    RopeKeys keys;
    snprintf(keys.text, sizeof keys.text, "rope_parameters.%s.%s|rope_parameters.%s|rope_scaling.%s|%s",
             section ? section : "", name, name, name, others);
    return keys;
}

static float rope_real(const Rope *rope, NetworkBuilder *builder, const char *name, const char *others,
                       float fallback) {
    return config_real_or(builder, rope_keys(rope->spec.section, name, others).text, fallback);
}

static RopeKeys original_context_keys(const Rope *rope) {
    return rope_keys(rope->spec.section, "original_max_position_embeddings",
                     "rope.scaling.original_context_length");
}

static float ramp(float value, float low, float high) {
    return fminf(fmaxf((value - low) / (high - low), 0), 1);
}

/* Blends a pair's frequency with that frequency divided by `factor`. The divided one has the weight `share`.
 */
static void stretch(Rope *rope, uint32_t pair, float factor, float share) {
    float frequency = rope->frequencies[pair];
    rope->frequencies[pair] = frequency / factor * share + frequency * (1 - share);
}

static void scale_as_llama3(Rope *rope, NetworkBuilder *builder, float factor) {
    float context = (float)config_count(builder, original_context_keys(rope).text);
    float low = rope_real(rope, builder, "low_freq_factor", "", 1);
    float high = rope_real(rope, builder, "high_freq_factor", "", 4);
    for (uint32_t pair = 0; pair < rope->pairs; pair++)
        stretch(rope, pair, factor,
                1 - ramp(context * rope->frequencies[pair] / (2 * (float)M_PI), low, high));
}

static float yarn_magnitude(float factor, float strength) {
    return factor > 1 ? 0.1f * strength * logf(factor) + 1 : 1;
}

static void scale_as_yarn(Rope *rope, NetworkBuilder *builder, float factor) {
    double context =
        config_count_or(builder, original_context_keys(rope).text, builder->network->trained_context);
    double fast = rope_real(rope, builder, "beta_fast", "rope.scaling.yarn_beta_fast", 32);
    double slow = rope_real(rope, builder, "beta_slow", "rope.scaling.yarn_beta_slow", 1);
    /* The pairs that turn `fast` and `slow` times within the original context. */
    double low = rope->pairs * log(context / (fast * 2 * M_PI)) / log((double)rope->base);
    double high = rope->pairs * log(context / (slow * 2 * M_PI)) / log((double)rope->base);
    if (config_flag_or(builder, rope_keys(rope->spec.section, "truncate", "").text, !rope->spec.exact_ramp)) {
        low = floor(low);
        high = ceil(high);
    }
    low = fmax(low, 0);
    high = fmax(fmin(high, 2 * rope->pairs - 1), low + 0.001);
    for (uint32_t pair = 0; pair < rope->pairs; pair++)
        stretch(rope, pair, factor, ramp((float)pair, (float)low, (float)high));
}

static void read_yarn_magnitudes(Rope *rope, NetworkBuilder *builder, float factor) {
    float strength = rope_real(rope, builder, "mscale", "", 0);
    float common = rope_real(rope, builder, "mscale_all_dim", "", 0);
    float magnitude = strength != 0 && common != 0
                          ? yarn_magnitude(factor, strength) / yarn_magnitude(factor, common)
                          : yarn_magnitude(factor, 1);
    rope->magnitude =
        rope_real(rope, builder, "attention_factor", "rope.scaling.yarn_attn_factor", magnitude);
    /* A GGUF has a tenth of mscale_all_dim in place of both, which every published model sets alike. */
    if (rope->spec.scales_scores && config_value(builder, "rope.scaling.yarn_log_multiplier")) {
        common = 10 * config_real_or(builder, "rope.scaling.yarn_log_multiplier", 0);
        if (common != 0)
            rope->magnitude = 1;
    } else {
        config_refuse(builder, "rope.scaling.yarn_log_multiplier");
    }
    rope->score_factor = powf(yarn_magnitude(factor, common), 2);
}

static void scale_linearly(Rope *rope, float factor, float share) {
    for (uint32_t pair = 0; pair < rope->pairs; pair++)
        rope->frequencies[pair] =
            (float)(pair + 1) <= share * (float)rope->pairs ? rope->frequencies[pair] / factor : 0;
}

static void apply_scaling(Rope *rope, NetworkBuilder *builder) {
    const char *section = rope->spec.section;
    float factor = rope_real(rope, builder, "factor", "rope.scaling.factor|rope.scale_linear", 1);
    const char *kind =
        config_text_or(builder, rope_keys(section, "type", "rope.scaling.type").text, "linear");
    kind = config_text_or(builder, rope_keys(section, "rope_type", "").text, kind);
    if (factor == 0 || strcmp(kind, "default") == 0 || strcmp(kind, "none") == 0)
        return;
    if (strcmp(kind, "llama3") == 0) {
        scale_as_llama3(rope, builder, factor);
    } else if (strcmp(kind, "yarn") == 0) {
        scale_as_yarn(rope, builder, factor);
        if (!rope->spec.unit_magnitude)
            read_yarn_magnitudes(rope, builder, factor);
    } else if (strcmp(kind, "linear") == 0) {
        scale_linearly(rope, factor, 1);
    } else if (strcmp(kind, "proportional") == 0) {
        scale_linearly(rope, factor, rope_real(rope, builder, "partial_rotary_factor", "", 1));
    } else {
        builder_fail(builder, STATUS_UNSUPPORTED, "RoPE scaling of the kind '%s' is not supported", kind);
    }
}

static float *take_angles(const Rope *variant, Scratch *scratch, uint32_t rows, SharedRows *angles) {
    size_t columns = 2 * (size_t)variant->original->pairs;
    float *table = scratch_host_memory(scratch, rows * columns * sizeof *table);
    *angles = scratch_shared_rows(scratch, rows, columns);
    return table;
}

static void measure_angles(const Preparation *preparation, Scratch *scratch, uint32_t rows) {
    SharedRows angles;
    take_angles((const Rope *)preparation, scratch, rows, &angles);
}

/* Writes the cosines of one position's angles, and then their sines. */
static void fill_row(const Rope *variant, const float *frequencies, uint32_t position, float *row) {
    const Rope *rope = variant->original;
    float turns = ((float)position - (float)variant->lag) * (variant->inverse ? -1.0f : 1.0f);
    for (uint32_t pair = 0; pair < rope->pairs; pair++) {
        float angle = turns * frequencies[pair];
        row[pair] = cosf(angle) * rope->magnitude;
        row[rope->pairs + pair] = sinf(angle) * rope->magnitude;
    }
}

static float frequency_of(const Rope *original, uint32_t pair) {
    return original->frequencies[pair] / (original->divisors ? original->divisors[pair] : 1);
}

static void compute_angles(const Preparation *preparation, Pass *pass) {
    const Rope *variant = (const Rope *)preparation;
    const Rope *rope = variant->original;
    SharedRows *angles = &pass->prepared[preparation->index].rows;
    float *table = take_angles(variant, &pass->scratch, pass->request.rows, angles);
    float frequencies[MAX_HEAD_SIZE / 2];
    for (uint32_t pair = 0; pair < rope->pairs; pair++)
        frequencies[pair] = frequency_of(rope, pair);
    for (uint32_t s = 0; s < pass->request.sequence_count; s++) {
        const Sequence *sequence = &pass->request.sequences[s];
        for (uint32_t row = 0; row < sequence->rows; row++)
            fill_row(variant, frequencies, sequence->position + row,
                     table + (size_t)(sequence->first_row + row) * angles->here.columns);
    }
    pass->device->ops->upload(pass->device, angles->here, table);
}

static void add_preparation(Rope *rope, NetworkBuilder *builder) {
    rope->preparation = (Preparation){.begin = compute_angles, .measure = measure_angles};
    builder_add_preparation(builder, &rope->preparation);
}

const Rope *rope_create(NetworkBuilder *builder, RopeSpec spec) {
    if (spec.rotated == 0 || spec.rotated % 2 != 0 || spec.rotated > MAX_HEAD_SIZE)
        builder_fail(builder, STATUS_UNSUPPORTED,
                     "RoPE over %u values is not supported: it needs an even number up to %d", spec.rotated,
                     MAX_HEAD_SIZE);
    Rope *rope = builder_allocate(builder, sizeof *rope);
    if (!rope)
        return NULL;
    *rope =
        (Rope){.spec = spec, .pairs = spec.rotated / 2, .original = rope, .magnitude = 1, .score_factor = 1};
    rope->base = spec.base_keys
                     ? config_real_or(builder, spec.base_keys, spec.default_base)
                     : rope_real(rope, builder, "rope_theta", "rope_theta|rope.freq_base", spec.default_base);
    for (uint32_t pair = 0; pair < rope->pairs; pair++)
        rope->frequencies[pair] = 1 / powf(rope->base, (float)pair / (float)rope->pairs);
    if (!spec.unscaled) {
        apply_scaling(rope, builder);
        rope->magnitude *= config_real_or(builder, "rope.scaling.attn_factor", 1);
        if (weights_exist(builder, "rope_freqs"))
            weights_host_vector(builder, "rope_freqs", rope->pairs, &rope->divisors);
    }
    add_preparation(rope, builder);
    return rope;
}

const Rope *rope_variant(NetworkBuilder *builder, const Rope *rope, uint32_t lag, bool inverse) {
    Rope *variant = builder_allocate(builder, sizeof *variant);
    if (!variant)
        return NULL;
    *variant = (Rope){.spec = rope->spec, .lag = lag, .inverse = inverse, .original = rope->original};
    add_preparation(variant, builder);
    return variant;
}

uint32_t rope_rotated_count(NetworkBuilder *builder, const char *section, uint32_t head_size, float share) {
    share = config_real_or(builder, rope_keys(section, "partial_rotary_factor", "partial_rotary_factor").text,
                           share);
    if (!(share > 0 && share <= 1))
        builder_fail(builder, STATUS_DAMAGED, "partial_rotary_factor must be above 0 and at most 1");
    /* The share was a decimal fraction, which may have been rounded down. */
    return builder_ok(builder) ? (uint32_t)fmin(head_size * (double)share + 1e-3, head_size) : head_size;
}

uint32_t rope_width(const Rope *rope) {
    return rope ? rope->spec.rotated : 0;
}

float rope_score_factor(const Rope *rope) {
    return rope ? rope->score_factor : 1;
}

RopePair rope_pair(const Rope *rope, uint32_t pair) {
    if (rope->spec.pairing == ROPE_HALVES)
        return (RopePair){pair, pair + rope->original->pairs};
    return (RopePair){2 * pair, 2 * pair + 1};
}

void rope_advance(const Rope *rope, float *heads, uint32_t count, uint32_t head_size, uint32_t positions) {
    float turns = rope->inverse ? -(float)positions : (float)positions;
    for (uint32_t pair = 0; pair < rope->original->pairs; pair++) {
        RopePair channels = rope_pair(rope, pair);
        float angle = turns * frequency_of(rope->original, pair);
        float cosine = cosf(angle);
        float sine = sinf(angle);
        for (float *head = heads; head < heads + (size_t)count * head_size; head += head_size) {
            float a = head[channels.first];
            float b = head[channels.second];
            head[channels.first] = a * cosine - b * sine;
            head[channels.second] = a * sine + b * cosine;
        }
    }
}

void rope_apply_every(const Rope *rope, Pass *pass, Buffer x, uint32_t head_size, uint32_t first_row,
                      uint32_t step) {
    Buffer angles = buffer_rows(pass->prepared[rope->preparation.index].rows.here, first_row, x.rows);
    angles.stride *= step;
    pass->device->ops->rope(pass->device, x, head_size, angles, rope->spec.pairing);
}

void rope_apply_from(const Rope *rope, Pass *pass, Buffer x, uint32_t head_size, uint32_t first_row) {
    rope_apply_every(rope, pass, x, head_size, first_row, 1);
}

void rope_apply(const Rope *rope, Pass *pass, Buffer x, uint32_t head_size) {
    rope_apply_from(rope, pass, x, head_size, 0);
}
