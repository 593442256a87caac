/* The storage types of weights, and a matrix of one of them. */
#ifndef KERNELS_TYPES_TYPES_H
#define KERNELS_TYPES_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* These numbers are never stored in a file: formats identify a type by its name. */
typedef enum {
    TYPE_F32,
    TYPE_F16,
    TYPE_BF16,
    TYPE_Q8_0,
    TYPE_Q4_0,
    TYPE_Q5_0,
    TYPE_Q4_K,
    TYPE_Q5_K,
    TYPE_Q6_K,
    TYPE_Q4_1,
    TYPE_Q5_1,
    TYPE_Q2_K,
    TYPE_Q3_K,
    TYPE_MXFP4,
    TYPE_IQ4_NL,
    TYPE_IQ4_XS,
    TYPE_IQ3_S,
    TYPE_IQ3_XXS,
    TYPE_IQ2_S,
    TYPE_IQ2_XS,
    TYPE_IQ2_XXS,
    TYPE_IQ1_M,
    TYPE_IQ1_S,
    TYPE_Q2_0,
    TYPE_NVFP4,
    TYPE_F8_E4M3, /* an E4M3 number with no scale */
    /* These keep their scales in a plane of their own. Nibbles follow each other, the low one first. */
    TYPE_AFFINE4, /* value = scale * code + bias */
    TYPE_AFFINE8,
    TYPE_INT4, /* value = scale * (code - 8) */
    TYPE_FP4,  /* value = scale * an E2M1 number */
    TYPE_FP8,  /* value = scale * an E4M3 number */
    /* These are NVFP4 with a scale for the whole tensor, which is in PLANE_SCALES. */
    TYPE_NVFP4_SCALED, /* value = scale * a value of TYPE_NVFP4 */
    TYPE_NVFP4_PLANAR, /* value = scale * an E4M3 number for each 16 weights * an E2M1 number */
    TYPE_COUNT,
} WeightType;

typedef struct {
    const char *name;      /* with one plane: as GGUF and safetensors spell it */
    uint32_t block_values; /* a row's length is a multiple of this */
    uint32_t block_bytes;  /* in the first plane */
    uint32_t plane_count;
} TypeTraits;

const TypeTraits *type_traits(WeightType type);
bool type_from_name(const char *name, WeightType *type);
/* Returns the bytes of one row in the first plane, which for a block type is the whole row. */
size_t type_row_bytes(WeightType type, size_t columns);

/* A plane is one of the arrays that a matrix is stored in. Block types keep everything in the first; other
 * layouts store scales and biases apart. TYPE_NVFP4_PLANAR has no biases. Its third plane instead has a row
 * for each row of weights, with a byte for each NVFP4_GROUP of them. */
enum { PLANE_CODES, PLANE_SCALES, PLANE_BIASES, PLANE_COUNT, PLANE_GROUP_SCALES = PLANE_BIASES };
enum { NVFP4_GROUP = 16 };

/* Returns whether a plane covers the matrix as its Scaling says. Any other has a row for each row of weights.
 */
static inline bool plane_is_tiled(WeightType type, uint32_t plane) {
    return plane == PLANE_SCALES || (plane == PLANE_BIASES && type != TYPE_NVFP4_PLANAR);
}

/* Returns whether a type's scale must serve whole rows, so that its column_shift is WHOLE_SHIFT. */
static inline bool type_scales_whole_rows(WeightType type) {
    return type == TYPE_NVFP4_SCALED || type == TYPE_NVFP4_PLANAR;
}

typedef struct {
    const uint8_t *data; /* any alignment; NULL if the type has no such plane */
    size_t row_stride;   /* in bytes */
} Plane;

/* SCALE_F32_INVERSE is a float that holds one over the scale. SCALE_F32_AMAX is one that holds a matrix's
 * largest magnitude, which is the scale times NVFP4_AMAX_DIVISOR. Only types that scale whole rows take these
 * two. */
typedef enum { SCALE_F32, SCALE_F16, SCALE_BF16, SCALE_E8M0, SCALE_F32_INVERSE, SCALE_F32_AMAX } ScaleType;

/* The largest E2M1 code, 6, times the largest E4M3 scale of a group, 448. */
#define NVFP4_AMAX_DIVISOR 2688.0f

/* A scale serves at least 2^LEAST_COLUMN_SHIFT columns. A shift of WHOLE_SHIFT covers any row or column. */
enum { LEAST_COLUMN_SHIFT = 5, WHOLE_SHIFT = 31 };

/* How the planes of scales and biases cover a matrix: each of their values serves a tile of
 * 2^row_shift x 2^column_shift weights. Tiles at the edges may be partial. */
typedef struct {
    ScaleType type;
    uint32_t row_shift, column_shift;
    uint32_t skipped_rows; /* of the first tiles, where the matrix was cut from a taller one */
} Scaling;

/* rows x columns: it maps `columns` inputs to `rows` outputs. No byte before a plane's first row or after
 * its last is read. */
typedef struct {
    WeightType type;
    uint32_t rows, columns;
    Plane planes[PLANE_COUNT];
    Scaling scaling; /* for types with several planes */
} Matrix;

static inline size_t scale_bytes(ScaleType type) {
    if (type == SCALE_F32 || type == SCALE_F32_INVERSE || type == SCALE_F32_AMAX)
        return 4;
    return type == SCALE_E8M0 ? 1 : 2;
}

/* Returns the row of the scales and biases that serves a row of weights. */
static inline size_t scaling_row(Scaling scaling, size_t row) {
    return (row + scaling.skipped_rows) >> scaling.row_shift;
}

/* These need only the matrix's type, shape and scaling. */
size_t matrix_plane_rows(const Matrix *matrix, uint32_t plane);
size_t matrix_plane_row_bytes(const Matrix *matrix, uint32_t plane);
/* Returns the bytes of one element of a plane: a block of codes, or a scale. */
size_t matrix_plane_unit(const Matrix *matrix, uint32_t plane);
size_t matrix_bytes(const Matrix *matrix);
/* Points the planes at matrix_bytes of memory, one after another. */
void matrix_place(Matrix *matrix, const uint8_t *data);
/* Returns a view of `count` of the matrix's rows. It reads no weights, so they may be on any device. */
Matrix matrix_rows(const Matrix *matrix, size_t first, size_t count);

/* Writes the `columns` values of one row of a matrix in host memory. */
void matrix_decode_row(const Matrix *matrix, size_t row, float *values);

/* The form in which a weight type's kernels take their activations: 8-bit codes with a scale for every 32
 * values (narrow) or for every 256 (wide), or plain floats (none). */
typedef enum { ENCODING_NARROW, ENCODING_WIDE, ENCODING_NONE } Encoding;

Encoding type_encoding(WeightType type);

#endif
