/* Every few hundred tokens, repeats on the CPU one expert that the GPU has just run for one token.
 *
 * The self-test cannot see a race between a copy and a kernel, or memory that fails once the card is hot. The
 * CPU reads its weights from the disk again, so a slot that holds the wrong bytes shows too. */
#ifndef RUNTIME_MOE_SPOT_CHECK_H
#define RUNTIME_MOE_SPOT_CHECK_H

#include "runtime/moe/expert_batch.h"

enum { SPOT_CHECK_TOKENS = 256 }; /* between two checks */

struct SpotCheck {
    Region memory;
    size_t expert_bytes;
    uint32_t max_columns;
    uint32_t tokens_to_wait;
    uint32_t experts_to_skip; /* once no tokens are left, so that every layer gets its turn */
    uint64_t random_state;
    uint64_t passed;
};

size_t spot_check_bytes(const Network *network, const ExpertLayout *layout, const Device *cpu);
/* The first pass is checked, so that short replies get a check too. */
Status spot_check_create(const Network *network, const ExpertLayout *layout, const Device *cpu,
                         SpotCheck **out);
void spot_check_destroy(SpotCheck *check);

/* Call it before each pass. */
void spot_check_count_tokens(SpotCheck *check, uint32_t tokens);
/* Returns whether the next expert that the GPU is given should be checked. */
bool spot_check_wants_next(SpotCheck *check);
/* Makes the check, once the GPU's worker has run all the layer's experts. */
Status spot_check_run(SpotCheck *check, Pass *pass, const ExpertWorker *worker, uint16_t expert);

#endif
