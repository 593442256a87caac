#include "runtime/packer/contents.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats/pack/pack.h"
#include "formats/weight_layout.h"
#include "kernels/types/quantize.h"
#include "runtime/builder/builder.h"

/* Tensors with one of these in their name are routers. They are never quantised, because a wrong route costs
 * far more than a rounded weight does. "_fn" marks the routers between residual streams. */
static const char *const router_marks[] = {"ffn_gate_inp", ".gate.",       ".gate_blocks",
                                           "router",       "expert_gate.", "_fn"};

typedef struct {
    Contents *contents;
    Item **by_place; /* the tensors that have any bytes, in the order of their places in the source */
    size_t placed;
    /* These count tensors for the notes of note_choices. */
    uint32_t fallbacks, unfit, requantised;
} ContentsBuilder;

static uint32_t file_rank(const ModelSource *source, const File *file) {
    uint32_t rank = 0;
    while (rank < source->file_count && source->files[rank] != file)
        rank++;
    return rank;
}

static void add_item(Contents *contents, const char *name, const Tensor *tensor, Extent data) {
    contents->items[contents->item_count++] = (Item){.name = name,
                                                     .tensor = tensor,
                                                     .data = data,
                                                     .file_rank = file_rank(contents->source, data.file),
                                                     .length = data.length,
                                                     .read_whole = !tensor};
    if (!tensor)
        contents->attached_count++;
}

/* Returns the name of one of the files that go into the pack beside the tensors, or NULL after the last. */
static const char *attached_name(const ModelSource *source, size_t number) {
    if (pack_segments(source))
        return pack_attached_name(source, number);
    return source->naming == NAMING_TRANSFORMERS ? FOLDER_FILES[number] : NULL;
}

static Extent gguf_header(const ModelSource *source) {
    Extent header = {.file = source->files[0], .length = source->files[0]->size};
    for (size_t i = 0; i < source->tensor_count; i++)
        if (source->tensors[i].data.file == header.file)
            header.length = min_u64(header.length, source->tensors[i].data.offset);
    return header;
}

static Status list_items(Contents *contents) {
    const ModelSource *source = contents->source;
    size_t names = 0;
    while (attached_name(source, names))
        names++;
    contents->items = calloc(names + 1 + source->tensor_count, sizeof(Item));
    if (!contents->items)
        return FAIL_NO_MEMORY();
    if (source->naming == NAMING_GGUF && !pack_segments(source))
        add_item(contents, PACK_GGUF_HEADER_NAME, NULL, gguf_header(source));
    for (size_t i = 0; i < names; i++) {
        File *file;
        Status status = folder_open_file(source->folder, attached_name(source, i), &file);
        if (status == STATUS_NOT_FOUND)
            continue;
        TRY(status);
        add_item(contents, attached_name(source, i), NULL, (Extent){.file = file, .length = file->size});
    }
    for (const Tensor *tensor = source->tensors; tensor < source->tensors + source->tensor_count; tensor++)
        add_item(contents, tensor->name, tensor, tensor->data);
    return STATUS_OK;
}

static int compare_places(const void *a, const void *b) {
    return compare_extents(&(*(Item *const *)a)->data, &(*(Item *const *)b)->data);
}

static Status order_by_place(ContentsBuilder *builder) {
    Contents *contents = builder->contents;
    Item **order = calloc(contents->item_count + 1, sizeof *order);
    builder->by_place = order;
    if (!order)
        return FAIL_NO_MEMORY();
    for (size_t i = contents->attached_count; i < contents->item_count; i++)
        if (contents->items[i].data.length > 0)
            order[builder->placed++] = &contents->items[i];
    qsort(order, builder->placed, sizeof *order, compare_places);
    for (size_t i = 1; i < builder->placed; i++) {
        Extent before = order[i - 1]->data;
        Extent data = order[i]->data;
        if (before.file == data.file && before.offset + before.length > data.offset)
            return FAIL(STATUS_DAMAGED, "%s: the tensors %s and %s overlap; fetch the file again",
                        data.file->path, order[i - 1]->name, order[i]->name);
    }
    return STATUS_OK;
}

/* Returns the tensor that an extent of the network lies in. */
static Item *item_at(const ContentsBuilder *builder, Extent extent) {
    const Item *wanted = &(Item){.data = extent};
    size_t low = 0;
    for (size_t high = builder->placed - 1; low < high;) {
        size_t middle = high - (high - low) / 2;
        if (compare_places(&builder->by_place[middle], &wanted) <= 0)
            low = middle;
        else
            high = middle - 1;
    }
    return builder->by_place[low];
}

static bool is_router(const char *name) {
    for (size_t i = 0; i < COUNT_OF(router_marks); i++)
        if (strstr(name, router_marks[i]))
            return true;
    return false;
}

/* Returns the type with blocks of 32 values that stands in for a K type, and has at least as many bits. */
static WeightType narrow_type(WeightType type) {
    if (type == TYPE_Q4_K)
        return TYPE_Q4_0;
    return type == TYPE_Q5_K && type_can_quantize(TYPE_Q5_0) ? TYPE_Q5_0 : TYPE_Q8_0;
}

/* Chooses the type of the whole tensor that `part` lies in. Only the first call for a tensor counts. */
static void choose_type(ContentsBuilder *builder, Item *item, const StoredMatrix *part, WeightType wanted) {
    if (wanted == TYPE_COUNT || item->decided || item->tensor->rank < 2 || is_router(item->name))
        return;
    item->decided = true;
    WeightType type = part->columns % type_traits(wanted)->block_values == 0 ? wanted : narrow_type(wanted);
    if (part->columns % type_traits(type)->block_values != 0) {
        builder->unfit++;
        return;
    }
    if (type != wanted)
        builder->fallbacks++;
    if (type == part->type)
        return;
    if (type_traits(part->type)->block_values > 1 || part->plane_count > 1)
        builder->requantised++;
    item->converted = true;
    item->type = type;
    item->columns = part->columns;
    item->rows = item->data.length / type_row_bytes(part->type, part->columns);
    item->length = item->rows * item_row_bytes(item);
    builder->contents->max_columns = max_u64(builder->contents->max_columns, part->columns);
    for (uint32_t i = 1; i < part->plane_count; i++)
        item_at(builder, part->planes[i])->dropped = true;
}

static uint64_t place_in_pack(const Item *item, uint64_t source_offset) {
    uint64_t offset = source_offset - item->data.offset;
    return item->converted ? offset / (item->data.length / item->rows) * item_row_bytes(item) : offset;
}

static ItemPart *add_part(ContentsBuilder *builder, Item *item, Extent extent) {
    ItemPart *part = &builder->contents->parts[builder->contents->part_count++];
    *part = (ItemPart){.item = item,
                       .begin = place_in_pack(item, extent.offset),
                       .end = place_in_pack(item, extent.offset + extent.length)};
    return part;
}

static void convert_dense(ContentsBuilder *builder, const StoredMatrix *matrix, WeightType type) {
    Item *item = item_at(builder, matrix->planes[0]);
    if (item->decided || matrix->planes[0].length != item->data.length)
        return;
    choose_type(builder, item, matrix, type);
    if (item->converted)
        add_part(builder, item, item->data)->matrix = *matrix;
}

static void mark_residents(ContentsBuilder *builder, const Network *network, WeightType type) {
    for (const Resident *resident = network->residents; resident; resident = resident->next) {
        for (uint32_t i = 0; i < resident->stored.plane_count; i++)
            item_at(builder, resident->stored.planes[i])->read_whole = true;
        if (resident->matrix)
            convert_dense(builder, &resident->stored, type);
    }
}

/* Returns the first expert's matrix whose first plane is this extent, or NULL. */
static const StoredMatrix *matrix_starting_at(const Network *network, Extent extent) {
    for (const Workload *work = network->workloads; work; work = work->next)
        if (work->kind == WORKLOAD_EXPERT && work->matrix.planes[0].file == extent.file &&
            work->matrix.planes[0].offset == extent.offset)
            return &work->matrix;
    return NULL;
}

/* Adds a part for each expert of a layer: the extent with this number in the expert's list. */
static void add_expert_parts(ContentsBuilder *builder, const Network *network, uint32_t layer,
                             uint32_t number, WeightType type) {
    const LayerExperts *experts = &network->experts[layer];
    const StoredMatrix *first = matrix_starting_at(network, experts->extents[number]);
    for (size_t expert = 0; expert < network->moe.experts; expert++) {
        const Extent *extent = experts->extents + expert * experts->extent_count + number;
        Item *item = item_at(builder, *extent);
        StoredMatrix matrix = first ? *first : (StoredMatrix){0};
        memcpy(matrix.planes, extent, matrix.plane_count * sizeof *extent);
        if (first)
            choose_type(builder, item, &matrix, type);
        item->read_whole = true;
        ItemPart *part = add_part(builder, item, *extent);
        part->rank = 1 + ((uint64_t)layer * network->moe.experts + expert) * MAX_EXPERT_EXTENTS + number;
        part->layer = (uint16_t)layer;
        part->expert = (uint16_t)expert;
        part->matrix = matrix;
    }
}

/* The network does not list what it leaves on disk: the embeddings, and tensors that it ignores. */
static void convert_tables(ContentsBuilder *builder, const Network *network, WeightType type) {
    const ModelSource *source = builder->contents->source;
    for (size_t i = 0; i < builder->placed; i++) {
        const Tensor *tensor = builder->by_place[i]->tensor;
        const char *blocks = strstr(tensor->name, "_blocks");
        const char *ending = blocks ? blocks : strrchr(tensor->name, '.');
        if (builder->by_place[i]->read_whole || tensor->rank != (blocks ? 3 : 2) || !ending)
            continue;
        char stem[256];
        snprintf(stem, sizeof stem, "%.*s", (int)(ending - tensor->name), tensor->name);
        WeightTensors tensors = weight_tensors_find(source, stem);
        uint64_t shape[] = {tensor->shape[0],
                            tensors.planes[PLANE_SCALES] ? network->stream_width : tensor->shape[1]};
        StoredMatrix matrix;
        if (tensors.planes[PLANE_CODES] == tensor && shape[1] <= MAX_DIMENSION &&
            weight_tensors_describe(source, &tensors, shape, 2, &matrix) == STATUS_OK)
            convert_dense(builder, &matrix, type);
    }
}

static int compare_parts(const void *a, const void *b) {
    const ItemPart *first = a;
    const ItemPart *second = b;
    if (first->item != second->item)
        return first->item < second->item ? -1 : 1;
    if (first->begin != second->begin)
        return first->begin < second->begin ? -1 : 1;
    return compare_numbers(first->rank, second->rank);
}

static Status divide_into_parts(ContentsBuilder *builder, const Network *network, PackTypes types) {
    Contents *contents = builder->contents;
    size_t most = contents->item_count;
    for (uint32_t layer = 0; layer < shape_all_layers(network->moe); layer++)
        most += (size_t)network->moe.experts * network->experts[layer].extent_count;
    contents->parts = calloc(most + 1, sizeof(ItemPart));
    if (!contents->parts)
        return FAIL_NO_MEMORY();
    for (uint32_t layer = 0; layer < shape_all_layers(network->moe); layer++)
        for (uint32_t i = 0; i < network->experts[layer].extent_count; i++)
            add_expert_parts(builder, network, layer, i, types.experts);
    mark_residents(builder, network, types.dense);
    convert_tables(builder, network, types.dense);
    qsort(contents->parts, contents->part_count, sizeof(ItemPart), compare_parts);
    return STATUS_OK;
}

static void note_choices(const ContentsBuilder *builder) {
    if (builder->fallbacks > 0)
        report_note("%u tensors have rows that are no multiple of 256, and get a type with blocks of 32",
                    builder->fallbacks);
    if (builder->unfit > 0)
        report_note("%u tensors have rows that fit no block, and keep their type", builder->unfit);
    if (builder->requantised > 0)
        report_note(
            "%u tensors are quantised already, and lose accuracy twice; a float source gives a better pack",
            builder->requantised);
}

Status contents_gather(const ModelSource *source, const Network *network, PackTypes types,
                       Contents *contents) {
    *contents = (Contents){.source = source};
    ContentsBuilder builder = {.contents = contents};
    Status status = list_items(contents);
    if (status == STATUS_OK)
        status = order_by_place(&builder);
    if (status == STATUS_OK)
        status = divide_into_parts(&builder, network, types);
    if (status == STATUS_OK)
        note_choices(&builder);
    free(builder.by_place);
    return status;
}

void contents_release(Contents *contents) {
    for (size_t i = 0; i < contents->attached_count; i++)
        if (contents->items[i].file_rank == contents->source->file_count)
            file_close(contents->items[i].data.file);
    free(contents->items);
    free(contents->parts);
    *contents = (Contents){0};
}
