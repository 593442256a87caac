#include "formats/weight_layout.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "io/base/basics.h"

/* The side of FP8's tiles where a config does not state it. DeepSeek-V3 set this size. */
enum { USUAL_TILE = 128 };

#define REMEDY                                                                                               \
    "use a GGUF, or a BF16, FP8, MXFP4, NVFP4, symmetric int4 or MLX 4- or 8-bit version of the model"

/* The endings of the tensors that hold a matrix's codes and its scales. Newer checkpoints give stacked
 * experts no suffix. */
static const char *const code_suffixes[] = {".weight", "", ".weight_packed", "_blocks", ".qweight", NULL};
static const char *const scale_suffixes[] = {".weight_scale_inv", ".weight_scale", ".scales", ".scale",
                                             "_scale_inv",        "_scales",       "_scale",  NULL};
/* NVFP4's scale for a whole tensor. ModelOpt stores the scale, compressed-tensors its inverse, and Inkling
 * the largest magnitude. */
#define AMAX_SUFFIX "_amax"
#define INVERSE_SCALE_SUFFIX ".weight_global_scale"
static const char *const tensor_scale_suffixes[] = {".weight_scale_2", INVERSE_SCALE_SUFFIX, AMAX_SUFFIX,
                                                    NULL};

/* Tensors that show a method of quantisation which is not supported. */
static const struct {
    const char *suffix, *method;
} refusals[] = {
    {".qweight", "AWQ or GPTQ"},
    {".weight.absmax", "bitsandbytes"},
    {".SCB", "bitsandbytes"},
    {".weight_zero_point", "asymmetric quantisation (zero points)"},
    {".weight_g_idx", "quantisation with reordered columns (g_idx)"},
};

static const Tensor *find_suffixed(const ModelSource *source, const char *name, const char *suffix) {
    char full[320];
    snprintf(full, sizeof full, "%s%s", name, suffix);
    return source_tensor(source, full);
}

static const Tensor *find_first(const ModelSource *source, const char *name, const char *const *suffixes) {
    const Tensor *tensor = NULL;
    for (; !tensor && *suffixes; suffixes++)
        tensor = find_suffixed(source, name, *suffixes);
    return tensor;
}

static bool has_type(const Tensor *tensor, const char *type) {
    return strcmp(tensor->type, type) == 0;
}

static bool ends_with(const char *text, const char *end) {
    size_t length = strlen(text);
    size_t end_length = strlen(end);
    return length >= end_length && strcmp(text + length - end_length, end) == 0;
}

/* Returns whether a tensor's type gives its values with no scales beside it. */
static bool stands_alone(const Tensor *tensor) {
    WeightType type;
    return type_from_name(tensor->type, &type) && type != TYPE_F8_E4M3;
}

/* The shards TABLE.shard_N of an FP8 table share the one scale TABLE.weight_scale. */
static const Tensor *find_scale_of_shards(const ModelSource *source, const char *name) {
    const char *shard = strstr(name, ".shard_");
    if (!shard)
        return NULL;
    char table[256];
    snprintf(table, sizeof table, "%.*s", (int)(shard - name), name);
    const Tensor *scale = find_first(source, table, scale_suffixes);
    for (uint32_t i = 0; scale && i < scale->rank; i++)
        if (scale->shape[i] != 1)
            return NULL;
    return scale;
}

/* Finds the ".scale" that a GGUF may have beside NVFP4 or F8_E4M3 weights. Gemma 4's down projections have
 * one in every type, into which the converter folds the router's factors, so that family's router applies it.
 */
static const Tensor *find_gguf_scale(const ModelSource *source, const char *name, const Tensor *codes) {
    const char *architecture = json_string_value(json_object_get(source->config, "general.architecture"));
    if (architecture && strcmp(architecture, "gemma4") == 0 && ends_with(name, "ffn_down_exps"))
        return NULL;
    return has_type(codes, "NVFP4") || has_type(codes, "F8_E4M3") ? find_suffixed(source, name, ".scale")
                                                                  : NULL;
}

WeightTensors weight_tensors_find(const ModelSource *source, const char *name) {
    WeightTensors tensors = {.planes = {find_first(source, name, code_suffixes)}};
    if (tensors.planes[PLANE_CODES] && source->naming == NAMING_GGUF) {
        tensors.planes[PLANE_SCALES] = find_gguf_scale(source, name, tensors.planes[PLANE_CODES]);
        return tensors;
    }
    if (!tensors.planes[PLANE_CODES] || stands_alone(tensors.planes[PLANE_CODES]))
        return tensors;
    tensors.planes[PLANE_SCALES] = find_first(source, name, scale_suffixes);
    if (!tensors.planes[PLANE_SCALES])
        tensors.planes[PLANE_SCALES] = find_scale_of_shards(source, name);
    tensors.planes[PLANE_BIASES] = find_suffixed(source, name, ".biases");
    const Tensor *tensor_scale = find_first(source, name, tensor_scale_suffixes);
    if (tensor_scale && tensors.planes[PLANE_SCALES]) {
        tensors.has_group_scales = true;
        tensors.planes[PLANE_GROUP_SCALES] = tensors.planes[PLANE_SCALES];
        tensors.planes[PLANE_SCALES] = tensor_scale;
    }
    for (size_t i = 0; i < COUNT_OF(refusals) && !tensors.refused; i++) {
        tensors.refused = find_suffixed(source, name, refusals[i].suffix);
        tensors.refused_method = refusals[i].method;
    }
    return tensors;
}

static Status refuse(const Tensor *tensor, const char *method) {
    return FAIL(STATUS_UNSUPPORTED, "%s: the tensor %s belongs to %s, which is not supported; " REMEDY,
                tensor->data.file->path, tensor->name, method);
}

static uint64_t last_dimension(const Tensor *tensor) {
    return tensor->rank ? tensor->shape[tensor->rank - 1] : 1;
}

static Status read_scale_type(const Tensor *scales, ScaleType *type) {
    static const struct {
        const char *name;
        ScaleType type;
    } types[] = {{"F32", SCALE_F32},
                 {"F16", SCALE_F16},
                 {"BF16", SCALE_BF16},
                 {"F8_E8M0", SCALE_E8M0},
                 {"U8", SCALE_E8M0}};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        *type = types[i].type;
        if (has_type(scales, types[i].name))
            return STATUS_OK;
    }
    char method[64];
    snprintf(method, sizeof method, "quantisation with %s scales", scales->type);
    return refuse(scales, method);
}

/* Where codes are packed into words, only the length of a row tells how many bits they have. If it tells
 * nothing, this returns 4, and check_codes finds any mismatch. */
static uint64_t bits_of_code(const Tensor *codes, uint32_t bits_of_unit, uint32_t columns) {
    uint64_t row_bits = last_dimension(codes) * bits_of_unit;
    uint64_t bits = row_bits / columns;
    if (ends_with(codes->name, "_blocks") || row_bits % columns != 0 || bits < 1 || bits > 8)
        return 4;
    return bits;
}

/* Sets the matrix's type from its codes. The type of its scales must be set already. */
static Status read_type(const WeightTensors *tensors, StoredMatrix *matrix) {
    const Tensor *codes = tensors->planes[PLANE_CODES];
    bool mlx = has_type(codes, "U32");
    bool in_words = mlx || has_type(codes, "I32");
    bool in_bytes = has_type(codes, "U8") || has_type(codes, "I8");
    bool powers = matrix->scaling.type == SCALE_E8M0;
    uint64_t bits = bits_of_code(codes, in_words ? 32 : 8, matrix->columns);
    if (has_type(codes, "F8_E4M3") || (mlx && powers && bits == 8)) {
        matrix->type = TYPE_FP8;
    } else if ((mlx || in_bytes) && powers && bits == 4) {
        matrix->type = TYPE_FP4;
    } else if (mlx && !powers && (bits == 4 || bits == 8)) {
        matrix->type = bits == 4 ? TYPE_AFFINE4 : TYPE_AFFINE8;
    } else if (in_words && !powers && bits == 4 && ends_with(codes->name, ".weight_packed")) {
        matrix->type = TYPE_INT4;
    } else {
        char method[64];
        if (in_words || in_bytes)
            snprintf(method, sizeof method, "%s%" PRIu64 "-bit quantisation", mlx ? "MLX " : "", bits);
        else
            snprintf(method, sizeof method, "%s quantisation", codes->type);
        return refuse(codes, method);
    }
    return STATUS_OK;
}

/* Checks that the codes have the shape that the matrix has once its values are packed. */
static Status check_codes(const Tensor *codes, const uint64_t *shape, uint32_t rank,
                          const StoredMatrix *matrix) {
    const TypeTraits *traits = type_traits(matrix->type);
    size_t row_bytes = type_row_bytes(matrix->type, matrix->columns);
    size_t unit = has_type(codes, "U32") || has_type(codes, "I32") ? 4 : 1;
    if (matrix->columns % traits->block_values != 0 || row_bytes % unit != 0)
        return refuse(codes, "quantisation of rows that are no multiple of 32");
    uint64_t packed[MAX_TENSOR_RANK + 1];
    memcpy(packed, shape, rank * sizeof *shape);
    packed[rank - 1] = row_bytes / unit;
    if (!ends_with(codes->name, "_blocks") || traits->block_bytes == 1)
        return tensor_check_shape(codes, packed, rank);
    /* gpt-oss gives the bytes of a block a dimension of their own. */
    packed[rank - 1] /= traits->block_bytes;
    packed[rank] = traits->block_bytes;
    return tensor_check_shape(codes, packed, rank + 1);
}

const json_t *weight_layout_config(const ModelSource *source) {
    const json_t *inner =
        json_object_get(json_object_get(source->config, "text_config"), "quantization_config");
    return json_is_object(inner) ? inner : json_object_get(source->config, "quantization_config");
}

/* Returns a side of FP8's tiles, or 0 if the config makes no sense. */
static uint64_t configured_tile(const ModelSource *source, size_t axis) {
    const json_t *config = weight_layout_config(source);
    const json_t *sides = json_object_get(config, "weight_block_size");
    const char *name;
    json_t *group;
    json_object_foreach(json_object_get(config, "config_groups"), name, group) {
        if (!json_is_array(sides))
            sides = json_object_get(json_object_get(group, "weights"), "block_structure");
    }
    if (!json_is_array(sides))
        return USUAL_TILE;
    json_int_t side = json_integer_value(json_array_get(sides, axis));
    return side > 0 && side < (json_int_t)1 << WHOLE_SHIFT ? (uint64_t)side : 0;
}

/* Returns the side of a tile, given that `count` tiles cover `length`. Returns 0 if no side fits. */
static uint64_t tile_side(uint64_t length, uint64_t count, uint64_t configured) {
    if (count == 1)
        return (uint64_t)1 << WHOLE_SHIFT;
    if (configured && divide_up(length, configured) == count)
        return configured;
    return count && length % count == 0 ? length / count : 0;
}

/* The weights that one scale serves. */
typedef struct {
    uint64_t rows, columns;
} ScaleTile;

/* Works out the tile from the shape of the scales. A side is 0 if that shape does not fit the matrix. */
static ScaleTile find_tile(const ModelSource *source, const Tensor *scales, bool stacked,
                           const StoredMatrix *matrix) {
    const ScaleTile none = {0};
    uint32_t first_axis = stacked ? 1 : 0; /* of the scales of one matrix */
    if (scales->rank < first_axis || scales->rank > first_axis + 2)
        return none;
    if (stacked && scales->shape[0] != matrix->rows / matrix->height)
        return none;
    uint64_t down = scales->rank > first_axis ? scales->shape[first_axis] : 1;
    uint64_t across = scales->rank > first_axis + 1 ? last_dimension(scales) : 1;
    bool fp8 = matrix->type == TYPE_FP8;
    ScaleTile configured = {.rows = configured_tile(source, 0), .columns = configured_tile(source, 1)};

    if (down == matrix->height)
        return (ScaleTile){.rows = 1,
                           .columns = tile_side(matrix->columns, across, fp8 ? configured.columns : 0)};
    if (down == 1 && across == 1)
        return (ScaleTile){.rows = (uint64_t)1 << WHOLE_SHIFT, .columns = (uint64_t)1 << WHOLE_SHIFT};
    if (fp8 && configured.rows > 0 && configured.columns > 0 &&
        down == divide_up(matrix->height, configured.rows) &&
        across == divide_up(matrix->columns, configured.columns))
        return configured;
    return none;
}

/* Sets how the scales cover the matrix. The kernels need tiles whose sides are powers of two. */
static Status read_tiles(const ModelSource *source, const Tensor *scales, bool stacked,
                         StoredMatrix *matrix) {
    ScaleTile tile = find_tile(source, scales, stacked, matrix);
    uint64_t rows = tile.rows;
    uint64_t columns = tile.columns;
    if (rows == 0 || columns == 0)
        return FAIL(STATUS_DAMAGED,
                    "%s: the tensor %s does not have the shape of the scales of %" PRIu64
                    " x %u weights, which the model's config asks for",
                    scales->data.file->path, scales->name, matrix->height, matrix->columns);
    if (matrix->type == TYPE_FP4 && columns == NVFP4_GROUP)
        return refuse(scales, "MLX's form of NVFP4");
    if ((rows & (rows - 1)) || (columns & (columns - 1)) || columns >> LEAST_COLUMN_SHIFT == 0) {
        char method[96];
        snprintf(method, sizeof method, "quantisation in groups of %" PRIu64 " x %" PRIu64, rows, columns);
        return refuse(scales, method);
    }
    matrix->scaling.row_shift = (uint32_t)__builtin_ctzll(rows);
    matrix->scaling.column_shift = (uint32_t)__builtin_ctzll(columns);
    return STATUS_OK;
}

static Status check_biases(const WeightTensors *tensors, const StoredMatrix *matrix) {
    const Tensor *scales = tensors->planes[PLANE_SCALES];
    const Tensor *biases = tensors->planes[PLANE_BIASES];
    if (matrix->plane_count <= PLANE_BIASES)
        return biases ? refuse(biases, "a biased form of its quantisation") : STATUS_OK;
    if (!biases || !has_type(biases, scales->type))
        return FAIL(STATUS_DAMAGED,
                    "%s: the tensor %s has no biases of its own type beside it; the model is incomplete",
                    scales->data.file->path, scales->name);
    return tensor_check_shape(biases, scales->shape, scales->rank);
}

/* Adds the plane of a scale that serves a whole tensor, or a whole matrix of a stack. */
static Status add_tensor_scale(const Tensor *scale, StoredMatrix *matrix) {
    if (!has_type(scale, "F32"))
        return FAIL(STATUS_UNSUPPORTED, "%s: the tensor %s has the type %s, and must be F32",
                    scale->data.file->path, scale->name, scale->type);
    if (scale->data.length == sizeof(float))
        matrix->height = matrix->rows;
    TRY(tensor_check_shape(scale, &(uint64_t){matrix->rows / matrix->height}, 1));
    matrix->scaling =
        (Scaling){.type = ends_with(scale->name, INVERSE_SCALE_SUFFIX) ? SCALE_F32_INVERSE : SCALE_F32,
                  .row_shift = WHOLE_SHIFT,
                  .column_shift = WHOLE_SHIFT};
    if (ends_with(scale->name, AMAX_SUFFIX))
        matrix->scaling.type = SCALE_F32_AMAX;
    matrix->plane_count = type_traits(matrix->type)->plane_count;
    matrix->planes[PLANE_SCALES] = scale->data;
    return STATUS_OK;
}

/* Describes a GGUF's matrix, with its scale if it has one. The converter leaves out a scale that is 1. */
static Status describe_gguf(const WeightTensors *tensors, const uint64_t *shape, uint32_t rank,
                            StoredMatrix *matrix) {
    StoredMatrix found;
    TRY(stored_matrix_of(tensors->planes[PLANE_CODES], shape, rank, &found));
    if (tensors->planes[PLANE_SCALES]) {
        found.type = found.type == TYPE_NVFP4 ? TYPE_NVFP4_SCALED : TYPE_FP8;
        TRY(add_tensor_scale(tensors->planes[PLANE_SCALES], &found));
    }
    *matrix = found;
    return STATUS_OK;
}

/* Describes NVFP4 in a checkpoint. `found` already has the matrix's shape. */
static Status describe_nvfp4(const WeightTensors *tensors, const uint64_t *shape, uint32_t rank,
                             StoredMatrix found, StoredMatrix *matrix) {
    const Tensor *codes = tensors->planes[PLANE_CODES];
    const Tensor *group_scales = tensors->planes[PLANE_GROUP_SCALES];
    if (!has_type(codes, "U8") || !has_type(group_scales, "F8_E4M3"))
        return refuse(group_scales, "a quantisation with two levels of scales other than NVFP4");
    found.type = TYPE_NVFP4_PLANAR;
    TRY(check_codes(codes, shape, rank, &found));
    uint64_t groups[MAX_TENSOR_RANK];
    memcpy(groups, shape, rank * sizeof *shape);
    groups[rank - 1] /= NVFP4_GROUP;
    TRY(tensor_check_shape(group_scales, groups, rank));
    TRY(add_tensor_scale(tensors->planes[PLANE_SCALES], &found));
    found.planes[PLANE_CODES] = codes->data;
    found.planes[PLANE_GROUP_SCALES] = group_scales->data;
    *matrix = found;
    return STATUS_OK;
}

Status weight_tensors_describe(const ModelSource *source, const WeightTensors *tensors, const uint64_t *shape,
                               uint32_t rank, StoredMatrix *matrix) {
    const Tensor *codes = tensors->planes[PLANE_CODES];
    const Tensor *scales = tensors->planes[PLANE_SCALES];
    *matrix = (StoredMatrix){0};
    if (source->naming == NAMING_GGUF)
        return describe_gguf(tensors, shape, rank, matrix);
    if (tensors->refused)
        return refuse(tensors->refused, tensors->refused_method);
    if (!scales && (has_type(codes, "F8_E4M3") || has_type(codes, "U32") ||
                    ends_with(codes->name, "_blocks") || ends_with(codes->name, ".weight_packed")))
        return FAIL(STATUS_DAMAGED,
                    "%s: the tensor %s has the type %s but no scales; the model is incomplete",
                    codes->data.file->path, codes->name, codes->type);
    if (!scales)
        return stored_matrix_of(codes, shape, rank, matrix);

    StoredMatrix found = {
        .columns = (uint32_t)shape[rank - 1], .height = rank > 1 ? shape[rank - 2] : 1, .rows = 1};
    for (uint32_t i = 0; i + 1 < rank; i++)
        found.rows *= shape[i];
    if (tensors->has_group_scales)
        return describe_nvfp4(tensors, shape, rank, found, matrix);
    TRY(read_scale_type(scales, &found.scaling.type));
    TRY(read_type(tensors, &found));
    found.plane_count = type_traits(found.type)->plane_count;
    TRY(check_codes(codes, shape, rank, &found));
    TRY(read_tiles(source, scales, rank > 2, &found));
    TRY(check_biases(tensors, &found));
    for (uint32_t i = 0; i < found.plane_count; i++)
        found.planes[i] = tensors->planes[i]->data;
    *matrix = found;
    return STATUS_OK;
}

/* Refuses a method that the config names, and cites a quantised tensor if there is one. */
static Status refuse_model(const ModelSource *source, const char *method) {
    for (size_t i = 0; i < source->tensor_count; i++)
        if (!stands_alone(&source->tensors[i]))
            return refuse(&source->tensors[i], method);
    return FAIL(STATUS_UNSUPPORTED,
                "%s: its quantization_config asks for %s, which is not supported; " REMEDY, source->path,
                method);
}

Status weight_layout_check_config(const ModelSource *source) {
    static const char *const known[] = {"fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors", "modelopt"};
    const json_t *config = weight_layout_config(source);
    if (json_object_size(json_object_get(config, "transform_config")) > 0)
        return refuse_model(source, "quantisation of rotated weights (transform_config)");
    const char *method = json_string_value(json_object_get(config, "quant_method"));
    if (!method) /* MLX names none. */
        return STATUS_OK;
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (strcmp(method, known[i]) == 0)
            return STATUS_OK;
    char text[96];
    snprintf(text, sizeof text, "the quantisation method '%.64s'", method);
    return refuse_model(source, text);
}

bool weight_layout_ignores(const Tensor *tensor) {
    /* All but the first serve quantised activations or KV caches. */
    static const char *const endings[] = {".weight_shape",     "input_scale",      "input_scale_ub",
                                          ".input_zero_point", "activation_scale", ".k_scale",
                                          ".v_scale",          ".kv_scale",        "input_global_scale"};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (ends_with(tensor->name, endings[i]))
            return true;
    return false;
}
