/* A modelled machine. The real planner, caches and launch code run on it, but no kernel runs and no weight is
 * read: each call only moves clocks. docs/internals/kernels.md gives the rules. */
#ifndef TESTS_GPU_MODEL_MACHINE_H
#define TESTS_GPU_MODEL_MACHINE_H

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/device.h"

/* Rates are in bytes or operations a second, and the rest in seconds. */
typedef struct {
    double vram_rate, bus_rate, cpu_rate, disk_rate;
    double gemm_rate, int8_gemm_rate, attention_rate;
    double launch, shortest_kernel, start_latency, wake;
    double other_work; /* for each pass, such as sampling */
} MachineConstants;

typedef struct {
    uint64_t kernels, host_syncs, encoded_rows;
    uint64_t graph_calls; /* that add a node, update one, or build or launch a graph */
    double kernel_seconds, bus_seconds, disk_seconds, cpu_seconds; /* for which each part was busy */
} MachineCounters;

typedef struct {
    MachineConstants constants;
    MachineCounters counters;
    double now; /* the host's clock */
} ModelledMachine;

extern ModelledMachine modelled;

/* Reserves addresses without memory behind them. The start is aligned to `alignment`. */
void *reserve_addresses(size_t bytes, size_t alignment);

/* The routers' choices come from a trace, which starts again when it ends. */
Status routes_load(const char *path);
/* Moves on to the trace's next `rows` tokens. */
void routes_begin_pass(uint32_t rows);
/* Notes that a router has been asked to fill a ranking. */
void routes_expect(Buffer ranking, const Router *router);
/* Writes into a download of `from` the rankings that were expected there. */
void routes_deliver(float *to, Buffer from);

#ifdef __cplusplus
}
#endif

#endif
