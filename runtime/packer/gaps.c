#include "runtime/packer/gaps.h"

#include <stdlib.h>
#include <string.h>

/* The space that moved segments have left is given back to the file system this many times during the pass,
 * so that the disk never holds much of the pack twice. */
enum { DISCARDS = 32 };

typedef struct {
    PackOutput *output;
    PackLayout *layout;
    uint8_t *buffer;
    uint64_t end;          /* of the segments that are in place */
    uint64_t discarded_to; /* in the file */
    bool moving;           /* a segment was out of place, so no earlier run got further than here */
} SegmentMover;

static Status move_segment(SegmentMover *mover, const Task *task) {
    const OutputCopy *first = &mover->output->copies[0];
    PackSegment from;
    memcpy(&from, mover->layout->index + task->index_offset, sizeof from);
    PackSegment to = from;
    to.offset = mover->end;
    size_t room = round_up(to.stored_length, PACK_BLOCK);
    mover->moving = mover->moving || !pack_output_holds(mover->output, &to, mover->buffer);
    if (mover->moving) {
        /* An earlier run may have been killed between the first copy and a mirror. */
        if (!output_copy_holds(first, &from, mover->buffer) && !output_copy_holds(first, &to, mover->buffer))
            return FAIL(
                STATUS_DAMAGED,
                "%s: what was written of %s does not read back; check the disk, and run the command again",
                first->partial, task->item->name);
        TRY(pack_output_write(mover->output, to.offset, mover->buffer, room));
    }
    memcpy(mover->layout->index + task->index_offset, &to, sizeof to);
    mover->end += room;
    return STATUS_OK;
}

static Status discard_up_to(SegmentMover *mover, uint64_t offset) {
    if (!mover->moving || offset - mover->discarded_to < mover->layout->plain_bytes / DISCARDS)
        return STATUS_OK;
    TRY(pack_output_sync(mover->output));
    pack_output_discard(mover->output, mover->end, offset - mover->end);
    mover->discarded_to = offset;
    return STATUS_OK;
}

static Status move_segments(SegmentMover *mover, const Observer *observer) {
    const PackLayout *layout = mover->layout;
    for (const Task *task = layout->tasks; task < layout->tasks + layout->task_count; task++) {
        observer_progress(observer, STAGE_LOAD, task->record.offset, layout->plain_bytes);
        TRY(observer_check(observer));
        TRY(discard_up_to(mover, task->record.offset));
        TRY(move_segment(mover, task));
    }
    observer_progress(observer, STAGE_LOAD, layout->plain_bytes, layout->plain_bytes);
    return STATUS_OK;
}

Status gaps_close(PackOutput *output, PackLayout *layout, const Observer *observer) {
    SegmentMover mover = {.output = output,
                          .layout = layout,
                          .buffer = malloc(layout->longest_segment + PACK_BLOCK),
                          .end = pack_data_start(layout->index_bytes)};
    pack_layout_follow_pack(layout);
    Status status = mover.buffer ? move_segments(&mover, observer) : FAIL_NO_MEMORY();
    free(mover.buffer);
    return status;
}
