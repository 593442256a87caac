/* The arena, the limits and the error exit of one compilation or rendering. */
#include <locale.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime/text/jinja/value.h"

enum { BLOCK_BYTES = 32 << 10 };

struct ArenaBlock {
    ArenaBlock *next;
    max_align_t data[];
};

static Status run_work(JinjaRun *run, void (*work)(JinjaRun *run, void *job), void *job) {
    if (setjmp(run->exit) == 0)
        work(run, job);
    return run->status;
}

Status run_guarded(JinjaRun *run, void (*work)(JinjaRun *run, void *job), void *job) {
    /* Numbers and dates must not follow the program's locale. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return FAIL_NO_MEMORY();
    locale_t previous = uselocale(plain);
    Status status = run_work(run, work, job);
    uselocale(previous);
    freelocale(plain);
    return status;
}

void run_release(JinjaRun *run) {
    for (ArenaBlock *block = run->blocks, *next; block; block = next) {
        next = block->next;
        free(block);
    }
    json_decref(run->parsed);
}

void run_fail(JinjaRun *run, Status status, const char *format, ...) {
    char text[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    if (run->line)
        error_set("line %d: %s", run->line, text);
    else
        error_set("%s", text);
    run->status = status;
    longjmp(run->exit, 1);
}

static char *add_block(JinjaRun *run, size_t size) {
    if (size > JINJA_MAX_MEMORY - run->memory)
        run_fail(run, STATUS_INVALID, "the template needs more than %d MiB of memory",
                 JINJA_MAX_MEMORY >> 20);
    ArenaBlock *block = calloc(1, sizeof *block + size);
    if (!block)
        run_fail(run, STATUS_NO_MEMORY, "out of memory");
    block->next = run->blocks;
    run->blocks = block;
    run->memory += size;
    return (char *)block->data;
}

/* Small allocations are cut from the end of a shared block. A large one gets a block of its own. */
void *run_allocate(JinjaRun *run, size_t size) {
    if (size > BLOCK_BYTES / 4)
        return add_block(run, size);
    size = round_up(size, sizeof(void *));
    if (size >= run->spare_size) {
        run->spare = add_block(run, BLOCK_BYTES);
        run->spare_size = BLOCK_BYTES;
    }
    run->spare_size -= size;
    return run->spare + run->spare_size;
}

void run_charge(JinjaRun *run, uint64_t steps) {
    run->steps += steps;
    if (run->steps > JINJA_MAX_STEPS)
        run_fail(run, STATUS_INVALID, "the template takes more than %d steps", JINJA_MAX_STEPS);
}

void run_enter(JinjaRun *run) {
    run_charge(run, 1);
    run->depth++;
    if (run->depth > JINJA_MAX_DEPTH)
        run_fail(run, STATUS_INVALID, "the template or its data is nested more than %d deep",
                 JINJA_MAX_DEPTH);
}

void run_leave(JinjaRun *run) {
    run->depth--;
}
