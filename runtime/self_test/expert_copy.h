/* Checks an expert's way from the disk through pinned RAM to VRAM, and back. */
#ifndef RUNTIME_SELF_TEST_EXPERT_COPY_H
#define RUNTIME_SELF_TEST_EXPERT_COPY_H

#include "cache/layout.h"
#include "io/queue/queue.h"
#include "kernels/self_test/harness.h"

/* The name of this check, among those of kernels. */
#define EXPERT_COPY_NAME "the copying of experts"

/* Reads the model's first expert, copies it to VRAM and back, and compares. With no layout and no queue,
 * random bytes stand for the expert. As with harness_compare, a difference is not a failure. */
Status check_expert_copy(Gpu *gpu, const ExpertLayout *layout, ReadQueue *queue, Difference *difference);

#endif
