/* Finds a family's tensors by name, checks their shapes, and lists those that are to stay resident. */
#include <stdio.h>
#include <string.h>

#include "formats/assumed.h"
#include "formats/weight_layout.h"
#include "runtime/builder/builder.h"

typedef struct {
    const Tensor *tensor; /* the codes, or NULL */
    WeightTensors parts;
    bool per_expert;
    bool assumed; /* there is only a config, so whatever is required is taken to exist */
} TensorMatch;

typedef struct {
    char text[256];
} FullName;

/* Expands one spelling, the first `length` bytes of `name`, into the name that the source would have. */
static FullName full_name(const NetworkBuilder *builder, const char *name, size_t length, uint32_t expert,
                          const char *suffix) {
    char prefix[64] = "";
    char number[16] = "";
    if (builder->layer_prefix) {
        snprintf(prefix, sizeof prefix, "%s", builder->layer_prefix);
    } else if (builder->layer != NO_LAYER && builder_reads_gguf(builder)) {
        snprintf(prefix, sizeof prefix, "blk.%d.", builder->layer);
    } else if (builder->layer != NO_LAYER) {
        snprintf(prefix, sizeof prefix, "%slayers.%d.", builder->prefix, builder->layer);
    } else if (strncmp(name, "model.", strlen("model.")) == 0) {
        snprintf(prefix, sizeof prefix, "%s", builder->prefix);
        name += strlen("model.");
        length -= strlen("model.");
    }
    const char *mark = memchr(name, '#', length);
    size_t head = mark ? (size_t)(mark - name) : length;
    size_t tail = mark ? length - head - 1 : 0;
    if (mark)
        snprintf(number, sizeof number, "%u", expert);
    FullName full;
    snprintf(full.text, sizeof full.text, "%s%.*s%s%.*s%s", prefix, (int)head, name, number, (int)tail,
             name + length - tail, suffix);
    return full;
}

/* Returns the first of the spellings that exists. The suffix is "" for weights, whose layout decides how
 * their names end. */
static TensorMatch find(const NetworkBuilder *builder, const char *names, uint32_t expert,
                        const char *suffix) {
    while (*names) {
        size_t length = strcspn(names, "|");
        WeightTensors parts =
            weight_tensors_find(builder->source, full_name(builder, names, length, expert, suffix).text);
        if (parts.planes[PLANE_CODES])
            return (TensorMatch){.tensor = parts.planes[PLANE_CODES],
                                 .parts = parts,
                                 .per_expert = memchr(names, '#', length) != NULL};
        names += length;
        if (*names == '|')
            names++;
    }
    return (TensorMatch){0};
}

/* Finds a tensor, or fails. The message names it as this format would: the GGUF spelling comes first in a
 * list of names, and the usual one of transformers second. */
static TensorMatch require(NetworkBuilder *builder, const char *names, uint32_t expert) {
    if (builder->source->config_only)
        return (TensorMatch){.assumed = true};
    TensorMatch match = builder_ok(builder) ? find(builder, names, expert, "") : (TensorMatch){0};
    if (match.tensor)
        return match;
    const char *name = builder_reads_gguf(builder) || !strchr(names, '|') ? names : strchr(names, '|') + 1;
    weights_fail_missing(builder, names,
                         full_name(builder, name, strcspn(name, "|"), expert, ".weight").text);
    return match;
}

/* Checks a tensor's shape, marks its planes as used, and returns where they lie. */
static StoredMatrix use(NetworkBuilder *builder, TensorMatch match, const uint64_t *shape, uint32_t rank) {
    StoredMatrix matrix = {0};
    if (!builder_ok(builder))
        return matrix;
    AssumedRole role = builder->layer == NO_LAYER ? ASSUMED_PLAIN : ASSUMED_DENSE;
    if (match.assumed)
        builder->status =
            assumed_matrix(builder->source, match.per_expert ? ASSUMED_EXPERT : role, shape, rank, &matrix);
    else if (match.tensor)
        builder->status = weight_tensors_describe(builder->source, &match.parts, shape, rank, &matrix);
    for (uint32_t i = 0; match.tensor && i < matrix.plane_count; i++)
        builder->used[match.parts.planes[i] - builder->source->tensors] = true;
    builder->network->max_columns = max_u64(builder->network->max_columns, matrix.columns);
    return matrix;
}

static bool is_plain_float(const char *type) {
    return strcmp(type, "F32") == 0 || strcmp(type, "F16") == 0 || strcmp(type, "BF16") == 0;
}

void weights_check_quantisation(NetworkBuilder *builder) {
    if (builder_ok(builder))
        builder->status = weight_layout_check_config(builder->source);
    /* In a model that is not quantised, a tensor with such a name must be something else. */
    bool quantised = weight_layout_config(builder->source);
    for (size_t i = 0; i < builder->source->tensor_count; i++)
        if (!is_plain_float(builder->source->tensors[i].type))
            quantised = true;
    for (size_t i = 0; quantised && i < builder->source->tensor_count; i++)
        if (weight_layout_ignores(&builder->source->tensors[i]))
            builder->used[i] = true;
}

bool weights_exist(const NetworkBuilder *builder, const char *names) {
    return find(builder, names, 0, "").tensor;
}

uint32_t weights_row_count(const NetworkBuilder *builder, const char *names) {
    const Tensor *tensor = find(builder, names, 0, "").tensor;
    return tensor && tensor->rank > 0 && tensor->shape[0] <= MAX_DIMENSION ? (uint32_t)tensor->shape[0] : 0;
}

StoredMatrix weights_stored(NetworkBuilder *builder, const char *names, uint32_t rows, uint32_t columns) {
    return use(builder, require(builder, names, 0), (uint64_t[]){rows, columns}, 2);
}

StoredMatrix weights_shaped(NetworkBuilder *builder, const char *names, const uint64_t *shape,
                            uint32_t rank) {
    return use(builder, require(builder, names, 0), shape, rank);
}

StoredMatrix weights_integers(NetworkBuilder *builder, const char *names, uint32_t rows, uint32_t columns) {
    StoredMatrix assumed = {0};
    if (builder->source->config_only && builder_ok(builder))
        builder->status =
            assumed_matrix(builder->source, ASSUMED_INTEGERS, (uint64_t[]){rows, columns}, 2, &assumed);
    const Tensor *tensor = require(builder, names, 0).tensor;
    if (!tensor)
        return assumed;
    uint32_t words = strcmp(tensor->type, "I64") == 0 ? 2 : 1;
    if (words == 1 && strcmp(tensor->type, "I32") != 0)
        builder_fail(builder, STATUS_UNSUPPORTED, "the tensor %s has the type %s, and must be I32 or I64",
                     tensor->name, tensor->type);
    else
        builder->status = tensor_check_shape(tensor, (uint64_t[]){rows, columns}, 2);
    builder->used[tensor - builder->source->tensors] = true;
    return (StoredMatrix){.type = TYPE_F32,
                          .columns = columns * words,
                          .rows = rows,
                          .plane_count = 1,
                          .planes = {tensor->data},
                          .height = rows};
}

void weights_skip(NetworkBuilder *builder, const char *names) {
    TensorMatch match = find(builder, names, 0, "");
    for (uint32_t i = 0; i < PLANE_COUNT; i++)
        if (match.parts.planes[i])
            builder->used[match.parts.planes[i] - builder->source->tensors] = true;
}

StoredMatrix weights_of_expert(NetworkBuilder *builder, const char *names, uint32_t expert, uint32_t experts,
                               uint32_t rows, uint32_t columns) {
    TensorMatch match = require(builder, names, expert);
    if (match.assumed)
        match.per_expert = true;
    if (match.per_expert)
        return use(builder, match, (uint64_t[]){rows, columns}, 2);
    StoredMatrix stack = use(builder, match, (uint64_t[]){experts, rows, columns}, 3);
    return builder_ok(builder) ? stored_matrix_rows(&stack, (uint64_t)expert * rows, rows) : stack;
}

void weights_keep(NetworkBuilder *builder, Resident wanted) {
    Resident *resident = builder_allocate(builder, sizeof *resident);
    if (!resident)
        return;
    *resident = wanted;
    resident->layer = builder->layer;
    resident->next = builder->network->residents;
    builder->network->residents = resident;
}

WeightsMark weights_mark(const NetworkBuilder *builder) {
    const ModelSource *source = builder->source;
    return (WeightsMark){builder->network->residents, source->config_only ? source->files[0]->size : 0};
}

void weights_share(NetworkBuilder *builder, WeightsMark start, WeightsMark first_end) {
    Network *network = builder->network;
    Resident *original = first_end.newest;
    for (; builder_ok(builder) && network->residents != start.newest; original = original->next) {
        Resident *alias = network->residents;
        network->residents = alias->next;
        alias->next = original->aliases;
        original->aliases = alias;
    }
    /* Assumed weights grow with each tensor that is looked up. */
    if (builder->source->config_only)
        builder->source->files[0]->size = start.assumed_bytes;
}

void weights_count_work(NetworkBuilder *builder, Workload work) {
    Workload *workload = builder_allocate(builder, sizeof *workload);
    if (!workload)
        return;
    *workload = work;
    workload->next = builder->network->workloads;
    builder->network->workloads = workload;
}

void weights_matrix(NetworkBuilder *builder, const char *names, uint32_t rows, uint32_t columns,
                    Matrix *matrix) {
    StoredMatrix stored = weights_stored(builder, names, rows, columns);
    *matrix = (Matrix){.type = stored.type, .rows = rows, .columns = columns};
    weights_keep(builder, (Resident){.stored = stored, .matrix = matrix});
    weights_count_work(builder,
                       (Workload){.matrix = stored,
                                  .uses = 1,
                                  .kind = builder->layer == NO_LAYER ? WORKLOAD_HEAD : WORKLOAD_DENSE});
}

static void keep_vector(NetworkBuilder *builder, TensorMatch match, uint32_t length, Buffer *vector) {
    *vector = (Buffer){.rows = 1, .columns = length, .stride = length};
    weights_keep(builder,
                 (Resident){.stored = use(builder, match, (uint64_t[]){length}, 1), .vector = vector});
}

void weights_vector(NetworkBuilder *builder, const char *names, uint32_t length, Buffer *vector) {
    keep_vector(builder, require(builder, names, 0), length, vector);
}

void weights_host_vector(NetworkBuilder *builder, const char *names, uint32_t length, const float **values) {
    weights_keep(builder, (Resident){.stored = weights_shaped(builder, names, (uint64_t[]){length}, 1),
                                     .host = (const void **)values,
                                     .host_bytes = length * sizeof(float)});
}

void weights_bias(NetworkBuilder *builder, const char *names, uint32_t length, Buffer *vector) {
    TensorMatch match = find(builder, names, 0, ".bias");
    if (match.tensor)
        keep_vector(builder, match, length, vector);
}
