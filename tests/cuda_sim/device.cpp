/* The simulated card, and the settings that steer it. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/cuda_sim/sim.h"

static sim::Settings current;
static long calls_counted;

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
    calls_counted = 0;
    const char *failure = getenv("CUDA_SIM_FAIL");
    if (!failure || !*failure)
        return;
    const char *colon = strchr(failure, ':');
    current.failing_call.assign(failure, colon ? colon - failure : 0);
    if (current.failing_call != "allocate" && current.failing_call != "pin" &&
        current.failing_call != "launch")
        sim::fail("CUDA_SIM_FAIL is allocate:N, pin:N or launch:N, with an optional +");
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
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    read_settings();
    *count = current.devices;
    return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
    return device >= 0 && device < current.devices ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    /* Few enough processors that small inputs are split both more and less than once. */
    *properties = {"CUDA simulator", current.vram_bytes, current.capability / 10, current.capability % 10, 4};
    return cudaSetDevice(device);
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
    case cudaErrorLaunchFailure: return "unspecified launch failure";
    default: return "simulated error";
    }
}
