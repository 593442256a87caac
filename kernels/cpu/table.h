/* The CPU's kernels. The table is filled with plain C, which is the specification, and a CPU level
 * then overwrites what it improves. Kernels run on one thread and know nothing of the pool. */
#ifndef KERNELS_CPU_TABLE_H
#define KERNELS_CPU_TABLE_H

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/recurrent_table.h"

enum { STRIP_VALUES = 256, STRIP_CODE_OFFSET = 32 };

/* 256 encoded activations, 64-byte aligned. A row's last strip is padded with zeros. Where a scale
 * covers a value that is not finite, it is NaN. */
typedef struct {
    int8_t codes[STRIP_VALUES];
    struct {
        float scale;     /* all alike in the wide encoding */
        float sum;       /* scale * the sum of the codes */
    } groups[8];         /* of 32 codes */
    int32_t offsets[16]; /* -STRIP_CODE_OFFSET * the sum of each 16 codes */
} Strip;

/* Values that are all smaller than this are encoded as zeros, since 127 over them may overflow. */
#define SMALLEST_ENCODED 1e-36f

enum { TILE_ROWS = 32, TILE_TOKENS = 256, TILE_WORKSPACE_BYTES = 48 << 10 };

/* out[t][r] = row (first_row + r) of the matrix . inputs[t] */
typedef struct {
    const Matrix *matrix;
    uint32_t first_row, rows;  /* at most TILE_ROWS */
    uint32_t tokens;           /* at most TILE_TOKENS */
    const void *const *inputs; /* rows of Strip, or of float for ENCODING_NONE */
    float (*out)[TILE_ROWS];   /* 64-byte aligned; values past `rows` may be overwritten */
    void *workspace;           /* TILE_WORKSPACE_BYTES, 64-byte aligned */
    const uint8_t *upcoming;   /* weights that are likely to be wanted next: only ever prefetched */
    size_t upcoming_bytes;
} Tile;

/* Within each kernel, a token's result does not depend on the other tokens of its tile. */
typedef struct {
    void (*stream)(const Tile *tile); /* for few tokens: reads the rows as they lie */
    void (*gemm)(const Tile *tile);   /* for many: unpacks the rows once */
    uint32_t gemm_tokens;             /* the fewest for which `gemm` is the faster */
} ProductKernels;

enum { ATTENTION_ROWS = 64, VALUE_PADDING = 16 };

/* A page's quantised keys, or values, are all their codes and then all their scales. Keys are
 * transposed: codes by 32-bit words, and scales one by one. */
static inline size_t kv_scales_offset(int bits, size_t size) {
    return KV_PAGE_TOKENS * kv_code_bytes(bits, size);
}

/* One step of an online softmax: some queries meet one head's part of a KV page. */
typedef struct {
    KvType type;
    uint32_t rows; /* at most ATTENTION_ROWS */
    uint32_t key_size;
    uint32_t value_size;  /* a multiple of VALUE_PADDING */
    const void *keys;     /* key_size x KV_PAGE_TOKENS */
    const void *values;   /* KV_PAGE_TOKENS x value_size, straight after the keys; NULL in a latent cache */
    const void *upcoming; /* the next step's keys, or NULL: only ever prefetched */
    const float *queries; /* rows x key_size, already scaled and rotated */
    /* A row sees the page's tokens from first to before end, perhaps none. Neither falls from one row
     * to the next. Tokens that no row sees may hold any bytes. */
    const uint8_t *first, *end;
    float *maxima;                   /* of each row's scores so far; starts at -FLT_MAX */
    float *sums;                     /* of exp(score - maximum) */
    float *out;                      /* rows x value_size: the values, weighted likewise */
    float (*scores)[KV_PAGE_TOKENS]; /* workspace for each row */
} AttentionStep;

/* Loops that do nothing but multiply-add or read, for timing. The reference level has none. */
typedef struct {
    uint64_t (*floats)(uint64_t rounds); /* both return the number of multiply-adds */
    uint64_t (*integers)(uint64_t rounds);
    void (*read)(const uint8_t *data, size_t bytes);
} Ceilings;

typedef struct {
    Ceilings ceilings;
    ProductKernels products[TYPE_COUNT];
    void (*encode)(Strip *out, const float *in, size_t count, Encoding encoding);
    void (*attend)(const AttentionStep *step);
    /* These two are for f32 and f16. The first only fills `scores`, for all of the page's tokens. */
    void (*score)(const AttentionStep *step);
    /* Makes `count` rows, at least one, the first keys of a page; its other keys may be overwritten. */
    void (*transpose_keys)(void *page, const void *const *rows, size_t count, size_t size, KvType type);
    /* Flips signs and applies the orthonormal Hadamard transform, or undoes that. `count` is a power of
     * two from KV_RUN up. Every level gives the same bits. */
    void (*hadamard)(float *x, const uint32_t *signs, size_t count, bool undo);
    KvFit *fit_levels;
    void (*to_halves)(uint16_t *out, const float *in, size_t count);
    /* `out` may be `in`. */
    void (*activate)(float *out, const float *in, const float *gate, size_t count, Activation activation);
    void (*soft_cap)(float *x, float limit, size_t count);
    /* A NULL weight is all ones. */
    void (*rms_norm)(float *out, const float *in, const float *weight, size_t count, float epsilon);
    /* Rotates each pair (x[i], x[pairs + i]). `angles` holds the cosines, then the sines. */
    void (*rotate_halves)(float *x, const float *angles, size_t pairs);
    /* out = factor * in; `out` may be `in` */
    void (*scale)(float *out, const float *in, float factor, size_t count);
    /* x += factor * addend */
    void (*add)(float *x, const float *addend, float factor, size_t count);
    RecurrentKernels recurrent;
} Kernels;

/* The level must be available. */
void kernels_init(Kernels *kernels, CpuLevel level);

void kernels_fill_reference(Kernels *kernels);
void kernels_fill_avx2(Kernels *kernels);
void kernels_fill_avx512(Kernels *kernels);
void kernels_fill_neon(Kernels *kernels);

static inline const uint8_t *matrix_row(const Matrix *matrix, size_t row) {
    return matrix->planes[PLANE_CODES].data + row * matrix->planes[PLANE_CODES].row_stride;
}

#endif
