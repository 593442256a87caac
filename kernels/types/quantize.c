/* Groups of values are fitted side by side, one to a lane, so that the compiler can vectorise the search
 * for any CPU. A trial rounds the values on some grid; least squares then gives the best grid for those
 * codes, and its error, from three sums. */
#include "kernels/types/quantize.h"

#include <math.h>

#include "io/base/basics.h"
#include "kernels/types/blocks.h"

enum { LANES = 8, MAX_GROUP = 32 };

#define LARGEST_HALF 65504.0f
#define SMALLEST_NORMAL_HALF 0x1p-14f
#define LARGEST_VALUE 1e9f   /* beyond every type's range, yet safe to square */
#define SMALLEST_STEP 1e-15f /* below every type's range, yet safe to invert */

/* For each lane, a grid: the evenly spaced values that its codes stand for. value = step * code - min */
typedef struct {
    float step[LANES], min[LANES];
} Grids;

typedef struct {
    int size;              /* values in a group */
    float lowest, highest; /* codes */
    float values[MAX_GROUP][LANES];
    float least[LANES], most[LANES]; /* the least is at most zero, as no min is negative */
    float sum[LANES];
    /* From the last rounding: */
    float codes[MAX_GROUP][LANES];
    float code_sum[LANES], code_squares[LANES], products[LANES];
} Groups;

static inline float clamp(float value, float low, float high) {
    value = value > low ? value : low;
    return value < high ? value : high;
}

/* Rounds to the nearest integer within the bounds. Adding 1.5 * 2^23 leaves a float no bits for a fraction,
 * and unlike a call to rintf it vectorises on every CPU. */
static inline float nearest(float value, float low, float high) {
    return clamp((value + 0x1.8p23f) - 0x1.8p23f, low, high);
}

static float inverse_of(float step) {
    return fabsf(step) > SMALLEST_STEP ? 1 / step : 0;
}

/* Loads `count` groups of `size` values, one to a lane. The other lanes hold zeros. */
static void groups_load(Groups *groups, const float *values, size_t count, int size, int lowest,
                        int highest) {
    *groups = (Groups){.size = size, .lowest = (float)lowest, .highest = (float)highest};
    for (int lane = 0; lane < LANES; lane++)
        groups->most[lane] = -LARGEST_VALUE;
    for (size_t lane = 0; lane < count; lane++)
        for (int i = 0; i < size; i++)
            groups->values[i][lane] = values[lane * size + i];
    for (int i = 0; i < size; i++) {
        for (int lane = 0; lane < LANES; lane++) {
            float value = groups->values[i][lane];
            value = clamp(isnan(value) ? 0 : value, -LARGEST_VALUE, LARGEST_VALUE);
            groups->values[i][lane] = value;
            groups->least[lane] = value < groups->least[lane] ? value : groups->least[lane];
            groups->most[lane] = value > groups->most[lane] ? value : groups->most[lane];
            groups->sum[lane] += value;
        }
    }
}

/* Rounds every value to a code on its lane's grid, and keeps the sums that least squares needs. */
static void groups_round(Groups *restrict groups, const Grids *restrict grids) {
    float inverse[LANES];
    float sum[LANES] = {0};
    float squares[LANES] = {0};
    float products[LANES] = {0};
    float lowest = groups->lowest;
    float highest = groups->highest;
    for (int lane = 0; lane < LANES; lane++)
        inverse[lane] = inverse_of(grids->step[lane]);
    for (int i = 0; i < groups->size; i++) {
        for (int lane = 0; lane < LANES; lane++) {
            float value = groups->values[i][lane];
            float code = nearest((value + grids->min[lane]) * inverse[lane], lowest, highest);
            groups->codes[i][lane] = code;
            sum[lane] += code;
            squares[lane] += code * code;
            products[lane] += code * value;
        }
    }
    memcpy(groups->code_sum, sum, sizeof sum);
    memcpy(groups->code_squares, squares, sizeof squares);
    memcpy(groups->products, products, sizeof products);
}

/* Returns the squared error of a lane's codes on a grid, minus the sum of the squared values. That sum is the
 * same for every grid, so errors can still be compared. */
static float groups_error(const Groups *groups, int lane, float step, float min) {
    return step * (step * groups->code_squares[lane] - 2 * groups->products[lane]) +
           min * (min * (float)groups->size + 2 * (groups->sum[lane] - step * groups->code_sum[lane]));
}

/* Rounds on `trial`, and keeps the grid that suits those codes wherever it beats `best`. */
static void groups_try(Groups *groups, const Grids *trial, bool with_min, Grids *best, float *errors) {
    groups_round(groups, trial);
    for (int lane = 0; lane < LANES; lane++) {
        float size = (float)groups->size;
        float sum = groups->code_sum[lane];
        float squares = groups->code_squares[lane];
        float spread = size * squares - sum * sum;
        float min = 0;
        if (with_min && spread > 0)
            min = clamp((sum * groups->products[lane] - squares * groups->sum[lane]) / spread, 0, INFINITY);
        else if (with_min)
            min = -groups->least[lane];
        float step = squares > 0 ? (groups->products[lane] + min * sum) / squares : 0;
        float error = groups_error(groups, lane, step, min);
        bool better = error < errors[lane];
        errors[lane] = better ? error : errors[lane];
        best->step[lane] = better ? step : best->step[lane];
        best->min[lane] = better ? min : best->min[lane];
    }
}

/* Fits grids that have no min. Each trial puts the value of largest magnitude at the lowest code plus one of
 * `shifts`, because signed codes reach one step further down than up. */
static Grids fit_steps(Groups *groups, const float *shifts, size_t count) {
    Grids best = {0};
    Grids trial = {0};
    float errors[LANES] = {0};
    for (size_t i = 0; i < count; i++) {
        for (int lane = 0; lane < LANES; lane++) {
            float most = groups->most[lane];
            float least = groups->least[lane];
            trial.step[lane] = (most > -least ? most : least) / (groups->lowest + shifts[i]);
        }
        groups_try(groups, &trial, false, &best, errors);
    }
    return best;
}

static Grids fit_steps_and_mins(Groups *groups) {
    /* How many steps the least and the greatest value lie beyond the ends of the grid. */
    static const float overhangs[][2] = {{0, 0},         {0.35f, 0.35f}, {0.35f, -0.25f}, {-0.25f, 0.35f},
                                         {-0.3f, -0.3f}, {0, 0.7f},      {0.7f, 0}};
    Grids best = {0};
    Grids trial;
    float errors[LANES] = {0};
    for (size_t i = 0; i < COUNT_OF(overhangs); i++) {
        float steps = groups->highest + overhangs[i][0] + overhangs[i][1];
        for (int lane = 0; lane < LANES; lane++) {
            trial.step[lane] = (groups->most[lane] - groups->least[lane]) / steps;
            trial.min[lane] = -groups->least[lane] - overhangs[i][0] * trial.step[lane];
        }
        groups_try(groups, &trial, true, &best, errors);
    }
    return best;
}

/* Stores a scale as a half, and returns the value stored. Subnormal halves are coarse, so one that comes out
 * over 1% too small is rounded up: otherwise the largest codes would be clipped. */
static float store_scale(Half *half, float scale) {
    uint16_t bits = half_from_float(clamp(scale, -LARGEST_HALF, LARGEST_HALF));
    if (fabsf(scale) < SMALLEST_NORMAL_HALF && fabsf(float_from_half(bits)) < 0.99f * fabsf(scale))
        bits++;
    memcpy(half, &bits, sizeof bits);
    return float_from_half(bits);
}

/* Returns a code as it is stored, counted from the lowest. */
static unsigned code_at(const Groups *groups, size_t lane, int i) {
    return (unsigned)(groups->codes[i][lane] - groups->lowest);
}

/* Q8_0, Q4_0 and Q5_0: each lane is a block that starts with its scale and ends with its codes. */
static void quantize_small_blocks(WeightType type, const float *values, size_t count, uint8_t *blocks) {
    static const float shifts[] = {0, -0.4f, 0.5f};
    int half_range = 8;
    if (type == TYPE_Q8_0)
        half_range = 127;
    else if (type == TYPE_Q5_0)
        half_range = 16;
    size_t bytes = type_traits(type)->block_bytes;
    Groups groups;
    groups_load(&groups, values, count, 32, -half_range, type == TYPE_Q8_0 ? 127 : half_range - 1);
    Grids grids = fit_steps(&groups, shifts, type == TYPE_Q8_0 ? 1 : COUNT_OF(shifts));
    for (size_t lane = 0; lane < count; lane++)
        grids.step[lane] = store_scale((Half *)(blocks + lane * bytes), grids.step[lane]);
    groups_round(&groups, &grids);
    for (size_t lane = 0; lane < count; lane++, blocks += bytes) {
        if (type == TYPE_Q8_0) {
            for (int i = 0; i < 32; i++)
                ((BlockQ8_0 *)blocks)->codes[i] = (int8_t)groups.codes[i][lane];
            continue;
        }
        uint32_t high_bits = 0;
        for (int i = 0; i < 16; i++) {
            unsigned first = code_at(&groups, lane, i);
            unsigned second = code_at(&groups, lane, i + 16);
            blocks[bytes - 16 + i] = (uint8_t)((first & 15) | second << 4);
            high_bits |= (first >> 4) << i | (second >> 4) << (i + 16);
        }
        if (type == TYPE_Q5_0)
            memcpy(((BlockQ5_0 *)blocks)->high_bits, &high_bits, sizeof high_bits);
    }
}

/* Returns whichever of `largest` and the lanes' values has the largest magnitude, with its sign. */
static float largest_magnitude(const float *values, float largest) {
    for (int lane = 0; lane < LANES; lane++)
        largest = fabsf(values[lane]) > fabsf(largest) ? values[lane] : largest;
    return largest;
}

/* Stores the grids as six-bit multiples of two scales, and leaves in `grids` what they have become. */
static void store_k_header(HeaderK *header, const Groups *groups, Grids *grids) {
    float scale = store_scale(&header->scale, largest_magnitude(grids->step, 0) / 63);
    float min_scale = store_scale(&header->min_scale, largest_magnitude(grids->min, 0) / 63);
    unsigned steps[LANES];
    unsigned mins[LANES];
    for (int lane = 0; lane < LANES; lane++) {
        float below = nearest(grids->step[lane] * inverse_of(scale) - 0.5f, 0, 62);
        float best = INFINITY;
        for (int up = 0; up < 2; up++) {
            /* The min makes up for the rounding of the step. */
            float multiple = below + (float)up;
            float step = scale * multiple;
            float wanted = (step * groups->code_sum[lane] - groups->sum[lane]) / (float)groups->size;
            float min = nearest(wanted * inverse_of(min_scale), 0, 63);
            float error = groups_error(groups, lane, step, min * min_scale);
            if (up == 0 || error < best) {
                best = error;
                steps[lane] = (unsigned)multiple;
                mins[lane] = (unsigned)min;
            }
        }
        grids->step[lane] = scale * (float)steps[lane];
        grids->min[lane] = min_scale * (float)mins[lane];
    }
    for (int g = 0; g < 4; g++) {
        header->groups[g] = (uint8_t)(steps[g] | (steps[g + 4] >> 4) << 6);
        header->groups[g + 4] = (uint8_t)(mins[g] | (mins[g + 4] >> 4) << 6);
        header->groups[g + 8] = (uint8_t)((steps[g + 4] & 15) | mins[g + 4] << 4);
    }
}

/* Q4_K and Q5_K: the block starts with its header and ends with its nibbles. */
static void quantize_k_nibbles(WeightType type, const float *values, uint8_t *block) {
    uint8_t *nibbles = block + type_traits(type)->block_bytes - 128;
    Groups groups;
    groups_load(&groups, values, LANES, 32, 0, type == TYPE_Q5_K ? 31 : 15);
    Grids grids = fit_steps_and_mins(&groups);
    groups_round(&groups, &grids);
    store_k_header((HeaderK *)block, &groups, &grids);
    groups_round(&groups, &grids);
    for (int i = 0; i < 32; i++) {
        unsigned high = 0;
        for (int g = 0; g < LANES; g += 2) {
            unsigned first = code_at(&groups, g, i);
            unsigned second = code_at(&groups, g + 1, i);
            nibbles[g * 16 + i] = (uint8_t)((first & 15) | second << 4);
            high |= (first >> 4) << g | (second >> 4) << (g + 1);
        }
        if (type == TYPE_Q5_K)
            ((BlockQ5_K *)block)->high_bits[i] = (uint8_t)high;
    }
}

static void quantize_q6_k(const float *values, BlockQ6_K *block) {
    static const float shifts[] = {0, -0.45f, 0.45f, 0.9f, 1.4f, 2, 2.6f};
    Groups halves[2];
    Grids grids[2];
    float largest = 0;
    for (int half = 0; half < 2; half++) {
        groups_load(&halves[half], values + half * 128, LANES, 16, -32, 31);
        grids[half] = fit_steps(&halves[half], shifts, COUNT_OF(shifts));
        largest = largest_magnitude(grids[half].step, largest);
    }
    memset(block, 0, sizeof *block);
    float scale = store_scale(&block->scale, largest / -128);
    for (int half = 0; half < 2; half++) {
        for (int lane = 0; lane < LANES; lane++) {
            float multiple = nearest(grids[half].step[lane] * inverse_of(scale), -128, 127);
            block->group_scales[half * LANES + lane] = (int8_t)multiple;
            grids[half].step[lane] = scale * multiple;
        }
        groups_round(&halves[half], &grids[half]);
        for (int at = 0; at < 128; at++) {
            unsigned code = code_at(&halves[half], at / 16, at % 16);
            block->nibbles[half * 64 + at % 64] |= (code & 15) << at / 64 * 4;
            block->high_pairs[half * 32 + at % 32] |= (code >> 4) << at / 32 * 2;
        }
    }
}

bool type_can_quantize(WeightType type) {
    return type == TYPE_Q8_0 || type == TYPE_Q4_0 || type == TYPE_Q5_0 || type == TYPE_Q4_K ||
           type == TYPE_Q5_K || type == TYPE_Q6_K;
}

void quantize_row(WeightType type, const float *values, size_t columns, uint8_t *blocks) {
    for (size_t column = 0; column < columns; column += 256) {
        void *block = blocks + type_row_bytes(type, column);
        if (type == TYPE_Q4_K || type == TYPE_Q5_K)
            quantize_k_nibbles(type, values + column, block);
        else if (type == TYPE_Q6_K)
            quantize_q6_k(values + column, block);
        else
            quantize_small_blocks(type, values + column, min_u64(LANES, (columns - column) / 32), block);
    }
}
