/* The driver is looked up at run time, so that the programs start on a machine that has none. */
#include "kernels/cuda/driver.h"

#include <dlfcn.h>

bool cuda_find_driver(CudaDriver *driver) {
    /* It stays open, since the runtime keeps it loaded anyway. */
    void *library = dlopen("libcuda.so.1", RTLD_LAZY);
    if (!library)
        return false;
    *driver = (CudaDriver){.get_device = dlsym(library, "cuDeviceGet"),
                           .retain_primary_context = dlsym(library, "cuDevicePrimaryCtxRetain"),
                           .push_context = dlsym(library, "cuCtxPushCurrent_v2"),
                           .pop_context = dlsym(library, "cuCtxPopCurrent_v2")};
    return driver->get_device && driver->retain_primary_context && driver->push_context &&
           driver->pop_context;
}
