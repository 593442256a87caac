#include "io/mirrors.h"

#include <math.h>

#include "io/base/basics.h"
#include "io/base/report.h"

enum { TRIES_EACH = 2 };

/* A speed is measured over about this many of the latest bytes. */
#define MEMORY_BYTES (32.0 * MIB)
/* A copy that has been passed over for this long gets a read, in case it has become faster. */
#define STALE_SECONDS 1.0

static double seconds_to_deliver(const Copy *copy, uint64_t bytes, double now) {
    if (copy->bytes_in_flight == 0 && now - copy->last_event > STALE_SECONDS)
        return 0;
    /* Until a first read ends, any speed will do that is the same for all. */
    double seconds_per_byte = copy->recent_bytes > 0 ? copy->recent_seconds / copy->recent_bytes : 1e-9;
    return (double)(copy->bytes_in_flight + bytes) * seconds_per_byte;
}

Attempt copies_choose(const Copies *copies, uint64_t bytes) {
    uint8_t best = 0;
    double now = copies->count > 1 ? clock_seconds() : 0;
    for (uint32_t i = 1; i < copies->count; i++) {
        const Copy *copy = &copies->each[i], *rival = &copies->each[best];
        if (copy->failures != rival->failures
                ? copy->failures < rival->failures
                : seconds_to_deliver(copy, bytes, now) < seconds_to_deliver(rival, bytes, now))
            best = (uint8_t)i;
    }
    return (Attempt){.copy = best};
}

bool copies_try_again(Copies *copies, Attempt *attempt) {
    bool is_news = copies->each[attempt->copy].failures++ == 0;
    if (++attempt->failures >= TRIES_EACH * copies->count)
        return false;
    attempt->copy = (uint8_t)((attempt->copy + 1) % copies->count);
    copies->rereads++;
    if (is_news && copies->count == 1)
        report_note("%s; reading them again", error_message());
    else if (is_news)
        report_note("%s; carrying on from %s", error_message(), copies->each[attempt->copy].file->path);
    return true;
}

Status copies_give_up(const Copies *copies, Status status) {
    return FAIL(status, "%s; %s failed too; check the disk, and copy or make the pack again", error_message(),
                copies->count > 1 ? "every other copy" : "a second read");
}

static void pass_time(Copy *copy, double now) {
    if (copy->bytes_in_flight > 0)
        copy->recent_seconds += now - copy->last_event;
    copy->last_event = now;
}

void copy_read_started(Copy *copy, uint64_t bytes, double now) {
    /* What was measured long ago must not outweigh the read that is to correct it. */
    if (copy->bytes_in_flight == 0 && now - copy->last_event > STALE_SECONDS) {
        copy->recent_bytes /= 4;
        copy->recent_seconds /= 4;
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
