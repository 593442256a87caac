/* Identical files on different disks: which one a read should go to, and where it goes after a failure. */
#ifndef IO_MIRRORS_H
#define IO_MIRRORS_H

#include "io/file.h"

enum { MAX_COPIES = 8 };

typedef struct {
    File *file;
    uint32_t failures;
    uint64_t bytes_read, bytes_in_flight;
    double last_event;                   /* when a read last started or ended */
    double recent_bytes, recent_seconds; /* their ratio is the speed while busy; both fade */
} Copy;

typedef struct {
    Copy each[MAX_COPIES];
    uint32_t count;
    uint32_t unusable; /* copies that were named but could not be opened */
    uint64_t rereads;
} Copies;

/* The copy that a read is trying, and how often that read has failed so far. */
typedef struct {
    uint8_t copy, failures;
} Attempt;

/* Chooses, among the copies that have failed least, the one that would deliver these bytes soonest. */
Attempt copies_choose(const Copies *copies, uint64_t bytes);
/* Call it with the failure's message set, which becomes a note the first time that a copy fails. Moves on
 * to the next copy; false once each has had two tries. */
bool copies_try_again(Copies *copies, Attempt *attempt);
/* Adds what was tried, and the remedy, to the last failure's message. */
Status copies_give_up(const Copies *copies, Status status);

void copy_read_started(Copy *copy, uint64_t bytes, double now);
void copy_read_ended(Copy *copy, uint64_t bytes, double now);

#endif
