/* The CPU's part of kernels/sparse.h. */
#ifndef KERNELS_CPU_SPARSE_H
#define KERNELS_CPU_SPARSE_H

#include "kernels/sparse.h"

extern const SparseOps cpu_sparse_ops;

void cpu_choose(Device *device, Buffer chosen, const KeyScoring *scoring);
void cpu_attend_sparsely(Device *device, Buffer out, Buffer queries, const SparseSpan *span);

#endif
