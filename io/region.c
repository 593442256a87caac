#include "io/region.h"

#include <sys/mman.h>
#include <unistd.h>

#include "io/basics.h"
#include "io/report.h"

#define HUGE_PAGE (2 * MIB)

Status region_map(size_t size, Region *region) {
    *region = (Region){0};
    if (size == 0)
        return STATUS_OK;
    size = round_up(size, (uint64_t)sysconf(_SC_PAGESIZE));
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

void region_unmap(Region *region) {
    if (region->data)
        munmap(region->data, region->size);
    *region = (Region){0};
}
