#include "tests/gpu/kernels/suites.h"

int main(int argc, char **argv) {
    return run_suites(fault_suite, argc, argv);
}
