/* Reads the experts that a run with a given routing would, and computes nothing. The time that this takes is
 * the disk's limit on the run's speed. */
#ifndef BENCH_READ_REPLAY_H
#define BENCH_READ_REPLAY_H

#include "runtime/programs/common/engine_flags.h"

typedef struct {
    offload_model *model;
    offload_model_info info;
    uint16_t *chunk; /* prompt tokens' routes that have yet to be read */
    uint32_t chunk_tokens;
} ReadReplay;

/* These return an exit status. */
int read_replay_open(const EngineFlags *engine, ReadReplay *replay);
/* Adds one token, whose routes are MoE layers x top-k. Prompt tokens wait until they fill a chunk. */
int read_replay_add(ReadReplay *replay, offload_phase phase, const uint16_t *routes);
/* Reads what is still waiting, and gives the statistics of each phase. */
int read_replay_finish(ReadReplay *replay, offload_stats stats[2]);
void read_replay_close(ReadReplay *replay);

#endif
