#include "io/base/region.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "io/base/basics.h"

#define HUGE_PAGE (2 * MIB)
/* A thread takes this much at a time. Progress is reported, and cancelling noticed, between steps. */
#define POPULATE_STEP (8 * HUGE_PAGE)
#define SMALLEST_PAGE (4 * KIB)

enum { MAX_POPULATING_THREADS = 8 };

Status region_map(size_t size, Region *region) {
    *region = (Region){0};
    if (size == 0)
        return STATUS_OK;
    size = round_up(size, (uint64_t)sysconf(_SC_PAGESIZE));
    /* Huge pages need an aligned start, so this maps one more than needed and trims both ends. */
    uint8_t *start = mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return FAIL(STATUS_NO_MEMORY, "the system refused %s of memory; lower --mem or --cache-slots",
                    size_text(size).text);
    size_t lead = round_up((uintptr_t)start, HUGE_PAGE) - (uintptr_t)start;
    if (lead > 0)
        munmap(start, lead);
    munmap(start + lead + size, HUGE_PAGE - lead);
    *region = (Region){start + lead, size};
    madvise(region->data, size, MADV_HUGEPAGE);
    /* A fork while a direct read is landing would otherwise leave the data in the child's copy. */
    madvise(region->data, size, MADV_DONTFORK);
    return STATUS_OK;
}

typedef struct {
    Region part;
    atomic_size_t next;
} PopulateJob;

/* Touches each page of the next step. Returns false once no step is left. */
static bool populate_step(PopulateJob *job) {
    size_t start = atomic_fetch_add(&job->next, POPULATE_STEP);
    for (size_t at = start; at < min_u64(start + POPULATE_STEP, job->part.size); at += SMALLEST_PAGE)
        job->part.data[at] = 0;
    return start < job->part.size;
}

static void *populate_rest(void *job) {
    while (populate_step(job))
        continue;
    return NULL;
}

Status region_populate(Region part, uint32_t threads, const Observer *observer) {
    PopulateJob job = {.part = part};
    pthread_t helpers[MAX_POPULATING_THREADS];
    uint64_t wanted = min_u64(min_u64(threads, MAX_POPULATING_THREADS), part.size / POPULATE_STEP);
    uint32_t started = 0;
    while (started + 1 < wanted && pthread_create(&helpers[started], NULL, populate_rest, &job) == 0)
        started++;
    Status status = STATUS_OK;
    while (status == STATUS_OK && populate_step(&job)) {
        observer_progress(observer, STAGE_LOAD, min_u64(job.next, part.size), part.size);
        status = observer_check(observer);
    }
    /* After a cancellation, this leaves the other threads no further step to take. */
    job.next = part.size;
    for (uint32_t i = 0; i < started; i++)
        pthread_join(helpers[i], NULL);
    return status;
}

static void advise_whole_pages(Region part, int advice) {
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    size_t lead = round_up((uintptr_t)part.data, page) - (uintptr_t)part.data;
    madvise(part.data + lead, subtract(part.size, lead) / page * page, advice);
}

void region_discard(Region part) {
    /* Otherwise the kernel would fill the hole again, to make a huge page of what lies around it. */
    advise_whole_pages(part, MADV_NOHUGEPAGE);
    advise_whole_pages(part, MADV_DONTNEED);
}

void region_reuse(Region part) {
    advise_whole_pages(part, MADV_HUGEPAGE);
}

void region_unmap(Region *region) {
    if (region->data)
        munmap(region->data, region->size);
    *region = (Region){0};
}
