/* The simulated card, and the settings that steer it. */
#include <stdio.h>
#include <stdlib.h>
#include <vector>

#include "kernels/cuda/c_headers.h"
#include "tests/gpu/simulator/sim.h"

static sim::Settings current;
static long calls_counted;
static SimCounters counters;
static bool faulted;
/* A context is its device's number plus one. */
static thread_local std::vector<intptr_t> context_stack;

void sim::fail(const char *why) {
    fprintf(stderr, "CUDA simulator: %s\n", why);
    abort();
}

static double number_from(const char *variable, double otherwise) {
    const char *text = getenv(variable);
    return text && *text ? atof(text) : otherwise;
}

static void read_settings() {
    current = {};
    current.reversed = number_from("CUDA_SIM_ORDER", 0) != 0;
    current.skip_waits = number_from("CUDA_SIM_SKIP_WAITS", 0) != 0;
    current.vram_bytes = number_from("CUDA_SIM_VRAM", 1 << 30);
    current.link_rate = number_from("CUDA_SIM_LINK_RATE", 12e9);
    current.devices = (int)number_from("CUDA_SIM_DEVICES", 1);
    current.capability = (int)number_from("CUDA_SIM_CAPABILITY", 86);
    /* These are few enough that small inputs are split both more and less than once. */
    current.processors = (int)number_from("CUDA_SIM_PROCESSORS", 4);
    current.driver = (int)number_from("CUDA_SIM_DRIVER", CUDART_VERSION);
    current.unified = number_from("CUDA_SIM_UNIFIED", 0) != 0;
    current.pin_limit = number_from("CUDA_SIM_PIN_LIMIT", 1e15);
    if (const char *kernel = getenv("CUDA_SIM_KERNEL"))
        current.failing_kernel = kernel;
    calls_counted = 0;
    const char *failure = getenv("CUDA_SIM_FAIL");
    if (!failure || !*failure)
        return;
    const char *colon = strchr(failure, ':');
    current.failing_call.assign(failure, colon ? colon - failure : 0);
    bool known = false;
    for (const char *kind :
         {"allocate", "pin", "launch", "fault", "wrong", "nan", "crash", "copy", "graph", "update"})
        known |= current.failing_call == kind;
    if (!known)
        sim::fail("CUDA_SIM_FAIL is a kind of failure, a colon, a number and an optional +");
    current.failing_number = atol(colon + 1);
    current.fails_from_then_on = strchr(colon, '+');
}

const sim::Settings &sim::settings() {
    return current;
}

bool sim::injected_failure(const char *call) {
    if (current.failing_call != call)
        return false;
    calls_counted++;
    return current.fails_from_then_on ? calls_counted >= current.failing_number
                                      : calls_counted == current.failing_number;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = current.driver;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    read_settings();
    sim::forget_kernels();
    uint64_t pinned_bytes = counters.pinned_bytes;
    counters = {};
    counters.pinned_bytes = pinned_bytes;
    faulted = false;
    *count = current.devices;
    return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

SimCounters *sim_counters() {
    return &counters;
}

int sim_current_device() {
    return context_stack.empty() ? -1 : (int)context_stack.back() - 1;
}

cudaError_t sim::context_status() {
    if (context_stack.empty())
        fail("a call was made with no current context, so the runtime would create one on GPU 0");
    return faulted ? cudaErrorIllegalAddress : cudaSuccess;
}

void sim::fault_context() {
    faulted = true;
}

static cudaError_t check_device(int device) {
    return device >= 0 && device < current.devices ? cudaSuccess : cudaErrorInvalidDevice;
}

bool cuda_find_driver(CudaDriver *driver) {
    driver->get_device = [](int *device, int number) -> int {
        *device = number;
        return check_device(number);
    };
    driver->retain_primary_context = [](void **context, int device) {
        counters.contexts |= 1u << device;
        *context = (void *)(intptr_t)(device + 1);
        return 0;
    };
    driver->push_context = [](void *context) {
        context_stack.push_back((intptr_t)context);
        return 0;
    };
    driver->pop_context = [](void **context) {
        *context = (void *)context_stack.back();
        context_stack.pop_back();
        return 0;
    };
    return true;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    *properties = {};
    strcpy(properties->name, "CUDA simulator");
    properties->totalGlobalMem = current.vram_bytes;
    properties->major = current.capability / 10;
    properties->minor = current.capability % 10;
    properties->multiProcessorCount = current.processors;
    properties->integrated = current.unified;
    properties->uuid[0] = (char)device;
    return check_device(device);
}

cudaError_t cudaGetLastError() {
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorHostMemoryAlreadyRegistered: return "part of the memory range is already mapped";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorLaunchFailure: return "unspecified launch failure";
    case cudaErrorNotSupported: return "operation not supported";
    default: return "simulated error";
    }
}
