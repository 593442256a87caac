/* Short measurements of this machine, with a model's own types and read sizes. */
#ifndef RUNTIME_PLAN_PROBE_H
#define RUNTIME_PLAN_PROBE_H

#include "runtime/forward/network.h"

/* Every rate in this file is in multiply-adds a second. */
typedef struct {
    double grouped; /* for the few dozen tokens that an expert gets in prefill */
    double prefill; /* for the hundreds that a dense matrix gets */
} TypeRates;

typedef struct {
    TypeRates types[TYPE_COUNT]; /* only for the types that the network uses */
    double attention;
} KernelRates;

/* Times the CPU's kernels for a prompt, on made-up weights. */
Status probe_prefill(const Network *network, Device *device, KernelRates *rates);
/* Times one token's products in their own types and sizes, streaming from at most about `room` bytes of RAM.
 */
Status probe_decoding(const Network *network, Device *device, uint64_t room, double *rate);
/* Reads experts at random, or for an hf: model that is not on this machine, a temporary file where it
 * would be downloaded to. The rate is 0 if there are no experts or there can be no such file. */
Status probe_disk(const char *name, const ExpertLayout *layout, ReadQueue *queue, double *bytes_per_second);

#endif
