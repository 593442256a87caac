/* Stands in for the CUDA runtime, as far as kernels/cuda/ uses it. docs/internals/testing.md says what it
 * checks.
 */
#ifndef CUDA_SIM_RUNTIME_H
#define CUDA_SIM_RUNTIME_H

#include <functional>
#include <memory>
#include <tuple>

#include "tests/gpu/simulator/builtins.h"

enum cudaError_t {
    cudaSuccess = 0,
    cudaErrorInvalidValue = 1,
    cudaErrorMemoryAllocation = 2,
    cudaErrorInvalidConfiguration = 9,
    cudaErrorInsufficientDriver = 35,
    cudaErrorNoDevice = 100,
    cudaErrorInvalidDevice = 101,
    cudaErrorNotReady = 600,
    cudaErrorIllegalAddress = 700,
    cudaErrorHostMemoryAlreadyRegistered = 712,
    cudaErrorLaunchFailure = 719,
    cudaErrorNotSupported = 801,
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice = 1, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
enum cudaMemoryType { cudaMemoryTypeUnregistered, cudaMemoryTypeHost, cudaMemoryTypeDevice };
enum { cudaStreamNonBlocking = 1, cudaHostAllocMapped = 2, cudaHostRegisterDefault = 0 };
enum { cudaEventDefault = 0, cudaEventDisableTiming = 2 };

typedef struct SimStream *cudaStream_t;
typedef struct SimEvent *cudaEvent_t;
typedef struct SimGraph *cudaGraph_t;
typedef struct SimGraphNode *cudaGraphNode_t;
typedef struct SimExecutableGraph *cudaGraphExec_t;

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
    /* The function that fills this in has the kernel among its template arguments, and so in its name. */
    const char *launcher = __builtin_FUNCTION();
    bool in_graph = false;
};

struct cudaKernelNodeParams {
    void *func;
    dim3 gridDim, blockDim;
    unsigned sharedMemBytes;
    void **kernelParams, **extra;
};

struct cudaFuncAttributes {};

struct cudaDeviceProp {
    char name[256];
    size_t totalGlobalMem;
    int major, minor, multiProcessorCount, integrated;
    char uuid[16];
};

struct cudaPointerAttributes {
    cudaMemoryType type;
};

#define CUDART_VERSION 13000

cudaError_t cudaDriverGetVersion(int *version);
cudaError_t cudaGetDeviceCount(int *count);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *kernel);
cudaError_t cudaGetLastError();
const char *cudaGetErrorString(cudaError_t error);

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes);
cudaError_t cudaMalloc(void **memory, size_t bytes);
cudaError_t cudaFree(void *memory);
cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags);
cudaError_t cudaFreeHost(void *memory);
cudaError_t cudaHostGetDevicePointer(void **mapped, void *memory, unsigned flags);
cudaError_t cudaHostRegister(void *start, size_t bytes, unsigned flags);
cudaError_t cudaHostUnregister(void *start);
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer);
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t stream);

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamQuery(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t first, cudaEvent_t last);

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream);
cudaError_t cudaGraphCreate(cudaGraph_t *graph, unsigned flags);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t *node, cudaGraph_t graph,
                                   const cudaGraphNode_t *dependencies, size_t dependency_count,
                                   const cudaKernelNodeParams *parameters);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags);
cudaError_t cudaGraphExecKernelNodeSetParams(cudaGraphExec_t executable, cudaGraphNode_t node,
                                             const cudaKernelNodeParams *parameters);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable);
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream);

namespace sim {
cudaError_t launch(const cudaLaunchConfig_t &config, const void *kernel, const void *first_argument,
                   std::function<void()> thread);

/* A kernel with copies of its arguments. */
struct BoundKernel {
    std::function<void()> thread;
    const void *first_argument; /* lasts as long as `thread` or a copy of it */
};

void register_kernel(const void *kernel, const char *name, BoundKernel (*bind)(void **arguments));

template <class... Parameters, size_t... INDICES>
BoundKernel bind_each(void (*kernel)(Parameters...), void **arguments, std::index_sequence<INDICES...>) {
    auto copies = std::make_shared<std::tuple<Parameters...>>(*(Parameters *)arguments[INDICES]...);
    return {[kernel, copies] { std::apply(kernel, *copies); }, &std::get<0>(*copies)};
}

template <class... Parameters> BoundKernel bind_kernel(void (*kernel)(Parameters...), void **arguments) {
    return bind_each(kernel, arguments, std::index_sequence_for<Parameters...>());
}

/* Graphs name a kernel by its address alone. The real runtime has its parameters from nvcc. */
template <auto KERNEL> const void *kernel_address() {
    cudaLaunchConfig_t named = {};
    register_kernel((const void *)KERNEL, named.launcher,
                    [](void **arguments) { return bind_kernel(KERNEL, arguments); });
    return (const void *)KERNEL;
}
} // namespace sim

#define KERNEL_ADDRESS(kernel) sim::kernel_address<kernel>()

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                               Arguments &&...arguments) {
    static_assert((sizeof(Parameters) + ...) <= 4096, "a kernel's parameters take 4 KiB at most");
    std::tuple<Parameters...> copies(arguments...);
    return sim::launch(*config, (const void *)kernel, &std::get<0>(copies),
                       [kernel, copies] { std::apply(kernel, copies); });
}

#endif
