/* Splits the matrices that llama.cpp's converter stacks by rows. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats/gguf/layouts.h"
#include "io/base/basics.h"

enum { MAX_PARTS = 3, NAME_BYTES = 128 };

/* One layer of a source. */
typedef struct {
    const ModelSource *source;
    const char *architecture;
    unsigned long number;
} SourceLayer;

typedef struct {
    const char *name;
    const char *parts[MAX_PARTS]; /* from the first rows to the last */
    /* Returns the rows of each part but the first, which has the rest. 0 leaves the matrix whole. */
    uint64_t (*later_rows)(const SourceLayer *layer);
} Stacking;

/* Returns a count from the metadata, where a list has an entry for each layer. It is 0 if there is none. */
static uint64_t layer_count_of(const SourceLayer *layer, const char *name) {
    char key[NAME_BYTES];
    snprintf(key, sizeof key, "%s.%s", layer->architecture, name);
    const json_t *value = json_object_get(layer->source->config, key);
    if (json_is_array(value))
        value = json_array_get(value, layer->number);
    json_int_t count = json_integer_value(value);
    return count > 0 && count <= UINT32_MAX ? (uint64_t)count : 0;
}

static uint64_t key_or_value_rows(const SourceLayer *layer) {
    /* Spark and MiMo are published with this matrix fused, and run it so. */
    if (strcmp(layer->architecture, "spark2_5") == 0 || strcmp(layer->architecture, "mimo2") == 0)
        return 0;
    /* A Gated DeltaNet layer has an attn_qkv of its own kind, and no attn_output. Where there is one, its
     * width gives the size of a head, which in some families differs from layer to layer. */
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "blk.%lu.attn_output.weight", layer->number);
    const Tensor *output = source_tensor(layer->source, name);
    uint64_t heads = layer_count_of(layer, "attention.head_count");
    if (!output || output->rank != 2 || heads == 0)
        return 0;
    uint64_t kv_heads = layer_count_of(layer, "attention.head_count_kv");
    return output->shape[1] / heads * (kv_heads > 0 ? kv_heads : heads);
}

static uint64_t stream_count(const SourceLayer *layer) {
    return layer_count_of(layer, "hyper_connection.count");
}

static uint64_t recurrent_value_width(const SourceLayer *layer) {
    return layer_count_of(layer, "ssm.inner_size");
}

static uint64_t recurrent_value_heads(const SourceLayer *layer) {
    return layer_count_of(layer, "ssm.time_step_rank");
}

static const Stacking stackings[] = {
    {.name = "attn_qkv", .parts = {"attn_q", "attn_k", "attn_v"}, .later_rows = key_or_value_rows},
    {.name = "attn_qkv_gate", .parts = {"attn_qkv", "attn_gate"}, .later_rows = recurrent_value_width},
    {.name = "ssm_beta_alpha", .parts = {"ssm_beta", "ssm_alpha"}, .later_rows = recurrent_value_heads},
    {.name = "hc_attn_down_inject", .parts = {"hc_attn_down", "hc_attn_inject"}, .later_rows = stream_count},
    {.name = "hc_ffn_down_inject", .parts = {"hc_ffn_down", "hc_ffn_inject"}, .later_rows = stream_count},
};

/* Recognises a name such as "blk.3.attn_qkv.bias", and gives its layer and its suffix. Returns NULL for a
 * tensor that is not the weights or the bias of a stacked matrix. */
static const Stacking *find_stacking(const char *name, unsigned long *layer, const char **suffix) {
    if (strncmp(name, "blk.", strlen("blk.")) != 0)
        return NULL;
    char *rest;
    *layer = strtoul(name + strlen("blk."), &rest, 10);
    if (*rest != '.')
        return NULL;
    rest++;
    size_t length = strcspn(rest, ".");
    *suffix = rest + length;
    if (strcmp(*suffix, ".weight") != 0 && strcmp(*suffix, ".bias") != 0)
        return NULL;
    for (size_t i = 0; i < COUNT_OF(stackings); i++)
        if (strlen(stackings[i].name) == length && strncmp(rest, stackings[i].name, length) == 0)
            return &stackings[i];
    return NULL;
}

/* Adds the parts of a tensor to `parts`, or nothing if it is to stay whole. */
static Status add_parts(const ModelSource *source, const char *architecture, const Tensor *whole,
                        ModelSource *parts) {
    SourceLayer layer = {.source = source, .architecture = architecture};
    const char *suffix;
    const Stacking *stacking = find_stacking(whole->name, &layer.number, &suffix);
    if (!stacking || whole->rank < 1 || whole->rank > 2)
        return STATUS_OK;
    uint64_t later_rows = stacking->later_rows(&layer);
    if (later_rows == 0)
        return STATUS_OK;
    uint64_t count = stacking->parts[2] ? 3 : 2;
    uint64_t rows = whole->shape[0];
    if (later_rows >= divide_up(rows, count - 1) || whole->data.length % rows != 0)
        return FAIL(STATUS_DAMAGED,
                    "%s: the tensor %s has %" PRIu64
                    " rows, which do not fit the sizes in the model's metadata",
                    whole->data.file->path, whole->name, rows);

    uint64_t row_bytes = whole->data.length / rows;
    uint64_t offset = whole->data.offset;
    for (uint64_t i = 0; i < count; i++) {
        char name[NAME_BYTES];
        snprintf(name, sizeof name, "blk.%lu.%s%s", layer.number, stacking->parts[i], suffix);
        Tensor part = *whole;
        part.name = name;
        part.shape[0] = i == 0 ? rows - (count - 1) * later_rows : later_rows;
        part.data.offset = offset;
        part.data.length = part.shape[0] * row_bytes;
        TRY(source_add_tensor(parts, &part));
        offset += part.data.length;
    }
    return STATUS_OK;
}

Status gguf_split_stacked_matrices(ModelSource *source) {
    const char *architecture = json_string_value(json_object_get(source->config, "general.architecture"));
    if (!architecture)
        return STATUS_OK;

    /* The new list is gathered apart, because the old one is searched meanwhile and must stay sorted. */
    ModelSource plain = {0};
    Status status = STATUS_OK;
    for (size_t i = 0; i < source->tensor_count && status == STATUS_OK; i++) {
        size_t count_before = plain.tensor_count;
        status = add_parts(source, architecture, &source->tensors[i], &plain);
        if (status == STATUS_OK && plain.tensor_count == count_before)
            status = source_add_tensor(&plain, &source->tensors[i]);
    }
    source_free_tensors(source);
    source->tensors = plain.tensors;
    source->tensor_count = plain.tensor_count;
    source->tensor_capacity = plain.tensor_capacity;
    return status;
}
