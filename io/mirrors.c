/* Chooses which copy of a file serves each read, from the copies' measured speeds and their failures. */
#include "io/mirrors.h"

#include <math.h>

#include "io/base/basics.h"
#include "io/base/report.h"

/* A read is given up once every copy has failed it this often. */
enum { TRIES_EACH = 2 };

/* A speed is measured over about this many of the latest bytes. */
#define MEMORY_BYTES (32.0 * MIB)
/* A copy that has been passed over for this long gets a read, in case it has become faster. */
#define STALE_SECONDS 1.0
/* The measurements of such a copy are divided by this, so that they do not outweigh the new read. */
#define STALE_DISCOUNT 4

static bool is_stale(const Copy *copy, double now) {
    return copy->bytes_in_flight == 0 && now - copy->last_event > STALE_SECONDS;
}

/* Estimates how long the copy would take for this read, after those that it already has. */
static double seconds_to_deliver(const Copy *copy, uint64_t bytes, double now) {
    if (is_stale(copy, now))
        return 0;
    /* Until a first read ends, any speed will do that is the same for all. */
    double seconds_per_byte = copy->recent_bytes > 0 ? copy->recent_seconds / copy->recent_bytes : 1e-9;
    return (double)(copy->bytes_in_flight + bytes) * seconds_per_byte;
}

/* The copy with fewer failures is better, and among equals the faster one. */
static bool is_better(const Copy *copy, const Copy *other, uint64_t bytes, double now) {
    if (copy->failures != other->failures)
        return copy->failures < other->failures;
    return seconds_to_deliver(copy, bytes, now) < seconds_to_deliver(other, bytes, now);
}

Attempt copies_choose(const Copies *copies, uint64_t bytes) {
    uint8_t best = 0;
    double now = copies->count > 1 ? clock_seconds() : 0;
    for (uint32_t i = 1; i < copies->count; i++)
        if (is_better(&copies->each[i], &copies->each[best], bytes, now))
            best = (uint8_t)i;
    return (Attempt){.copy = best};
}

bool copies_try_again(Copies *copies, Attempt *attempt) {
    Copy *failed = &copies->each[attempt->copy];
    bool first_failure = failed->failures == 0;
    failed->failures++;
    attempt->failures++;
    if (attempt->failures >= TRIES_EACH * copies->count)
        return false;
    attempt->copy = (uint8_t)((attempt->copy + 1) % copies->count);
    copies->rereads++;
    if (first_failure && copies->count == 1)
        report_note("%s; reading them again", error_message());
    else if (first_failure)
        report_note("%s; carrying on from %s", error_message(), copies->each[attempt->copy].file->path);
    return true;
}

Status copies_give_up(const Copies *copies, Status status) {
    return FAIL(status, "%s; %s failed too; check the disk, and copy or make the pack again", error_message(),
                copies->count > 1 ? "every other copy" : "a second read");
}

/* Adds the time since the copy's last event to its busy time, if it had a read in flight. */
static void pass_time(Copy *copy, double now) {
    if (copy->bytes_in_flight > 0)
        copy->recent_seconds += now - copy->last_event;
    copy->last_event = now;
}

void copy_read_started(Copy *copy, uint64_t bytes, double now) {
    if (is_stale(copy, now)) {
        copy->recent_bytes /= STALE_DISCOUNT;
        copy->recent_seconds /= STALE_DISCOUNT;
    }
    pass_time(copy, now);
    copy->bytes_in_flight += bytes;
}

void copy_read_ended(Copy *copy, uint64_t bytes, double now) {
    pass_time(copy, now);
    double fading = exp(-(double)bytes / MEMORY_BYTES);
    copy->recent_bytes = (copy->recent_bytes + (double)bytes) * fading;
    copy->recent_seconds *= fading;
    copy->bytes_in_flight -= bytes;
    copy->bytes_read += bytes;
}
