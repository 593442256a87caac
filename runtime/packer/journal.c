#include "runtime/packer/journal.h"

#include <stdlib.h>
#include <string.h>

/* A checkpoint follows this share of the work or this long, whichever comes first. */
enum { CHECKPOINT_SHARE = 32 };
#define CHECKPOINT_SECONDS 10.0

static uint64_t data_start(const Journal *journal) {
    return pack_data_start(journal->layout->index_bytes);
}

static uint64_t next_offset(const Journal *journal, const Task *task) {
    return journal->placing == PLACING_APPENDED ? data_start(journal) + journal->stored_bytes
                                                : task->record.offset;
}

static void count_segment(Journal *journal, const Task *task, const PackSegment *record) {
    memcpy(journal->layout->index + task->index_offset, record, sizeof *record);
    journal->stored_bytes += round_up(record->stored_length, PACK_BLOCK);
    journal->done_bytes += round_up(record->length, PACK_BLOCK);
    if (record->codec != CODEC_NONE)
        journal->compressed_segments++;
    journal->state.tasks_done++;
}

static uint64_t checkpoint_checksum(const Checkpoint *checkpoint) {
    return segment_checksum(checkpoint, offsetof(Checkpoint, checksum));
}

static Status write_first_block(Journal *journal, const void *data, size_t size) {
    uint8_t block[PACK_BLOCK] = {0};
    memcpy(block, data, size);
    return pack_output_write(&journal->output, 0, block, sizeof block);
}

static Status write_state(Journal *journal) {
    memcpy(journal->state.magic, PACK_UNFINISHED_MAGIC, PACK_MAGIC_BYTES);
    journal->state.checksum = checkpoint_checksum(&journal->state);
    return write_first_block(journal, &journal->state, sizeof journal->state);
}

/* Finished records never change, so a crash in the middle of this harms no earlier checkpoint. */
static Status sync_with_index(Journal *journal) {
    TRY(pack_output_write(&journal->output, PACK_BLOCK, journal->layout->index,
                          data_start(journal) - PACK_BLOCK));
    return pack_output_sync(&journal->output);
}

Status journal_checkpoint(Journal *journal) {
    TRY(sync_with_index(journal));
    journal->saved_bytes = journal->done_bytes;
    journal->saved_seconds = clock_seconds();
    return write_state(journal);
}

/* Finds the least advanced of the copies' checkpoints. Returns false unless all belong to this job. */
static bool find_checkpoint(const Journal *journal, uint64_t job, Checkpoint *least) {
    *least = (Checkpoint){.tasks_done = UINT64_MAX};
    for (uint32_t i = 0; i < journal->output.count; i++) {
        Checkpoint found;
        if (file_read(&journal->output.copies[i].file, 0, &found, sizeof found) != STATUS_OK ||
            found.checksum != checkpoint_checksum(&found) || found.job != job)
            return false;
        if (found.tasks_done < least->tasks_done)
            *least = found;
    }
    return least->tasks_done <= journal->layout->task_count;
}

/* Counts a segment that an earlier run wrote as done. With `check`, it must read back intact from every copy.
 */
static bool adopt_segment(Journal *journal, const Task *task, bool check, uint8_t *buffer) {
    PackSegment stated;
    PackSegment record = task->record;
    if (file_read(&journal->output.copies[0].file, PACK_BLOCK + task->index_offset, &stated, sizeof stated))
        return false;
    record.offset = next_offset(journal, task);
    record.checksum = stated.checksum;
    record.stored_length = min_u64(stated.stored_length, record.length);
    record.codec = record.stored_length < record.length ? CODEC_ZSTD : CODEC_NONE;
    if (check && !pack_output_holds(&journal->output, &record, buffer))
        return false;
    count_segment(journal, task, &record);
    return true;
}

/* Adopts the first `count` segments, but stops at the first that is not as the checkpoint says. */
static Status adopt_segments(Journal *journal, uint64_t count, const Observer *observer) {
    uint8_t *buffer = malloc(journal->layout->longest_segment + PACK_BLOCK);
    Status status = buffer ? STATUS_OK : FAIL_NO_MEMORY();
    /* Once all are there, some may have been moved. Closing the gaps finds and checks each. */
    bool check = journal->placing != PLACING_GAPPED || count < journal->layout->task_count;
    while (status == STATUS_OK && journal->state.tasks_done < count &&
           adopt_segment(journal, &journal->layout->tasks[journal->state.tasks_done], check, buffer))
        status = observer_check(observer);
    free(buffer);
    return status;
}

Status journal_start(Journal *journal, uint64_t job, const Observer *observer) {
    const File *first = &journal->output.copies[0].file;
    Checkpoint found;
    journal->state = (Checkpoint){.job = job};
    journal->saved_seconds = clock_seconds();
    if (find_checkpoint(journal, job, &found)) {
        if (found.tasks_done > 0)
            report_note("%s: resuming, after checking what an earlier run wrote", first->path);
        TRY(adopt_segments(journal, found.tasks_done, observer));
        if (journal->state.tasks_done == found.tasks_done) {
            journal->state = found;
            journal->saved_bytes = journal->done_bytes;
            return STATUS_OK;
        }
        report_note("%s: what an earlier run wrote is damaged; starting again", first->path);
    } else if (first->size > 0) {
        report_note("%s: left by a run with another source or other options; starting again", first->path);
    }
    journal->state.tasks_done = 0;
    journal->stored_bytes = 0;
    journal->done_bytes = 0;
    journal->compressed_segments = 0;
    TRY(pack_output_truncate(&journal->output, 0));
    return write_state(journal);
}

/* Writes the entries from *next on that follow each other in memory as in the file. */
static Status write_run(Journal *journal, const WriteBatch *batch, size_t *next) {
    const BatchEntry *first = &batch->entries[*next];
    const BatchEntry *entry = first;
    size_t size = 0;
    while (entry < batch->entries + batch->count && entry->stored == first->stored + size &&
           entry->record.offset == first->record.offset + size) {
        size += round_up(entry->record.stored_length, PACK_BLOCK);
        entry++;
    }
    *next = (size_t)(entry - batch->entries);
    return pack_output_write(&journal->output, first->record.offset, first->stored, size);
}

Status journal_write(Journal *journal, WriteBatch *batch) {
    uint64_t offset = next_offset(journal, batch->entries[0].task);
    for (size_t i = 0; journal->placing == PLACING_APPENDED && i < batch->count; i++) {
        batch->entries[i].record.offset = offset;
        offset += round_up(batch->entries[i].record.stored_length, PACK_BLOCK);
    }
    for (size_t next = 0; next < batch->count;)
        TRY(write_run(journal, batch, &next));
    for (size_t i = 0; i < batch->count; i++)
        count_segment(journal, batch->entries[i].task, &batch->entries[i].record);
    journal->state.digests = batch->digests;
    if (journal->done_bytes - journal->saved_bytes < journal->layout->plain_bytes / CHECKPOINT_SHARE &&
        clock_seconds() - journal->saved_seconds < CHECKPOINT_SECONDS)
        return STATUS_OK;
    return journal_checkpoint(journal);
}

Status journal_finish(Journal *journal, PackHeader *header) {
    const PackLayout *layout = journal->layout;
    memcpy(header->magic, PACK_MAGIC, PACK_MAGIC_BYTES);
    header->version = PACK_VERSION;
    header->file_bytes = data_start(journal) + journal->stored_bytes;
    header->index_bytes = layout->index_bytes;
    header->index_checksum = segment_checksum(layout->index, layout->index_bytes);
    header->entry_count = layout->entry_count;
    header->segment_count = (uint32_t)layout->task_count;
    header->checksum = pack_header_checksum(header);
    TRY(pack_output_truncate(&journal->output, header->file_bytes));
    TRY(sync_with_index(journal));
    TRY(write_first_block(journal, header, sizeof *header));
    return pack_output_commit(&journal->output);
}
