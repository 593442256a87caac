#include "formats/assumed.h"

#include <ctype.h>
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
    bool shared_experts;
    /* These are set by assumed_weights_quantise. */
    bool quantised;
    bool keeps_experts;      /* in the type that the config gives them */
    WeightType down_type;    /* of the projections back to the model's width */
    WeightType head_type;    /* of the matrices outside the layers */
    uint64_t width, experts; /* tell down projections and routers by their number of rows */
} Assumption;

/* GGUF files that mix types. Where llama.cpp gives some layers' down projections more bits than others,
 * `down` is a type of about their mean size. */
static const struct {
    const char *name;
    WeightType most, down;
} MIXES[] = {
    {"Q5_K_M", TYPE_Q5_K, TYPE_Q5_1},  {"Q5_K_S", TYPE_Q5_K, TYPE_Q5_K}, {"Q4_K_M", TYPE_Q4_K, TYPE_Q5_K},
    {"Q4_K_S", TYPE_Q4_K, TYPE_Q4_K},  {"Q3_K_L", TYPE_Q3_K, TYPE_Q5_K}, {"Q3_K_M", TYPE_Q3_K, TYPE_Q4_K},
    {"Q3_K_S", TYPE_Q3_K, TYPE_Q3_K},  {"Q2_K", TYPE_Q2_K, TYPE_Q3_K},   {"IQ3_M", TYPE_IQ3_S, TYPE_IQ3_S},
    {"IQ2_M", TYPE_IQ2_S, TYPE_IQ2_S},
};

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

static const char *const EXPERT_KEYS[] = {"num_local_experts", "num_experts", "n_routed_experts", NULL};
static const char *const SHARED_EXPERT_KEYS[] = {"n_shared_experts", "num_shared_experts",
                                                 "shared_expert_intermediate_size",
                                                 "shared_intermediate_size", NULL};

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

/* Returns the first positive count among these keys, or 0. The list ends with NULL. */
static uint64_t count_setting(const json_t *config, const char *const *keys) {
    for (; *keys; keys++)
        if (json_integer_value(setting(config, *keys)) > 0)
            return (uint64_t)json_integer_value(setting(config, *keys));
    return 0;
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
    if (says(source->config, "expert_dtype", "fp4") || says(quantisation, "store_dtype", "mxfp4"))
        experts = fp4;
    *assumption = (Assumption){.by_role = {[ASSUMED_EXPERT] = experts,
                                           [ASSUMED_DENSE] = dense,
                                           [ASSUMED_PLAIN] = plain,
                                           [ASSUMED_INTEGERS] = {.type = TYPE_F32}},
                               .shared_experts = count_setting(source->config, SHARED_EXPERT_KEYS) > 0};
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

static Assumption *assumption_of(const ModelSource *source) {
    return source->files[0]->remote_state;
}

static double bits_per_value(WeightType type) {
    return 8.0 * type_traits(type)->block_bytes / type_traits(type)->block_values;
}

static Status find_quantisation(const char *name, WeightType *most, WeightType *down) {
    char upper[16] = "";
    for (size_t i = 0; name[i] != '\0' && i + 1 < sizeof upper; i++)
        upper[i] = (char)toupper((unsigned char)name[i]);
    for (size_t i = 0; i < COUNT_OF(MIXES); i++) {
        if (strcmp(upper, MIXES[i].name) == 0) {
            *most = MIXES[i].most;
            *down = MIXES[i].down;
            return STATUS_OK;
        }
    }
    if (!type_from_name(upper, most) || type_traits(*most)->plane_count != 1)
        return FAIL(
            STATUS_INVALID,
            "there is no type '%s'; use a GGUF type such as Q8_0, Q6_K, Q4_K_M, IQ4_XS, Q3_K_M or Q2_K",
            name);
    *down = *most;
    return STATUS_OK;
}

Status assumed_weights_quantise(ModelSource *source, const char *name) {
    if (!source->config_only)
        return FAIL(STATUS_INVALID,
                    "%s has weights, whose type is fixed; --type goes with a config.json alone",
                    source->path);
    WeightType most;
    WeightType down;
    TRY(find_quantisation(name, &most, &down));
    Assumption *assumption = assumption_of(source);
    /* Experts that were published in FP4 stay so in GGUF files, unless a smaller type is asked for. */
    assumption->keeps_experts = assumption->by_role[ASSUMED_EXPERT].type == TYPE_FP4 &&
                                bits_per_value(most) >= bits_per_value(TYPE_MXFP4);
    if (!assumption->keeps_experts)
        assumption->by_role[ASSUMED_EXPERT] = (Storage){.type = most};
    assumption->by_role[ASSUMED_DENSE] = (Storage){.type = most};
    assumption->quantised = true;
    assumption->down_type = down;
    assumption->head_type = bits_per_value(most) < bits_per_value(TYPE_Q6_K) ? TYPE_Q6_K : most;
    assumption->width = (uint64_t)json_integer_value(setting(source->config, "hidden_size"));
    assumption->experts = count_setting(source->config, EXPERT_KEYS);
    return STATUS_OK;
}

bool assumed_shared_experts(const ModelSource *source) {
    return assumption_of(source)->shared_experts;
}

/* Returns the type that llama.cpp takes for rows that are not whole blocks of 256 values. */
static WeightType type_with_small_blocks(WeightType type) {
    if (type == TYPE_Q6_K)
        return TYPE_Q8_0;
    if (type == TYPE_Q5_K)
        return TYPE_Q5_1;
    return type == TYPE_Q4_K ? TYPE_Q5_0 : TYPE_IQ4_NL;
}

static Storage choose_storage(const Assumption *assumption, AssumedRole role, const uint64_t *shape,
                              uint32_t rank) {
    if (rank == 1)
        return assumption->by_role[ASSUMED_PLAIN];
    uint64_t rows = shape[rank - 2];
    uint64_t columns = shape[rank - 1];
    Storage storage = assumption->by_role[role];
    bool kept = role == ASSUMED_INTEGERS || (role == ASSUMED_EXPERT && assumption->keeps_experts);
    if (assumption->quantised && !kept) {
        /* Routers and the experts' biases have a row for each expert, and are never quantised. */
        if (role == ASSUMED_DENSE && rows == assumption->experts)
            return assumption->by_role[ASSUMED_PLAIN];
        if (role == ASSUMED_PLAIN)
            storage.type = assumption->head_type;
        else if (rows == assumption->width && columns != rows)
            storage.type = assumption->down_type;
        if (columns % type_traits(storage.type)->block_values != 0)
            storage.type = type_with_small_blocks(storage.type);
    }
    if (columns % type_traits(storage.type)->block_values != 0)
        return assumption->by_role[ASSUMED_PLAIN];
    return storage;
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
    Storage storage = choose_storage(assumption_of(source), role, shape, rank);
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
    const Assumption *assumption = assumption_of(source);
    const char *names[ASSUMED_ROLES];
    for (size_t role = 0; role < COUNT_OF(names); role++)
        names[role] = type_traits(assumption->by_role[role].type)->name;
    if (assumption->quantised)
        report_note(
            "planning it instead with layers in %s, their down projections in %s, and the head in %s%s",
            names[ASSUMED_DENSE], type_traits(assumption->down_type)->name,
            type_traits(assumption->head_type)->name,
            assumption->keeps_experts ? "; the experts stay in FP4" : "");
    else
        report_note("%s: there are no weights; the config suggests %s%slayers in %s, embeddings in %s",
                    source->path, has_experts ? names[ASSUMED_EXPERT] : "",
                    has_experts ? " experts, other " : "", names[ASSUMED_DENSE], names[ASSUMED_PLAIN]);
}
