/* The CPU's kernels. The table is filled with plain C, which is the specification, and a CPU level
 * then overwrites what it improves. Kernels run on one thread and know nothing of the pool. */
#ifndef KERNELS_CPU_TABLE_H
#define KERNELS_CPU_TABLE_H

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/recurrent_table.h"

enum { STRIP_VALUES = 256, STRIP_CODE_OFFSET = 32 };

/* A strip is 256 activations, quantised to 8-bit codes for integer products. Strips are 64-byte aligned, and
 * a row's last one is padded with zeros. A scale is NaN if any of its values is not finite.
 *
 * The sums let a kernel multiply by the weights' unsigned codes, and subtract their offset afterwards. */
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

/* A tile is what one call of a product kernel computes. Its workspace holds the unpacked weights. */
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

/* An attention step takes at most ATTENTION_ROWS queries. Values are padded to a multiple of VALUE_PADDING,
 * which is the floats in the widest vector. */
enum { ATTENTION_ROWS = 64, VALUE_PADDING = 16 };

/* Returns the byte offset of the scales in one head's keys, or values, on a quantised page. All the codes
 * come first. Keys are transposed: their codes by 32-bit words, and their scales one by one. */
static inline size_t kv_scales_offset(int bits, size_t size) {
    return KV_PAGE_TOKENS * kv_code_bytes(bits, size);
}

/* One step of an online softmax: some queries attend to one head's tokens on one KV page. */
typedef struct {
    KvType type;
    uint32_t rows; /* at most ATTENTION_ROWS */
    uint32_t key_size;
    uint32_t value_size;    /* a multiple of VALUE_PADDING */
    const void *keys;       /* key_size x KV_PAGE_TOKENS */
    const void *values;     /* KV_PAGE_TOKENS x value_size, straight after the keys; NULL in a latent cache */
    const void *upcoming;   /* the next step's keys, or NULL: only ever prefetched */
    const uint16_t *centre; /* key_size halves that are added to every quantised key, or NULL */
    const float *queries;   /* rows x key_size, already scaled and rotated */
    /* Row r sees the page's tokens from first[r] to before end[r], perhaps none. Neither bound decreases from
     * one row to the next. Tokens that no row sees may hold any bytes. */
    const uint8_t *first, *end;
    float *maxima;                   /* of each row's scores so far; starts at -FLT_MAX */
    float *sums;                     /* of exp(score - maximum) */
    float *out;                      /* rows x value_size: the values, weighted likewise */
    float (*scores)[KV_PAGE_TOKENS]; /* workspace for each row */
    bool biased;                     /* `scores` comes with a bias for each score, to which it is added */
} AttentionStep;

/* Loops that only multiply-add or only read. The benchmark times them to find the machine's peak rates. The
 * reference level has none. */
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
    /* Fills only the step's `scores`, for all of the page's tokens. The cache is f32 or f16. */
    void (*score)(const AttentionStep *step);
    /* Writes `count` f32 or f16 rows, at least one, as the first keys of a page. Its other keys may be
     * overwritten. */
    void (*transpose_keys)(void *page, const void *const *rows, size_t count, size_t size, KvType type);
    /* Every level gives the same bits as kv_rotate. */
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
