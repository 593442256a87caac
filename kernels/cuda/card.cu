/* Finds a card, and gets the context in which it is used. */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/cuda/state.cuh"

/* The oldest architecture that meson.build compiles for is sm_75. */
enum { LEAST_CAPABILITY = 75 };

static Status read_properties(uint32_t number, cudaDeviceProp *card, int *driver_version) {
    int count = 0;
    int driver = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    /* With no driver at all, the error's own text blames the driver's version. */
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return FAIL(STATUS_NOT_FOUND, "no GPU was found: no NVIDIA driver is installed");
    if (error == cudaErrorInsufficientDriver)
        return FAIL(
            STATUS_NOT_FOUND,
            "no GPU was found: the NVIDIA driver supports CUDA %d.%d, and this build needs %d; update it",
            driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (error == cudaSuccess && number >= (uint32_t)count)
        return FAIL(STATUS_NOT_FOUND, "no GPU was found with the number %u: there are %d, counted from 0",
                    number, count);
    if (error == cudaSuccess)
        error = cudaGetDeviceProperties(card, (int)number);
    if (error != cudaSuccess)
        return FAIL(STATUS_NOT_FOUND, "no GPU was found: %s", cudaGetErrorString(error));
    *driver_version = driver;
    if (card->major * 10 + card->minor < LEAST_CAPABILITY)
        return FAIL(STATUS_NOT_FOUND,
                    "no GPU was found that is new enough: the %s has compute capability %d.%d, below %d.%d",
                    card->name, card->major, card->minor, LEAST_CAPABILITY / 10, LEAST_CAPABILITY % 10);
    return STATUS_OK;
}

static Status find_driver(CudaDriver *driver) {
    if (!cuda_find_driver(driver))
        return FAIL(STATUS_NOT_FOUND, "no GPU was found: the NVIDIA driver's libcuda.so.1 cannot be used");
    return STATUS_OK;
}

/* CUDA tells only the version of its interface. The driver's own is in the real name of its library. */
static void describe_driver(GpuCard *card, int version) {
    Dl_info library;
    char path[PATH_MAX];
    bool found = dladdr(card->driver_code, &library) && realpath(library.dli_fname, path);
    snprintf(card->driver, sizeof card->driver, "CUDA %d.%d, %.64s", version / 1000, version % 1000 / 10,
             found ? basename(path) : "libcuda.so.1");
}

Status gpu_find(uint32_t number, GpuCard *card) {
    cudaDeviceProp properties;
    CudaDriver driver;
    int version = 0;
    TRY(read_properties(number, &properties, &version));
    TRY(find_driver(&driver));
    *card = {};
    card->number = number;
    snprintf(card->model, sizeof card->model, "%s", properties.name);
    memcpy(card->uuid, &properties.uuid, sizeof card->uuid);
    card->capability = properties.major * 10 + properties.minor;
    card->processors = properties.multiProcessorCount;
    card->total_bytes = properties.totalGlobalMem;
    card->unified = properties.integrated;
    card->driver_code = (const void *)driver.get_device;
    describe_driver(card, version);
    return STATUS_OK;
}

/* The context is never released: like the runtime's own hold on it, this one lasts until the process ends. */
Status cuda_attach(Cuda *cuda) {
    TRY(find_driver(&cuda->driver));
    int device;
    int error = cuda->driver.get_device(&device, (int)cuda->gpu.card.number);
    if (error == 0)
        error = cuda->driver.retain_primary_context(&cuda->context, device);
    cuda_check(cuda, (cudaError_t)error, "creating its context");
    return cuda_status(cuda);
}
