/* The operations that layers are written in. A device runs them in the order given, perhaps later
 * than the call: results reach the host only through `download`, and memory that an operation
 * reads may be reused only after `wait`. Operations neither allocate nor fail; `wait` reports
 * what went wrong. One thread at a time calls a device.
 *
 * On the CPU every result is bit-identical whatever the thread count, the alignment of the
 * weights, or the other products that share a `multiply` call. Given a RowKind, a row's result does not
 * depend on the other rows of its call either. */
#ifndef KERNELS_DEVICE_H
#define KERNELS_DEVICE_H

#include "io/base/error.h"
#include "kernels/router.h"
#include "kernels/types/kv_types.h"
#include "kernels/types/types.h"

typedef struct Device Device;
/* Bytes that only a device's operations may read or write. */
typedef struct DeviceMemory DeviceMemory;
typedef struct RecurrentOps RecurrentOps;
typedef struct MixingOps MixingOps;
typedef struct SparseOps SparseOps;

/* rows x columns of float32, one row per token, `stride` values apart. */
typedef struct {
    DeviceMemory *memory;
    uint32_t rows, columns, stride;
} Buffer;

/* Returns the address of the float at index `value`, or NULL if the buffer has no memory. Optional buffers
 * have none, and neither have buffers while scratch is only being measured. */
static inline DeviceMemory *buffer_at(Buffer buffer, size_t value) {
    return buffer.memory ? (DeviceMemory *)((char *)buffer.memory + value * sizeof(float)) : NULL;
}

static inline Buffer buffer_rows(Buffer buffer, size_t first, size_t count) {
    buffer.memory = buffer_at(buffer, first * buffer.stride);
    buffer.rows = (uint32_t)count;
    return buffer;
}

static inline Buffer buffer_columns(Buffer buffer, size_t first, size_t count) {
    buffer.memory = buffer_at(buffer, first);
    buffer.columns = (uint32_t)count;
    return buffer;
}

/* Views a buffer that has no gaps between its rows as shorter rows, such as one for each head. */
static inline Buffer buffer_split(Buffer buffer, uint32_t columns) {
    buffer.rows *= buffer.columns / columns;
    buffer.columns = columns;
    buffer.stride = columns;
    return buffer;
}

/* The input of matrix products. The device keeps re-encoded (8-bit) copies of its rows in
 * `workspace`, each made when a product first needs it, so many products share one encoding. */
typedef struct {
    Buffer values;
    DeviceMemory *workspace; /* operand_bytes(rows, columns), 64-byte aligned */
} Operand;

typedef enum {
    ACTIVATION_SILU,
    ACTIVATION_GELU_TANH,
    ACTIVATION_GELU,
    ACTIVATION_QUICK_GELU, /* g * sigmoid(QUICK_GELU_SLOPE * g) */
    ACTIVATION_SIGMOID,
    ACTIVATION_SITU, /* gate_cap * tanh(g / gate_cap) * sigmoid(g) */
    ACTIVATION_RELU, /* in a product without a gate, each value gates itself: a squared ReLU */
    ACTIVATION_COUNT
} ActivationFunction;

#define QUICK_GELU_SLOPE 1.702f

/* How a gate g acts on a value x: (x + offset) * function(g). All zeros is SwiGLU. */
typedef struct {
    ActivationFunction function;
    float limit; /* unless 0, it first bounds x on both sides and g from above; a NaN stays one */
    float offset;
    float gate_cap;
    float value_cap; /* unless 0, x first becomes value_cap * tanh(x / value_cap) */
} Activation;

/* One matrix product. For each row i of `out`, with x the input row input_rows[i], or first_row + i if there
 * is no list:
 *
 *     without a gate   out[i] = weights . x + bias; but see ACTIVATION_RELU
 *     with a gate      the same, gated by (gate . x + gate_bias) as `activation` says
 */
typedef struct {
    const Matrix *weights;
    const Matrix *gate;     /* optional; may have another type than `weights` */
    Buffer bias, gate_bias; /* optional (memory NULL); one row */
    Activation activation;
    uint32_t first_row;
    const uint32_t *input_rows; /* host memory */
    const float *factors;       /* optional, in host memory; without a gate, they multiply out's rows */
    Buffer out;
} Product;

typedef struct {
    const Operand *input;
    const Product *products;
    size_t count;
} ProductList;

/* RoPE rotates value i together with value i + n/2 (NeoX style), or value 2i with value 2i + 1. */
typedef enum { ROPE_HALVES, ROPE_NEIGHBOURS } RopePairing;

enum { KV_PAGE_TOKENS = 64, MAX_HEAD_SIZE = 640 };

/* One layer's keys and values. The layout inside a page is the device's own, and a new page, or
 * the part of one past the newest token, holds arbitrary bytes. */
typedef struct {
    KvType type;
    uint32_t heads, key_size, value_size; /* sizes are per head, at most MAX_HEAD_SIZE; see kv_unmet_need */
    DeviceMemory *const *pages;           /* host array; each kv_page_bytes, 64-byte aligned */
    bool latent; /* no values are stored: a value is the start of its key. The type is not a rotated one. */
    bool scattered; /* only sparse attention reads it, so a layout that keeps each token together may pay */

    /* A calibrated cache has a rotated type, and only `attend` reads it, with no window.
     *
     * Attention takes its first KV_PAGE_TOKENS tokens from `first_page`, which has their keys as they came
     * and their values rotated. A later key is multiplied by `balance`, is rotated, and loses its page's
     * centre before it is quantised. The caller writes the centres before it stores a page's tokens. Exports
     * and imports leave all three out. */
    bool calibrated;
    DeviceMemory *first_page;    /* in the shape that kv_first_page_shape gives */
    const DeviceMemory *balance; /* heads x key_size floats above 0 */
} KvCache;

static inline KvCache kv_first_page_shape(const KvCache *cache) {
    KvCache shape = *cache;
    shape.type = KV_F16;
    shape.calibrated = false;
    return shape;
}

/* Returns the bytes that kv_export writes for one token: all heads' keys, then all heads' values, in the
 * cache's type. */
static inline size_t kv_token_bytes(const KvCache *cache) {
    size_t value_bytes = cache->latent ? 0 : kv_row_bytes(kv_value_bits(cache->type), cache->value_size);
    return cache->heads * (kv_row_bytes(kv_key_bits(cache->type), cache->key_size) + value_bytes);
}

/* On every device, a calibrated cache's page ends with its centres: heads x key_size halves. */
static inline size_t kv_centres_offset(const KvCache *cache) {
    return KV_PAGE_TOKENS * kv_token_bytes(cache);
}

static inline size_t kv_centres_bytes(const KvCache *cache) {
    return cache->calibrated ? sizeof(uint16_t) * cache->heads * cache->key_size : 0;
}

/* A learned bias on the scaled scores, which depends on the query and on how far back the key is. It is the
 * dot product of the query head's features with that distance's column of the table, and 0 beyond the table.
 */
typedef struct {
    Buffer features; /* tokens x (query heads * table.rows); no memory if there is no bias */
    Buffer table;    /* its columns run in the order of the keys: the last is for distance 0 */
} RelativeBias;

typedef struct {
    uint32_t position; /* of the first query */
    uint32_t window;   /* a query sees this many tokens, itself included; 0 for all before it */
    float scale;
    /* Optional. For each query head, a score that joins the softmax and has no value. There is one row for
     * all the tokens, or a row for each. */
    Buffer sinks;
    RelativeBias relative;
} AttentionSpan;

/* Returns the sinks of `count` tokens from number `first` on. */
static inline Buffer sinks_of_tokens(Buffer sinks, size_t first, size_t count) {
    return sinks.rows > 1 ? buffer_rows(sinks, first, count) : sinks;
}

/* Returns the span of `count` of the queries, from number `first` on. */
static inline AttentionSpan attention_span_rows(AttentionSpan span, uint32_t first, uint32_t count) {
    span.position += first;
    span.sinks = sinks_of_tokens(span.sinks, first, count);
    span.relative.features = buffer_rows(span.relative.features, first, count);
    return span;
}

typedef struct {
    size_t (*operand_bytes)(size_t rows, size_t columns);
    size_t (*kv_page_bytes)(const KvCache *cache);

    /* Host rows are contiguous. `upload` has read them when it returns, and `download` waits for the
     * operations before it. */
    void (*upload)(Device *device, Buffer to, const float *from);
    void (*download)(Device *device, float *to, Buffer from);
    Status (*wait)(Device *device);

    /* Discards the operand's encoded copies. Call it before the first product, and whenever its rows
     * change. */
    void (*reset_operand)(Device *device, const Operand *operand);
    /* Computes any number of products of one input, and shares out their work together. */
    void (*multiply)(Device *device, const Operand *input, const Product *products, size_t count);
    /* Does what `multiply` would with the first products, and then with the second. Each of those reads
     * either the very rows that one first product writes, or rows that were there before, and has no gate.
     * NULL where a device gains nothing from this; see device_multiply_twice. */
    void (*multiply_twice)(Device *device, ProductList first, ProductList second);
    /* Computes one product whose weights are stored transposed, with a row for each input value, in a type of
     * one plane. If there is a gate, it is the same matrix: its even columns gate its odd ones. NULL where a
     * device lacks this; the CPU has it. */
    void (*multiply_transposed)(Device *device, Buffer input, const Product *product);

    /* `to` and `from` must not overlap. */
    void (*copy)(Device *device, Buffer to, Buffer from);
    /* Normalises each run of weight.columns values: a whole row, or one head. A weight with no memory
     * is all ones. `out` may be `in`. */
    void (*rms_norm)(Device *device, Buffer out, Buffer in, Buffer weight, float epsilon);
    /* Rotates the first angles.columns values of every head; the last head may end there. A row of
     * `angles` holds its token's cosines, then as many sines. */
    void (*rope)(Device *device, Buffer x, uint32_t head_size, Buffer angles, RopePairing pairing);
    void (*scale)(Device *device, Buffer x, float factor);
    void (*clamp)(Device *device, Buffer x, float limit);
    /* x = limit * tanh(x / limit), or NaN where x is not finite */
    void (*soft_cap)(Device *device, Buffer x, float limit);
    /* x += factor * addend */
    void (*add)(Device *device, Buffer x, Buffer addend, float factor);
    /* Multiplies each run of x.columns / gates.columns values by the sigmoid of its gate. `gates` may be
     * `x`. */
    void (*sigmoid_gate)(Device *device, Buffer x, Buffer gates);
    /* out[t] = the sum over j < per_row, in that order, of parts[part_rows[t * per_row + j]]. The list is
     * host memory. */
    void (*sum_rows)(Device *device, Buffer out, Buffer parts, const uint32_t *part_rows, uint32_t per_row);

    /* keys: tokens x (heads * key_size); values: tokens x (heads * value_size), ignored if latent */
    void (*kv_store)(Device *device, const KvCache *cache, uint32_t position, Buffer keys, Buffer values);
    void (*kv_export)(Device *device, const KvCache *cache, uint32_t first, uint32_t count, void *to);
    void (*kv_import)(Device *device, const KvCache *cache, uint32_t first, uint32_t count, const void *from);
    /* Causal attention over the cache, which already holds the queries' own tokens. Consecutive
     * query heads share a KV head. queries: tokens x (query heads * key_size) */
    void (*attend)(Device *device, Buffer out, Buffer queries, const KvCache *cache, AttentionSpan span);

    /* Ranks each row's experts. A row of `ranking` receives the best ids, best first and at least top_k of
     * them, and then a value for each: the weights of the first top_k, and the others' router_nearness to the
     * last of those. It starts with NaN if a score or a weight is not finite. If the router has a table, the
     * rows come with their top_k ids. `merits` is scratch in the shape of `logits`. */
    void (*route)(Device *device, Buffer ranking, Buffer logits, Buffer merits, const Router *router);

    /* NULL where a device lacks them. */
    const RecurrentOps *recurrent;
    const SparseOps *sparse;
    const MixingOps *mixing;

    void (*destroy)(Device *device);
} DeviceOps;

/* The CPU has two ways to multiply and to attend, which round differently: one is fast for a single row, and
 * the other for many. Choosing by what the rows are, and not by how many share a call, keeps a row's result
 * the same for any size of chunk or batch. */
typedef enum {
    ROWS_OF_ANY_KIND, /* whichever is faster for their number */
    ROWS_DECODED,     /* each is the newest token of a reply */
    ROWS_OF_PROMPT,
} RowKind;

struct Device {
    const DeviceOps *ops;
    const char *name;
    bool is_host; /* its memory is the host's, so the host can read its weights */
    /* If set, the calling thread runs this between pieces of a long operation, about every 50 us of
     * work or every piece, so that reads keep flowing without a thread of their own. */
    void (*poll)(void *user);
    void *poll_user;
    RowKind row_kind; /* of the operations that follow */
    /* `poll` may set this. Operations may then leave their work undone, until the caller clears it. */
    bool abandoned;
};

/* Runs the two halves of a feed-forward layer, or of several experts. Either list may be empty. */
static inline void device_multiply_twice(Device *device, ProductList first, ProductList second) {
    if (device->ops->multiply_twice && first.count > 0 && second.count > 0) {
        device->ops->multiply_twice(device, first, second);
        return;
    }
    if (first.count > 0)
        device->ops->multiply(device, first.input, first.products, first.count);
    if (second.count > 0)
        device->ops->multiply(device, second.input, second.products, second.count);
}

#endif
