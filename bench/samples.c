#include "bench/samples.h"

#include <math.h>

#include "kernels/blocks.h"

/* Where a block keeps its 16-bit scales. */
static const struct {
    size_t offset, count;
} SCALES[TYPE_COUNT] = {
    [TYPE_F16] = {0, 1},
    [TYPE_Q8_0] = {0, 1},
    [TYPE_Q4_0] = {0, 1},
    [TYPE_Q5_0] = {0, 1},
    [TYPE_Q4_K] = {0, 2},
    [TYPE_Q5_K] = {0, 2},
    [TYPE_Q6_K] = {offsetof(BlockQ6_K, scale), 1},
};

static uint32_t sample_bits(uint64_t *seed) {
    *seed += 0x9e3779b97f4a7c15;
    uint64_t mixed = (*seed ^ *seed >> 30) * 0xbf58476d1ce4e5b9;
    return (uint32_t)((mixed ^ mixed >> 27) * 0x94d049bb133111eb >> 32);
}

static float sample_float(uint64_t *seed) {
    return (float)sample_bits(seed) * 0x1p-31f - 1;
}

void sample_floats(uint64_t *seed, float *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        values[i] = sample_float(seed);
}

void sample_scales(uint64_t *seed, WeightType type, uint8_t *data, size_t bytes) {
    const TypeTraits *traits = type_traits(type);
    for (uint8_t *block = data; block < data + bytes; block += traits->block_bytes) {
        for (size_t i = 0; i < SCALES[type].count; i++) {
            uint16_t scale = half_from_float(sample_float(seed) / 16 / (float)traits->block_values);
            memcpy(block + SCALES[type].offset + i * sizeof scale, &scale, sizeof scale);
        }
    }
}

void sample_weights(uint64_t *seed, WeightType type, uint8_t *data, size_t bytes) {
    if (type == TYPE_F32 || type == TYPE_BF16) {
        size_t size = type_traits(type)->block_bytes;
        for (size_t at = 0; at < bytes; at += size) {
            float value = sample_float(seed) / 16;
            memcpy(data + at, (const uint8_t *)&value + sizeof value - size, size);
        }
        return;
    }
    for (size_t at = 0; at < bytes; at++)
        data[at] = (uint8_t)sample_bits(seed);
    sample_scales(seed, type, data, bytes);
}

double relative_error(const float *actual, const float *expected, size_t count) {
    double difference = 0, magnitude = 0;
    for (size_t i = 0; i < count; i++) {
        if (!isfinite(actual[i]) || !isfinite(expected[i]))
            return INFINITY;
        difference = fmax(difference, fabs((double)actual[i] - expected[i]));
        magnitude = fmax(magnitude, fabs((double)expected[i]));
    }
    return difference == 0 ? 0 : difference / magnitude;
}
