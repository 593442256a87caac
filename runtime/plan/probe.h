/* Short measurements of this machine, with a model's own types and read sizes. */
#ifndef RUNTIME_PLAN_PROBE_H
#define RUNTIME_PLAN_PROBE_H

#include "runtime/forward/network.h"

/* All in multiply-adds a second. */
typedef struct {
    double grouped; /* the few dozen tokens that an expert gets in prefill */
    double prefill;
} TypeRates;

typedef struct {
    TypeRates types[TYPE_COUNT]; /* of those that the network uses */
    double attention, decode_attention;
    double decode; /* one token's products in their own types and sizes, streaming from RAM */
} KernelRates;

/* Takes about `room` bytes at most. */
Status probe_kernels(const Network *network, Device *device, uint64_t room, KernelRates *rates);
/* Reads experts at random, or for an hf: model that is not on this machine, a temporary file where it
 * would be downloaded to. The rate is 0 if there are no experts or there can be no such file. */
Status probe_disk(const char *name, const ExpertLayout *layout, ReadQueue *queue, double *bytes_per_second);

#endif
