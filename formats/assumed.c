#include "formats/assumed.h"

#include <stdlib.h>
#include <string.h>

#include "formats/weight_layout.h"
#include "io/base/basics.h"
#include "io/base/report.h"

typedef struct {
    WeightType type;
    Scaling scaling;
} Storage;

/* How the weights of each role are taken to be stored. The stand-in file keeps this as its state. */
typedef struct {
    Storage by_role[ASSUMED_ROLES];
} Assumption;

/* The sides of groups and tiles, as powers of two. */
enum { GROUP_OF_32 = 5, GROUP_OF_64 = 6, TILE_OF_128 = 7 };

/* These limits on a tensor and on a model keep sums of sizes from overflowing. */
#define MOST_VALUES 0x1p37
#define MOST_BYTES ((uint64_t)1 << 46)

static const Storage fp4 = {TYPE_FP4, {.type = SCALE_E8M0, .column_shift = GROUP_OF_32}};
static const Storage int4 = {TYPE_INT4, {.type = SCALE_BF16, .column_shift = GROUP_OF_32}};
static const Storage mlx4 = {TYPE_AFFINE4, {.type = SCALE_BF16, .column_shift = GROUP_OF_64}};
static const Storage mlx8 = {TYPE_AFFINE8, {.type = SCALE_BF16, .column_shift = GROUP_OF_64}};
static const Storage nvfp4 = {TYPE_NVFP4_PLANAR,
                              {.type = SCALE_F32, .row_shift = WHOLE_SHIFT, .column_shift = WHOLE_SHIFT}};
static const Storage fp8 = {TYPE_FP8,
                            {.type = SCALE_F32, .row_shift = TILE_OF_128, .column_shift = TILE_OF_128}};

/* Returns a key's value in the config's text model, or else in the config itself. */
static const json_t *setting(const json_t *config, const char *key) {
    const json_t *value = json_object_get(json_object_get(config, "text_config"), key);
    return value && !json_is_null(value) ? value : json_object_get(config, key);
}

static bool says(const json_t *object, const char *key, const char *text) {
    const char *value = json_string_value(setting(object, key));
    return value && strcmp(value, text) == 0;
}

static Storage plain_storage(const json_t *config) {
    const char *key = json_is_string(setting(config, "dtype")) ? "dtype" : "torch_dtype";
    if (says(config, key, "float32"))
        return (Storage){.type = TYPE_F32};
    return (Storage){.type = says(config, key, "float16") ? TYPE_F16 : TYPE_BF16};
}

/* Returns what compressed-tensors says of the weights in its first group, or what MLX says of all weights. */
static const json_t *weight_settings(const json_t *quantisation) {
    void *first = json_object_iter(json_object_get(quantisation, "config_groups"));
    return first ? json_object_get(json_object_iter_value(first), "weights") : quantisation;
}

static Status read_assumption(const ModelSource *source, Assumption *assumption) {
    const json_t *quantisation = weight_layout_config(source);
    const json_t *weights = weight_settings(quantisation);
    json_int_t bits = json_integer_value(json_object_get(weights, "num_bits"));
    json_int_t mlx_bits = setting(weights, "quant_method") ? 0 : json_integer_value(setting(weights, "bits"));
    Storage plain = plain_storage(source->config);
    Storage dense = plain;
    Storage experts = plain;
    if (says(quantisation, "quant_method", "fp8") || says(quantisation, "quant_method", "fbgemm_fp8") ||
        (bits == 8 && says(weights, "type", "float"))) {
        experts = fp8;
        dense = fp8;
    } else if (says(quantisation, "quant_method", "mxfp4") || says(weights, "mode", "mxfp4") ||
               says(quantisation, "format", "mxfp4-pack-quantized")) {
        experts = fp4;
    } else if (says(quantisation, "quant_algo", "NVFP4") ||
               says(quantisation, "format", "nvfp4-pack-quantized")) {
        experts = nvfp4;
    } else if (bits == 4 && says(weights, "type", "int")) {
        experts = int4;
    } else if (mlx_bits == 4 || mlx_bits == 8) {
        experts = mlx_bits == 4 ? mlx4 : mlx8;
        dense = experts;
    } else if (json_object_size(quantisation) > 0) {
        return FAIL(STATUS_UNSUPPORTED,
                    "%s: there are no weights, and its quantization_config does not name a supported way of "
                    "storing them; plan from the config of another version of the model",
                    source->path);
    }
    if (says(source->config, "expert_dtype", "fp4"))
        experts = fp4;
    *assumption = (Assumption){.by_role = {[ASSUMED_EXPERT] = experts,
                                           [ASSUMED_DENSE] = dense,
                                           [ASSUMED_PLAIN] = plain,
                                           [ASSUMED_INTEGERS] = {.type = TYPE_F32}}};
    return STATUS_OK;
}

static Status fail_to_read(const File *file, uint64_t offset, void *data, size_t size) {
    (void)offset;
    (void)data;
    (void)size;
    return FAIL(STATUS_NOT_FOUND, "%s: there is a config but no weights; fetch them", file->path);
}

static void release_assumption(File *file) {
    free(file->remote_state);
}

Status assumed_weights_start(ModelSource *source) {
    static const RemoteFileOps absent = {fail_to_read, release_assumption};
    Assumption *assumption = malloc(sizeof *assumption);
    free(source->files); /* an empty list, if a file was looked for */
    source->files = calloc(1, sizeof(File *));
    Status status = assumption && source->files ? read_assumption(source, assumption) : FAIL_NO_MEMORY();
    if (status == STATUS_OK)
        status = file_open_remote(source->path, 0, &absent, assumption, source->files);
    if (status != STATUS_OK) {
        free(assumption);
        return status;
    }
    source->file_count = 1;
    source->config_only = true;
    return STATUS_OK;
}

static const Storage *storages(const ModelSource *source) {
    return ((const Assumption *)source->files[0]->remote_state)->by_role;
}

/* Bounds a tensor's size, which otherwise the length of a real file would do. */
static Status check_size(const File *file, const uint64_t *shape, uint32_t rank) {
    double values = 1;
    for (uint32_t i = 0; i < rank; i++)
        values *= (double)shape[i];
    if (values == 0)
        return FAIL(STATUS_DAMAGED, "%s: its config gives some weights a size of 0", file->path);
    if (values > MOST_VALUES || file->size > MOST_BYTES)
        return FAIL(STATUS_UNSUPPORTED,
                    "%s: its config describes a tensor of more than 2^37 values, or more than %s of weights",
                    file->path, size_text(MOST_BYTES).text);
    return STATUS_OK;
}

Status assumed_matrix(const ModelSource *source, AssumedRole role, const uint64_t *shape, uint32_t rank,
                      StoredMatrix *matrix) {
    File *file = source->files[0];
    TRY(check_size(file, shape, rank));
    uint32_t columns = (uint32_t)shape[rank - 1];
    Storage storage = storages(source)[role];
    if (rank == 1 || columns % type_traits(storage.type)->block_values != 0)
        storage = storages(source)[ASSUMED_PLAIN];
    Matrix one = {.type = storage.type,
                  .rows = rank > 1 ? (uint32_t)shape[rank - 2] : 1,
                  .columns = columns,
                  .scaling = storage.scaling};
    uint64_t stacked = 1;
    for (uint32_t i = 0; i + 2 < rank; i++)
        stacked *= shape[i];
    *matrix = (StoredMatrix){.type = one.type,
                             .columns = columns,
                             .rows = stacked * one.rows,
                             .plane_count = type_traits(one.type)->plane_count,
                             .scaling = one.scaling,
                             .height = one.rows};
    for (uint32_t i = 0; i < matrix->plane_count; i++) {
        uint64_t length = stacked * matrix_plane_rows(&one, i) * matrix_plane_row_bytes(&one, i);
        matrix->planes[i] = (Extent){.file = file, .offset = file->size, .length = length};
        file->size += length;
    }
    return STATUS_OK;
}

void assumed_weights_note(const ModelSource *source, bool has_experts) {
    const char *names[ASSUMED_ROLES];
    for (size_t role = 0; role < COUNT_OF(names); role++)
        names[role] = type_traits(storages(source)[role].type)->name;
    report_note("%s: there are no weights, so the plan assumes what the config suggests: %s%slayers in %s, "
                "embeddings in %s",
                source->path, has_experts ? names[ASSUMED_EXPERT] : "", has_experts ? " experts, other " : "",
                names[ASSUMED_DENSE], names[ASSUMED_PLAIN]);
}
