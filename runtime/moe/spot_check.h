/* Every few hundred tokens, repeats on the CPU one expert that the GPU has just run for one token.
 *
 * The self-test cannot see a race between a copy and a kernel, or memory that fails once the card is hot. The
 * CPU reads its weights from the disk again, so a slot that holds the wrong bytes shows too. */
#ifndef RUNTIME_MOE_SPOT_CHECK_H
#define RUNTIME_MOE_SPOT_CHECK_H

#include "runtime/moe/expert_run.h"

enum { SPOT_CHECK_TOKENS = 256 }; /* between two checks */

struct SpotCheck {
    Region memory;
    size_t expert_bytes;
    uint32_t max_columns;
    uint32_t tokens_to_wait;
    uint32_t experts_to_skip; /* once no tokens are left, so that every layer gets its turn */
    bool chosen;              /* in the running layer */
    uint16_t expert;
    uint64_t random_state;
    uint64_t passed;
};

size_t spot_check_bytes(const Network *network, const ExpertLayout *layout, const Device *cpu);
/* The first pass is checked, so that short replies get a check too. */
Status spot_check_create(const Network *network, const ExpertLayout *layout, const Device *cpu,
                         SpotCheck **out);
void spot_check_destroy(SpotCheck *check);

void spot_check_begin_pass(SpotCheck *check, uint32_t tokens);
/* Tells it of an expert that the GPU has been given. */
void spot_check_offer(SpotCheck *check, uint16_t expert);
/* Makes the check, if an expert of this layer was chosen. Call it once all of them have been run. */
Status spot_check_run(SpotCheck *check, const Experts *experts, Pass *pass, Buffer input,
                      const ExpertBatch *batch);

#endif
