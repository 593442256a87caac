/* The members of a request that steer the sampler, which mean the same in every API. */
#ifndef RUNTIME_PROGRAMS_SERVE_API_REQUEST_SAMPLING_H
#define RUNTIME_PROGRAMS_SERVE_API_REQUEST_SAMPLING_H

#include "runtime/programs/serve/api/request.h"

void request_read_sampling(Request *request);
/* Refuses what other servers implement and would change the answer, unless it has the value that does
 * nothing. */
void request_refuse_unsupported(Request *request);

#endif
