/* Counts the calling thread's failed allocations. Code that probes, such as by rendering a template to see
 * whether it fails, uses the count to tell a real failure from a lack of memory. Every error that begins "out
 * of memory" counts. So does every failed allocation in jansson, which reports some as bad syntax, and after
 * others goes on with a character left out. */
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
