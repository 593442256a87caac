/* Runs forward passes. It is the one place where a pass begins and ends, for the expert cache too. */
#ifndef RUNTIME_FORWARD_EXECUTOR_H
#define RUNTIME_FORWARD_EXECUTOR_H

#include "runtime/forward/pass.h"

/* Sets a pass up, and takes its scratch from the arenas. Reserve the sequences' pages after this: a pass that
 * is shorter than the last gives slabs back, which spares those pages an eviction. */
void executor_prepare(Pass *pass, const PassResources *resources, const PassRequest *request);
/* Runs the network over the pass, and waits for the devices. After a failure or a cancel, every sequence's
 * states are as they were. */
Status executor_run(Pass *pass);

/* Has the cache serve given routes as it would a real pass, and computes nothing. It is for measuring the
 * disk alone. `routes` are rows x MoE layers x top-k. */
Status executor_replay_reads(Pass *pass, const uint16_t *routes);

#endif
