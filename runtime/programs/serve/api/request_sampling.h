/* The members of a request that steer the sampler, which mean the same in every API. */
#ifndef RUNTIME_PROGRAMS_SERVE_API_REQUEST_SAMPLING_H
#define RUNTIME_PROGRAMS_SERVE_API_REQUEST_SAMPLING_H

#include "runtime/programs/serve/api/request.h"

void request_read_sampling(Request *request);
/* Returns the settings for one of the request's choices. Each choice of a prompt has the next seed, so a
 * prompt gets the same choices alone as in a list. */
offload_sampling request_choice_sampling(const Request *request, uint32_t choice);
/* Returns the settings under llama.cpp's names, without the seed. A `max_tokens` of INT32_MAX is no limit. */
json_t *sampling_settings(const offload_sampling *sampling, uint32_t max_tokens);
/* Refuses what other servers implement and would change the answer, unless it has the value that does
 * nothing. */
void request_refuse_unsupported(Request *request);

#endif
