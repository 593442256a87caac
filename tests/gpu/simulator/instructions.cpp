/* mma, ldmatrix and cp.async. The places of a fragment's elements follow the PTX ISA's formulas one by one,
 * and share nothing with the kernels' own account of them, which is by registers. */
#include <cuda_fp16.h>
#include <ptx_instructions.h>
#include <vector>

#include "tests/gpu/simulator/sim.h"

using namespace sim;

extern unsigned char shared_bytes[];

enum { LANES = 32, M = 16, N = 8, MOST_K = 32, INSTRUCTION_CAPABILITY = 80 };

/* The lanes' own arrays are all that these functions touch, so the sanitizers would only make them slow. */
#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))

static void check_capability() {
    if (settings().capability < INSTRUCTION_CAPABILITY)
        fail("a kernel used an instruction that needs compute capability 8.0");
}

static void check_shared(const void *address) {
    uintptr_t offset = (uintptr_t)address - (uintptr_t)shared_bytes;
    if (offset >= MAX_SHARED_BYTES || offset % 16 != 0)
        fail("ldmatrix and cp.async need 16 aligned bytes of shared memory");
}

/* A warp runs alone between the block's barriers. So the last of its lanes to arrive can do the work of all,
 * and each takes its share of the result before the last arrives again. */
static bool arrives_last() {
    static unsigned arrivals;
    return ++arrivals % LANES == 0;
}

struct Place {
    int row, column;
};

/* Each shape gives the place of element i of a lane's fragments of A and of B. */

struct BytesK16 {
    enum { K = 16, ELEMENT_BYTES = 1 };

    static Place in_a(int group, int thread, int i) {
        return {i < 4 ? group : group + 8, thread * 4 + (i & 3)};
    }

    static Place in_b(int group, int thread, int i) {
        return {thread * 4 + i, group};
    }
};

struct BytesK32 {
    enum { K = 32, ELEMENT_BYTES = 1 };

    static Place in_a(int group, int thread, int i) {
        bool upper = i < 4 || (i >= 8 && i < 12);
        return {upper ? group : group + 8, thread * 4 + (i & 3) + (i >= 8 ? 16 : 0)};
    }

    static Place in_b(int group, int thread, int i) {
        return {thread * 4 + (i & 3) + (i >= 4 ? 16 : 0), group};
    }
};

struct HalvesK16 {
    enum { K = 16, ELEMENT_BYTES = 2 };

    static Place in_a(int group, int thread, int i) {
        bool upper = i < 2 || (i >= 4 && i < 6);
        return {upper ? group : group + 8, thread * 2 + (i & 1) + (i >= 4 ? 8 : 0)};
    }

    static Place in_b(int group, int thread, int i) {
        return {thread * 2 + (i & 1) + (i >= 2 ? 8 : 0), group};
    }
};

static Place in_c(int group, int thread, int i) {
    return {i < 2 ? group : group + 8, thread * 2 + (i & 1)};
}

/* A register's elements run from its low bits to its high ones. */
template <class Shape> UNCHECKED static float element(const uint32_t *registers, int i) {
    if constexpr (Shape::ELEMENT_BYTES == 1)
        return (int8_t)(registers[i / 4] >> i % 4 * 8);
    else
        return float_from_half((uint16_t)(registers[i / 2] >> i % 2 * 16));
}

/* Products of bytes are exact in floats too, since they stay below 2^24. */
template <class Shape, class Sum>
UNCHECKED static void multiply_add(Sum *sums, const uint32_t *left, const uint32_t *right, int line) {
    typedef float Row __attribute__((vector_size(N * sizeof(float))));
    static float a[M][MOST_K];
    static Row b[MOST_K], product[M];
    int group = lane() >> 2;
    int thread = lane() % 4;
#pragma GCC unroll 16
    for (int i = 0; i < M * Shape::K / LANES; i++) {
        Place place = Shape::in_a(group, thread, i);
        a[place.row][place.column] = element<Shape>(left, i);
    }
#pragma GCC unroll 8
    for (int i = 0; i < N * Shape::K / LANES; i++) {
        Place place = Shape::in_b(group, thread, i);
        b[place.row][place.column] = element<Shape>(right, i);
    }
    if (arrives_last()) {
        check_capability();
        for (int row = 0; row < M; row++) {
            Row total = {};
            for (int k = 0; k < Shape::K; k++)
                total += a[row][k] * b[k];
            product[row] = total;
        }
    }
    warp_barrier(line);
    for (int i = 0; i < M * N / LANES; i++) {
        Place place = in_c(group, thread, i);
        sums[i] += (Sum)product[place.row][place.column];
    }
}

void mma_bytes_k16(uint32_t *sums, const uint32_t *left, const uint32_t *right, int line) {
    multiply_add<BytesK16>((int32_t *)sums, left, right, line);
}

void mma_bytes_k32(uint32_t *sums, const uint32_t *left, const uint32_t *right, int line) {
    multiply_add<BytesK32>((int32_t *)sums, left, right, line);
}

void mma_halves_k16(float *sums, const uint32_t *left, const uint32_t *right, int line) {
    multiply_add<HalvesK16>(sums, left, right, line);
}

/* Threads 0 to 7 give the rows of the first matrix, 8 to 15 those of the second, and so on. Each four
 * consecutive threads receive one row of each matrix, or one column if it is transposed. */
static void load_four(uint32_t *to, const uint4 *row, bool transposed, int line) {
    static const uint4 *addresses[LANES];
    static uint16_t matrices[4][8][8];
    check_shared(row);
    addresses[lane()] = row;
    if (arrives_last()) {
        check_capability();
        for (int i = 0; i < LANES; i++)
            memcpy(matrices[i / 8][i % 8], addresses[i], sizeof(uint4));
    }
    warp_barrier(line);
    int across = lane() / 4;
    int along = lane() % 4 * 2;
    for (int i = 0; i < 4; i++) {
        uint32_t low = transposed ? matrices[i][along][across] : matrices[i][across][along];
        uint32_t high = transposed ? matrices[i][along + 1][across] : matrices[i][across][along + 1];
        to[i] = low | high << 16;
    }
}

void load_matrices(uint32_t *to, const uint4 *row, int line) {
    load_four(to, row, false, line);
}

void load_matrices_transposed(uint32_t *to, const uint4 *row, int line) {
    load_four(to, row, true, line);
}

struct PendingCopy {
    uint4 *to;
    const uint4 *from;
};

static std::vector<PendingCopy> pending[MAX_BLOCK_THREADS];

/* A copy may land at any time until its own thread waits. So here the old bytes are lost at once, and the new
 * ones come only with that wait. */
void start_copy(uint4 *to, const uint4 *from) {
    check_capability();
    check_shared(to);
    memset(to, POISON, sizeof *to);
    pending[threadIdx.x].push_back({to, from});
}

void wait_for_copies() {
    for (const PendingCopy &copy : pending[threadIdx.x])
        *copy.to = __ldg(copy.from);
    pending[threadIdx.x].clear();
}

void sim::check_copies_have_landed() {
    if (!pending[threadIdx.x].empty())
        fail("a thread ended without waiting for its asynchronous copies");
}

/* The address is read, so that a prefetch beyond an allocation shows. */
void prefetch(const uint8_t *address) {
    (void)*(const volatile uint8_t *)address;
}
