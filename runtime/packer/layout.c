#include "runtime/packer/layout.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Short segments let several threads check one matrix; long ones keep the index small. */
#define LEAST_SEGMENT_BYTES (512 * KIB)
#define MOST_SEGMENT_BYTES (4 * MIB)
#define LEAST_TABLE_SEGMENT_BYTES (16 * KIB)
enum { WANTED_SEGMENTS = 1 << 17, WANTED_TABLE_SEGMENTS = 1 << 16 };

/* The contents are cut twice. The first time the layout has no memory, and tasks and bytes are only counted.
 */
typedef struct {
    PackLayout *layout;
    uint64_t segment_bytes;
    const ItemPart *part, *parts_end;
} SegmentCutter;

static uint64_t segment_bytes_for(uint64_t total, uint64_t least, uint64_t wanted_segments) {
    uint64_t bytes = least;
    while (bytes < MOST_SEGMENT_BYTES && total / bytes > wanted_segments)
        bytes *= 2;
    return bytes;
}

static void append(PackLayout *layout, const void *data, size_t size) {
    if (layout->index)
        memcpy(layout->index + layout->index_bytes, data, size);
    layout->index_bytes += size;
}

static uint64_t task_rank(const Task *task) {
    return task->part ? task->part->rank : 0;
}

/* Cuts the bytes from task.begin to `end` into segments of about equal length. Only the last one ends within
 * a block, so a read of the whole range needs no copying. */
static Status cut_range(SegmentCutter *cutter, Task task, uint64_t end) {
    PackLayout *layout = cutter->layout;
    const Item *item = task.item;
    if (item->converted && !task.part && task.begin < end)
        return FAIL(STATUS_UNSUPPORTED, "%s: the tensor %s is used only in part, and cannot be quantised",
                    item->data.file->path, item->name);
    uint64_t limit = item->read_whole
                         ? cutter->segment_bytes
                         : segment_bytes_for(item->length, LEAST_TABLE_SEGMENT_BYTES, WANTED_TABLE_SEGMENTS);
    bool in_record = task.part && task.part->rank > 0;
    task.record.layer = in_record ? task.part->layer : PACK_NO_EXPERT;
    task.record.expert = in_record ? task.part->expert : PACK_NO_EXPERT;
    for (; task.begin < end; task.begin += task.record.length) {
        uint64_t left = end - task.begin;
        uint64_t segments_left = divide_up(left, limit);
        task.record.length = (uint32_t)min_u64(round_up(divide_up(left, segments_left), PACK_BLOCK), left);
        task.record.stored_length = task.record.length;
        task.index_offset = layout->index_bytes;
        if (layout->tasks)
            layout->tasks[layout->task_count] = task;
        layout->task_count++;
        layout->index_bytes += sizeof(PackSegment);
        layout->longest_segment = max_u64(layout->longest_segment, task.record.length);
    }
    return STATUS_OK;
}

static Status cut_item(SegmentCutter *cutter, const Item *item) {
    uint64_t at = 0;
    for (; cutter->part < cutter->parts_end && cutter->part->item <= item; cutter->part++) {
        const ItemPart *part = cutter->part;
        if (part->item != item)
            continue;
        TRY(cut_range(cutter, (Task){.item = item, .begin = at}, part->begin));
        /* Scales that two matrices have in common stay with the first. */
        TRY(cut_range(cutter, (Task){.item = item, .part = part, .begin = max_u64(part->begin, at)},
                      part->end));
        at = max_u64(part->end, at);
    }
    return cut_range(cutter, (Task){.item = item, .begin = at}, item->length);
}

/* Gives a converted tensor its new shape and type. A source may keep several values in an element, or a row
 * in several dimensions, and says so at the end of the name. Returns the length of the name without that
 * ending. */
static size_t describe_converted(const Item *item, Tensor *tensor) {
    static const char *const endings[] = {"_packed", "_blocks"};
    uint32_t rank = 1;
    for (uint64_t rows = tensor->shape[0]; rows < item->rows && rank + 1 < tensor->rank; rank++)
        rows *= tensor->shape[rank];
    tensor->shape[rank] = item->columns;
    tensor->rank = rank + 1;
    snprintf(tensor->type, sizeof tensor->type, "%s", type_traits(item->type)->name);
    const char *ending = strrchr(item->name, '_');
    for (size_t i = 0; ending && i < COUNT_OF(endings); i++)
        if (strcmp(ending, endings[i]) == 0)
            return (size_t)(ending - item->name);
    return strlen(item->name);
}

static Status add_entry(SegmentCutter *cutter, const Item *item) {
    PackLayout *layout = cutter->layout;
    Tensor tensor = item->tensor ? *item->tensor : (Tensor){0};
    size_t name_bytes = item->converted ? describe_converted(item, &tensor) : strlen(item->name);
    size_t start = layout->index_bytes;
    size_t first_task = layout->task_count;
    if (name_bytes > UINT16_MAX)
        return FAIL(STATUS_UNSUPPORTED, "%s: a name is too long for a pack: %.60s...", item->data.file->path,
                    item->name);
    PackEntry entry = {.kind = item->tensor ? PACK_TENSOR : PACK_FILE,
                       .rank = (uint8_t)tensor.rank,
                       .name_bytes = (uint16_t)name_bytes};
    snprintf(entry.type, sizeof entry.type, "%s", tensor.type);
    layout->index_bytes += sizeof entry;
    append(layout, tensor.shape, tensor.rank * sizeof *tensor.shape);
    append(layout, item->name, name_bytes);
    TRY(cut_item(cutter, item));
    entry.segment_count = (uint32_t)(layout->task_count - first_task);
    if (layout->index)
        memcpy(layout->index + start, &entry, sizeof entry);
    layout->entry_count++;
    return STATUS_OK;
}

static Status add_entries(const Contents *contents, PackLayout *layout) {
    uint64_t total = 0;
    for (size_t i = 0; i < contents->item_count; i++)
        total += contents->items[i].length;
    SegmentCutter cutter = {.layout = layout,
                            .segment_bytes = segment_bytes_for(total, LEAST_SEGMENT_BYTES, WANTED_SEGMENTS),
                            .part = contents->parts,
                            .parts_end = contents->parts + contents->part_count};
    for (size_t i = 0; i < contents->item_count; i++)
        if (!contents->items[i].dropped)
            TRY(add_entry(&cutter, &contents->items[i]));
    return STATUS_OK;
}

static int compare_in_pack(const void *a, const void *b) {
    const Task *first = a;
    const Task *second = b;
    if (task_rank(first) != task_rank(second))
        return compare_numbers(task_rank(first), task_rank(second));
    return compare_numbers(first->index_offset, second->index_offset);
}

static int compare_in_source(const void *a, const void *b) {
    const Task *first = a;
    const Task *second = b;
    if (first->item->file_rank != second->item->file_rank)
        return compare_numbers(first->item->file_rank, second->item->file_rank);
    if (first->item->data.offset != second->item->data.offset)
        return compare_numbers(first->item->data.offset, second->item->data.offset);
    return compare_numbers(first->index_offset, second->index_offset);
}

Status pack_layout_make(const Contents *contents, PackLayout *layout) {
    PackLayout counted = {0};
    *layout = counted;
    TRY(add_entries(contents, &counted));
    if (counted.index_bytes > PACK_MAX_INDEX_BYTES)
        return FAIL(STATUS_UNSUPPORTED, "%s: too many tensors for a pack", contents->source->path);
    layout->tasks = calloc(counted.task_count + 1, sizeof(Task));
    layout->index = calloc(round_up(counted.index_bytes + 1, PACK_BLOCK), 1);
    if (!layout->tasks || !layout->index)
        return FAIL_NO_MEMORY();
    TRY(add_entries(contents, layout));
    pack_layout_follow_pack(layout);
    layout->plain_bytes = pack_data_start(layout->index_bytes);
    for (Task *task = layout->tasks; task < layout->tasks + layout->task_count; task++) {
        task->record.offset = layout->plain_bytes;
        layout->plain_bytes += round_up(task->record.length, PACK_BLOCK);
    }
    return STATUS_OK;
}

void pack_layout_follow_pack(PackLayout *layout) {
    qsort(layout->tasks, layout->task_count, sizeof(Task), compare_in_pack);
}

void pack_layout_follow_source(PackLayout *layout) {
    qsort(layout->tasks, layout->task_count, sizeof(Task), compare_in_source);
}

void pack_layout_release(PackLayout *layout) {
    free(layout->tasks);
    free(layout->index);
    *layout = (PackLayout){0};
}

StoredMatrix task_input(const Task *task) {
    const Item *item = task->item;
    if (!item->converted)
        return (StoredMatrix){.plane_count = 1,
                              .planes = {{.file = item->data.file,
                                          .offset = item->data.offset + task->begin,
                                          .length = task->record.length}}};
    uint64_t begin = task->begin - task->part->begin;
    uint64_t first = begin / item_row_bytes(item);
    return stored_matrix_rows(&task->part->matrix, first,
                              divide_up(begin + task->record.length, item_row_bytes(item)) - first);
}
