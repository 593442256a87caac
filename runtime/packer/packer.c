/* Three batches are under way at once: one thread reads the next, the pool makes the segments of the
 * current one, and one thread writes the last. They meet after every batch. */
#include "runtime/packer/packer.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "formats/hub/hub.h"
#include "formats/locate.h"
#include "kernels/cpu/pool.h"
#include "runtime/models/families.h"
#include "runtime/packer/gaps.h"
#include "runtime/packer/journal.h"
#include "runtime/text/vocab.h"

/* These limits keep the three batches' buffers and the threads' scratch memory well under 1 GiB. Even a small
 * model is cut into LEAST_BATCHES, so that an interrupted run has checkpoints to resume from. */
enum { STAGES = 3, MAX_PACK_THREADS = 128, LEAST_BATCHES = 32 };
#define BATCH_BYTES_PER_THREAD (8 * MIB)
#define MOST_BATCH_BYTES (64 * MIB)
#define MOST_SCRATCH_BYTES (256 * MIB)
#define COMPRESSOR_BYTES (2 * MIB)

typedef struct {
    const PackRequest *request;
    ModelSource *source;
    Contents contents;
    PackLayout layout;
    Digest *stated_digests; /* by file rank */
    DigestCheck digests;
    Journal journal;
    PackHeader header;
    bool started;       /* the partial files are this job's */
    bool cannot_resume; /* the failure has made the partial files useless */

    Pool *pool;
    SegmentScratch scratch[MAX_PACK_THREADS];
    WriteBatch batches[STAGES];
    WriteBatch *making;
} Packer;

/* The reading or the writing of one batch. */
typedef struct {
    Status (*run)(Packer *packer, WriteBatch *batch);
    Packer *packer;
    WriteBatch *batch;
    pthread_t thread;
    bool threaded;
    Status status;
    char message[1024];
} BatchTransfer;

static void *run_transfer(void *argument) {
    BatchTransfer *transfer = argument;
    transfer->status = transfer->run(transfer->packer, transfer->batch);
    /* Each thread has its own error message, so this one has to be carried back. */
    if (transfer->status != STATUS_OK)
        snprintf(transfer->message, sizeof transfer->message, "%s", error_message());
    return NULL;
}

static void transfer_start(BatchTransfer *transfer) {
    if (transfer->batch->count == 0)
        return;
    transfer->threaded = pthread_create(&transfer->thread, NULL, run_transfer, transfer) == 0;
    if (!transfer->threaded)
        run_transfer(transfer);
}

static Status transfer_finish(BatchTransfer *transfer) {
    if (transfer->threaded)
        pthread_join(transfer->thread, NULL);
    return transfer->status == STATUS_OK ? STATUS_OK : FAIL(transfer->status, "%s", transfer->message);
}

static Status read_batch(Packer *packer, WriteBatch *batch) {
    return batch_read(batch, &packer->digests);
}

static Status write_batch(Packer *packer, WriteBatch *batch) {
    return journal_write(&packer->journal, batch);
}

static void make_segment(const void *context, size_t piece, uint32_t thread) {
    const Packer *packer = context;
    batch_entry_make(&packer->making->entries[piece], &packer->scratch[thread]);
}

static Status check_finite(Packer *packer, const WriteBatch *batch) {
    for (const BatchEntry *entry = batch->entries; entry < batch->entries + batch->count; entry++)
        if (entry->not_finite) {
            packer->cannot_resume = true;
            return FAIL(
                STATUS_DAMAGED,
                "%s: the tensor %s holds values that are not finite, which cannot be quantised; fetch the "
                "model again",
                entry->task->item->data.file->path, entry->task->item->name);
        }
    return STATUS_OK;
}

static Status run_stages(Packer *packer, WriteBatch *to_read, WriteBatch *to_make, WriteBatch *to_write) {
    BatchTransfer reading = {.run = read_batch, .packer = packer, .batch = to_read};
    BatchTransfer writing = {.run = write_batch, .packer = packer, .batch = to_write};
    transfer_start(&reading);
    transfer_start(&writing);
    packer->making = to_make;
    pool_run(packer->pool, &(ParallelJob){make_segment, packer, .pieces = to_make->count});
    /* Both threads must have ended before any failure is returned. */
    Status written = transfer_finish(&writing);
    Status read = transfer_finish(&reading);
    TRY(read);
    TRY(written);
    return check_finite(packer, to_make);
}

static Status run_batches(Packer *packer) {
    const PackLayout *layout = &packer->layout;
    const Journal *journal = &packer->journal;
    uint64_t total = layout->plain_bytes - pack_data_start(layout->index_bytes);
    size_t next = journal->state.tasks_done;
    for (size_t step = 0;; step++) {
        observer_progress(packer->request->observer, STAGE_LOAD, journal->done_bytes, total);
        if (journal->state.tasks_done == layout->task_count)
            return digests_finish(&packer->digests);
        TRY(observer_check(packer->request->observer));
        WriteBatch *to_read = &packer->batches[step % STAGES];
        batch_take(to_read, layout->tasks + next, layout->task_count - next);
        next += to_read->count;
        TRY(run_stages(packer, to_read, &packer->batches[(step + 2) % STAGES],
                       &packer->batches[(step + 1) % STAGES]));
    }
}

static Status create_workers(Packer *packer) {
    const PackRequest *request = packer->request;
    const PackLayout *layout = &packer->layout;
    uint64_t scratch_bytes = packer->contents.max_columns * 2 * sizeof(float) +
                             (request->compress ? layout->longest_segment + COMPRESSOR_BYTES : 1);
    uint32_t threads =
        max_u64(min_u64(min_u64(request->threads, MAX_PACK_THREADS), MOST_SCRATCH_BYTES / scratch_bytes), 1);
    for (uint32_t i = 0; i < threads; i++)
        TRY(segment_scratch_init(&packer->scratch[i], packer->contents.max_columns, layout->longest_segment,
                                 request->compress));
    uint64_t batch_bytes = min_u64(min_u64(threads * BATCH_BYTES_PER_THREAD, MOST_BATCH_BYTES),
                                   layout->plain_bytes / LEAST_BATCHES);
    for (size_t i = 0; i < STAGES; i++)
        TRY(batch_init(&packer->batches[i], layout, batch_bytes));
    return pool_create(threads, &packer->pool);
}

/* Builds the network, which tells which bytes belong to which expert. That also refuses a model that could
 * not be run, before any time is spent on it. */
static Status describe_source(Packer *packer) {
    Network *network;
    offload_vocab *vocab;
    TRY(locate_headers(packer->request->source, SOURCE_WHOLE, &packer->source));
    TRY(network_build(packer->source, packer->source, KV_F16, &network));
    Status status = vocab_from_source(packer->source, &vocab);
    offload_vocab_close(vocab);
    if (status == STATUS_OK || status == STATUS_NOT_FOUND)
        status = contents_gather(packer->source, network, packer->request->types, &packer->contents);
    network_destroy(network);
    TRY(status);
    packer->header.naming =
        packer->source->naming == NAMING_GGUF ? PACK_NAMING_GGUF : PACK_NAMING_TRANSFORMERS;
    TRY(source_fingerprint(packer->source, &packer->header.fingerprint));
    for (const Item *item = packer->contents.items;
         item < packer->contents.items + packer->contents.item_count; item++) {
        const char *type = item->converted ? type_traits(item->type)->name : NULL;
        if (type)
            packer->header.fingerprint = XXH3_64bits_withSeed(type, strlen(type), packer->header.fingerprint);
    }
    return pack_layout_make(&packer->contents, &packer->layout);
}

/* A SHA-256 needs each file in order, so the segments are made in the source's order and not the pack's. */
static Status plan_download(Packer *packer) {
    const ModelSource *source = packer->source;
    packer->stated_digests = calloc(source->file_count, sizeof(Digest));
    if (!packer->stated_digests)
        return FAIL_NO_MEMORY();
    bool downloads = false;
    for (size_t i = 0; i < source->file_count; i++)
        if (source->files[i]->remote)
            downloads = true;
    packer->digests.source = source;
    if (!downloads)
        return STATUS_OK;
    TRY(hub_find_digests(packer->request->source, source->folder, source->files, source->file_count,
                         packer->stated_digests));
    for (size_t i = 0; i < source->file_count; i++)
        if (source->files[i]->remote && *packer->stated_digests[i].hex == '\0')
            report_note("%s: the hub states no SHA-256, so only its size is checked", source->files[i]->path);
    packer->digests.expected = packer->stated_digests;
    pack_layout_follow_source(&packer->layout);
    return STATUS_OK;
}

/* Returns a hash of all that decides the pack's bytes and their order. A run resumes only from a partial file
 * with the same hash. */
static uint64_t identify_job(const Packer *packer) {
    const SegmentMap *map = pack_segments(packer->source);
    uint64_t job = XXH3_64bits_withSeed(OFFLOAD_VERSION, sizeof OFFLOAD_VERSION, packer->request->compress);
    job = XXH3_64bits_withSeed(&packer->header, sizeof packer->header, job);
    job = XXH3_64bits_withSeed(packer->layout.index, packer->layout.index_bytes, job);
    job = XXH3_64bits_withSeed(packer->stated_digests, packer->source->file_count * sizeof(Digest), job);
    for (size_t i = 0; map && i < map->count; i++)
        job = XXH3_64bits_withSeed(&map->segments[i].checksum, sizeof(uint64_t), job);
    for (const Item *item = packer->contents.items;
         item < packer->contents.items + packer->contents.item_count; item++) {
        uint64_t facts[] = {item->data.offset, item->data.file->size, (uint64_t)item->data.file->modified_ns};
        job = XXH3_64bits_withSeed(facts, sizeof facts, job);
    }
    return job;
}

static Placing choose_placing(const Packer *packer) {
    if (!packer->request->compress)
        return PLACING_FINAL;
    return packer->digests.expected ? PLACING_GAPPED : PLACING_APPENDED;
}

static Status close_gaps(Packer *packer) {
    TRY(journal_checkpoint(&packer->journal));
    Status status = gaps_close(&packer->journal.output, &packer->layout, packer->request->observer);
    packer->cannot_resume = status == STATUS_DAMAGED;
    return status;
}

static Status pack(Packer *packer) {
    const PackRequest *request = packer->request;
    Journal *journal = &packer->journal;
    TRY(describe_source(packer));
    TRY(plan_download(packer));
    TRY(create_workers(packer));
    *journal = (Journal){.layout = &packer->layout, .placing = choose_placing(packer)};
    TRY(pack_output_open(&journal->output, request->paths, request->path_count, packer->source));
    TRY(journal_start(journal, identify_job(packer), request->observer));
    packer->started = true;
    /* Real weights do not shrink to less than half. */
    uint64_t size = packer->layout.plain_bytes;
    TRY(pack_output_reserve(&journal->output, request->compress ? size / 2 : size, size));
    TRY(journal_checkpoint(journal));
    digests_restore(&packer->digests, &journal->state.digests);
    TRY(run_batches(packer));
    if (journal->placing == PLACING_GAPPED)
        TRY(close_gaps(packer));
    return journal_finish(journal, &packer->header);
}

/* Leaves the partial files for a second run if they are of any use to it. */
static void leave_unfinished(Packer *packer) {
    Journal *journal = &packer->journal;
    bool useful = journal->state.tasks_done > 0 && !packer->cannot_resume && !packer->digests.mismatch;
    if (packer->started && useful && journal->output.count > 0) {
        char message[1024];
        snprintf(message, sizeof message, "%s", error_message());
        journal_checkpoint(journal);
        error_set("%s; the same command resumes from %s", message, journal->output.copies[0].partial);
    }
    pack_output_close(&journal->output, useful || !packer->started);
}

Status pack_create(const PackRequest *request, PackSummary *summary) {
    Packer *packer = calloc(1, sizeof *packer);
    if (!packer)
        return FAIL_NO_MEMORY();
    packer->request = request;
    Status status = pack(packer);
    if (status != STATUS_OK)
        leave_unfinished(packer);
    *summary = (PackSummary){.file_bytes = packer->header.file_bytes,
                             .segments = packer->layout.task_count,
                             .compressed_segments = packer->journal.compressed_segments};
    for (size_t i = 0; i < packer->layout.task_count; i++)
        summary->content_bytes += packer->layout.tasks[i].record.length;
    pool_destroy(packer->pool);
    for (size_t i = 0; i < STAGES; i++)
        batch_release(&packer->batches[i]);
    for (size_t i = 0; i < MAX_PACK_THREADS; i++)
        segment_scratch_release(&packer->scratch[i]);
    free(packer->stated_digests);
    pack_layout_release(&packer->layout);
    contents_release(&packer->contents);
    source_close(packer->source);
    free(packer);
    return status;
}
