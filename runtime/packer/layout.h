/* Cuts a pack's contents into segments, and lays out its index and its file. */
#ifndef RUNTIME_PACKER_LAYOUT_H
#define RUNTIME_PACKER_LAYOUT_H

#include "formats/pack/format.h"
#include "runtime/packer/contents.h"

/* One segment to be made. */
typedef struct {
    const Item *item;
    const ItemPart *part; /* NULL for bytes that are in none */
    uint64_t begin;       /* in the pack's form of the item */
    size_t index_offset;  /* of its record */
    PackSegment record;   /* as it would be if nothing were compressed, and without its checksum */
} Task;

typedef struct {
    Task *tasks; /* in the order of the file, until that is changed */
    size_t task_count;
    uint8_t *index; /* padded to whole blocks; its segments' records are zero */
    size_t index_bytes;
    uint32_t entry_count, longest_segment;
    uint64_t plain_bytes; /* of the file, if nothing is compressed */
} PackLayout;

/* The caller releases the layout, on failure too. */
Status pack_layout_make(const Contents *contents, PackLayout *layout);
/* These sort the tasks in the order of the pack's file, which they have at first, or of the source's files.
 */
void pack_layout_follow_pack(PackLayout *layout);
void pack_layout_follow_source(PackLayout *layout);
void pack_layout_release(PackLayout *layout);

/* Returns what a task reads. If it quantises, that is the whole rows around its bytes; otherwise it is one
 * plane of just those bytes. */
StoredMatrix task_input(const Task *task);

#endif
