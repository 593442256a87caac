/* What a family file uses to turn a model's config and tensors into a network.
 *
 * Keys and tensors are named by all their spellings at once, "hidden_size|embedding_length", so a family
 * is written once for every format. The first error sticks and later calls do nothing, so a family
 * checks only before it computes with what it read. */
#ifndef RUNTIME_BUILDER_BUILDER_H
#define RUNTIME_BUILDER_BUILDER_H

#include "runtime/forward/network.h"

enum { MAX_DIMENSION = 1 << 22 };

typedef struct {
    const ModelSource *source;
    Network *network;
    KvType kv_type;
    Status status;
    int layer;                /* whose tensors are named, or NO_LAYER */
    const char *architecture; /* as the source names it */
    const char *prefix;       /* what the source has in place of "model." */
    bool *used;               /* for each tensor, whether the family has read or skipped it */
    const char *layer_prefix; /* unless NULL, it replaces the usual start of a layer's names */
    /* Where to look for an MTP head: in `source` itself, in a file of its own, or nowhere if NULL. */
    const ModelSource *draft_source;
    bool draft_head_failed; /* the error in `status` is the head's, and the model may do without it */
    void *last_moe;         /* so that each MoE layer can look ahead to the next */
} NetworkBuilder;

static inline bool builder_ok(const NetworkBuilder *builder) {
    return builder->status == STATUS_OK;
}

static inline bool builder_reads_gguf(const NetworkBuilder *builder) {
    return builder->source->naming == NAMING_GGUF;
}

static inline bool builder_is_in_draft_head(const NetworkBuilder *builder) {
    return builder->layer == (int)builder->network->layer_count;
}

/* Records an error, unless there is one already. The message gets the model's path in front. */
void builder_fail(NetworkBuilder *builder, Status status, const char *format, ...) PRINTF_LIKE(3);
/* Returns zeroed memory that the network owns, or NULL after any failure. */
void *builder_allocate(NetworkBuilder *builder, size_t bytes);
void builder_add_step(NetworkBuilder *builder, const Layer *step);
/* Adds a step that only reads the stream. It goes before the last one so far, if that is in the same layer.
 */
void builder_add_step_before_last(NetworkBuilder *builder, const Layer *step);
/* Notes for the speed estimate that a query costs `width` multiply-adds for each key. It sees at most `reach`
 * keys, or all of them if that is 0. */
void builder_count_attention(NetworkBuilder *builder, uint64_t width, uint64_t reach);
/* Notes a kernel that the current layer runs, for the self-test of a GPU. */
void builder_use_kernel(NetworkBuilder *builder, KernelCheck check);
/* Gives a layer that has a state its state_index. */
void builder_add_state(NetworkBuilder *builder, Layer *layer);
/* Keeps the layers from `first` to the current one on one device, so that they can read each other's states.
 */
void builder_share_device(NetworkBuilder *builder, int first);
/* Gives the preparation its index. It lies in memory from builder_allocate. */
void builder_add_preparation(NetworkBuilder *builder, Preparation *preparation);

/* ---- The config. A GGUF key is spelled without its architecture; a dot leads into a JSON object. A
 * null counts as absent, and a wrapper's text_config comes before its own keys. Within a layer, a list stands
 * for that layer's entry. ---- */

/* Returns the JSON value, or NULL if it is absent. A list is returned whole, even within a layer. */
const json_t *config_value(const NetworkBuilder *builder, const char *keys);
/* Returns a required number from 1 to MAX_DIMENSION. After a failure it returns 1, which is safe to divide
 * by. */
uint32_t config_count(NetworkBuilder *builder, const char *keys);
/* Returns the fallback if the number is absent or 0. */
uint32_t config_count_or(NetworkBuilder *builder, const char *keys, uint32_t fallback);
float config_real_or(NetworkBuilder *builder, const char *keys, float fallback);
bool config_flag_or(NetworkBuilder *builder, const char *keys, bool fallback);
const char *config_text_or(NetworkBuilder *builder, const char *keys, const char *fallback);
/* Returns the current layer's place in a list of layer numbers, or -1 if it is not listed. */
int config_layer_place(const NetworkBuilder *builder, const char *keys);
/* Refuses a model that sets an option which would change its output: to anything but false or 0. */
void config_refuse(NetworkBuilder *builder, const char *keys);

/* ---- Tensors, named without their layer's prefix and without ".weight". '#' stands for an expert, and
 * "model." for the prefix that the source has. ---- */

#define EMBEDDING_NAMES "token_embd|model.embed_tokens|model.embed|model.embedding|model.embeddings"
#define HEAD_NAMES "output|lm_head|language_model.lm_head|head|model.unembed"
#define PREDICTION_LAYER_KEYS "num_nextn_predict_layers|nextn_predict_layers|num_mtp_layers|num_mtp_modules"

/* Finds the prefix. Passes over the towers of a multimodal model, and a module for multi-token prediction. */
void weights_find_language_model(NetworkBuilder *builder);
/* Refuses a file that holds only a draft head, which guesses tokens for another model. */
void weights_refuse_draft_head(NetworkBuilder *builder);
/* Skips a layer if its own tensors show that it is for multi-token prediction. Returns true for such a layer
 * and for one with no tensors, and false for an ordinary layer. */
bool weights_skip_prediction_layer(NetworkBuilder *builder, uint32_t layer);
/* Marks a tensor as used without reading it, if there is one. */
void weights_skip(NetworkBuilder *builder, const char *names);
/* Refuses a method that is not supported, and passes over the scales of activations. */
void weights_check_quantisation(NetworkBuilder *builder);
/* Fails because none of `names` exists, and tells an incomplete model from a layout that is not supported. */
void weights_fail_missing(NetworkBuilder *builder, const char *names, const char *full_name);
bool weights_exist(const NetworkBuilder *builder, const char *names);
/* Returns the first dimension, or 0 if there is no such tensor. */
uint32_t weights_row_count(const NetworkBuilder *builder, const char *names);
/* The next four check a tensor's shape and return where it lies on disk. They load nothing. */
StoredMatrix weights_stored(NetworkBuilder *builder, const char *names, uint32_t rows, uint32_t columns);
/* All but the last dimension count as rows. */
StoredMatrix weights_shaped(NetworkBuilder *builder, const char *names, const uint64_t *shape, uint32_t rank);
/* The tensor must be I32 or I64. It is described as float32 with a column for each 32 bits. Only a derivation
 * can read it. */
StoredMatrix weights_integers(NetworkBuilder *builder, const char *names, uint32_t rows, uint32_t columns);
/* Returns one expert's matrix, from a stack of `experts` matrices, or from a tensor for each. */
StoredMatrix weights_of_expert(NetworkBuilder *builder, const char *names, uint32_t expert, uint32_t experts,
                               uint32_t rows, uint32_t columns);
/* These become resident: the pointers are filled when the network is loaded, so they must lead into
 * memory from builder_allocate. */
void weights_matrix(NetworkBuilder *builder, const char *names, uint32_t rows, uint32_t columns,
                    Matrix *matrix);
void weights_vector(NetworkBuilder *builder, const char *names, uint32_t length, Buffer *vector);
/* Keeps the ".bias" beside a matrix. The vector keeps no columns if there is none. */
void weights_bias(NetworkBuilder *builder, const char *names, uint32_t length, Buffer *vector);
/* Keeps a vector as floats in host memory, even if its layer runs on the GPU. */
void weights_host_vector(NetworkBuilder *builder, const char *names, uint32_t length, const float **values);
/* Keeps any weights resident. Unlike the calls above, it can derive what stays from what is stored. */
void weights_keep(NetworkBuilder *builder, Resident wanted);
/* How far the search for weights has come. */
typedef struct {
    Resident *newest;
    uint64_t assumed_bytes; /* if there is only a config */
} WeightsMark;

WeightsMark weights_mark(const NetworkBuilder *builder);
/* Says that the calls since `start` repeat those just before `first_end`, in the same layer. The weights that
 * they keep then share the earlier ones' memory. */
void weights_share(NetworkBuilder *builder, WeightsMark start, WeightsMark first_end);
/* Notes a product for forecasts; weights_matrix does so itself. */
void weights_count_work(NetworkBuilder *builder, Workload work);

#endif
