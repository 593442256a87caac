/* Chooses which tokens the GPU decodes from a recording. That spares it a wait for the host in every layer,
 * but leaves all the experts that are not in VRAM to the CPU, with no help from the bus. */
#ifndef RUNTIME_RECORDED_TOKENS_H
#define RUNTIME_RECORDED_TOKENS_H

#include "runtime/model.h"

bool recorded_tokens_choose(const offload_model *model, const PassRequest *request);
void recorded_tokens_learn(offload_model *model, bool lost);

#endif
