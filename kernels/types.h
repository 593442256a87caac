/* The storage types of weights, and a matrix of one of them. */
#ifndef KERNELS_TYPES_H
#define KERNELS_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Never stored in a file: formats identify a type by its name. */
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
    TYPE_COUNT,
} WeightType;

typedef struct {
    const char *name;      /* as GGUF and safetensors spell it */
    uint32_t block_values; /* a row's length is a multiple of this */
    uint32_t block_bytes;  /* in the first plane */
} TypeTraits;

const TypeTraits *type_traits(WeightType type);
bool type_from_name(const char *name, WeightType *type);
/* Of the first plane. */
size_t type_row_bytes(WeightType type, size_t columns);

/* Block types keep everything in the first plane; other layouts store scales and biases apart. */
enum { PLANE_CODES, PLANE_SCALES, PLANE_BIASES, PLANE_COUNT };

typedef struct {
    const uint8_t *data; /* any alignment; NULL if the type has no such plane */
    size_t row_stride;   /* in bytes */
} Plane;

/* rows x columns: it maps `columns` inputs to `rows` outputs. No byte outside its rows is read. */
typedef struct {
    WeightType type;
    uint32_t rows, columns;
    Plane planes[PLANE_COUNT];
} Matrix;

/* Writes the `columns` values of one row of a matrix in host memory. */
void matrix_decode_row(const Matrix *matrix, size_t row, float *values);

#endif
