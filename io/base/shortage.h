/* Counts the calling thread's failed allocations, for code that tries things out and takes a failure for
 * a no. Every error that begins "out of memory" counts, and every allocation of jansson's that fails:
 * jansson reports some as bad syntax, and after others goes on with a character left out. */
#ifndef IO_BASE_SHORTAGE_H
#define IO_BASE_SHORTAGE_H

#include <stdint.h>

#include "io/base/error.h"

void shortage_note(void);
uint64_t shortage_count(void);
/* Returns `status`, or STATUS_NO_MEMORY if an allocation has failed since the count was `earlier`, because
 * no result can be trusted then. */
Status unless_short_of_memory(uint64_t earlier, Status status);

#endif
