/* What goes into a pack: the source's small files and its tensors, each with its use and its new type. */
#ifndef RUNTIME_PACKER_CONTENTS_H
#define RUNTIME_PACKER_CONTENTS_H

#include "runtime/forward/network.h"

/* The types to quantise to. TYPE_COUNT keeps a matrix as it is. */
typedef struct {
    WeightType dense, experts;
} PackTypes;

/* One entry of the pack: a tensor, or an attached file such as config.json. */
typedef struct {
    const char *name;
    const Tensor *tensor; /* NULL for an attached file */
    Extent data;          /* in the source */
    uint32_t file_rank;   /* of that file among the source's, the same in every run */
    uint64_t length;      /* in the pack */
    bool read_whole;      /* otherwise it is a table, read a row at a time */
    bool dropped;         /* its scales have gone into a converted tensor */
    bool decided;         /* its type has been chosen */
    bool converted;       /* it is quantised to a new type, which the members below describe */
    WeightType type;
    uint32_t columns;
    uint64_t rows;
} Item;

/* The bytes of an item that belong to one expert, or that come from one converted matrix. */
typedef struct {
    Item *item;
    uint64_t begin, end; /* in the pack's form of the item */
    uint64_t rank;       /* by layer, by expert, then in the order of use; 0 outside the records */
    uint16_t layer, expert;
    StoredMatrix matrix; /* if the item is converted */
} ItemPart;

typedef struct {
    const ModelSource *source;
    Item *items; /* attached files, then tensors by name */
    size_t item_count, attached_count;
    ItemPart *parts; /* by item, then by place */
    size_t part_count;
    uint32_t max_columns; /* of the converted items */
} Contents;

/* Lists the contents, which the caller releases, on failure too. They refer to the source, so it must outlive
 * them; the network need not. */
Status contents_gather(const ModelSource *source, const Network *network, PackTypes types,
                       Contents *contents);
void contents_release(Contents *contents);

/* These two give the result that qsort expects. Extents are ordered by file, and then by offset. */
static inline int compare_numbers(uint64_t first, uint64_t second) {
    if (first == second)
        return 0;
    return first < second ? -1 : 1;
}

static inline int compare_extents(const Extent *first, const Extent *second) {
    if (first->file != second->file)
        return compare_numbers((uintptr_t)first->file, (uintptr_t)second->file);
    return compare_numbers(first->offset, second->offset);
}

static inline size_t item_row_bytes(const Item *item) {
    return type_row_bytes(item->type, item->columns);
}

#endif
