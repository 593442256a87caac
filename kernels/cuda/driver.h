/* The few functions of CUDA's driver API that are used beside its runtime API.
 *
 * The runtime works in the calling thread's current context. cudaSetDevice would replace the caller's, and
 * setting it back would create a context, with hundreds of MiB, on a card that nobody uses. The driver can
 * push a context and pop it instead. */
#ifndef KERNELS_CUDA_DRIVER_H
#define KERNELS_CUDA_DRIVER_H

#include <stdbool.h>

/* Each returns 0, or an error with the number that the runtime gives the same error. */
typedef struct {
    int (*get_device)(int *device, int number);
    int (*retain_primary_context)(void **context, int device);
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
} CudaDriver;

/* False if no driver is installed. */
bool cuda_find_driver(CudaDriver *driver);

#endif
