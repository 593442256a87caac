/* The PTX instructions that CUDA C++ does not offer, one to a function. They need compute capability 8.0.
 *
 * `mma` adds the product of a left matrix (16 x k) and a right matrix (k x 8) to 16 x 8 sums. All three are
 * spread over a warp's registers, and unlike wmma it says how. A register holds four consecutive bytes along
 * k. With g = lane / 4 and t = lane % 4:
 *
 *     left[i]    row g + 8 * (i % 2)    bytes from 16 * (i / 2) + 4 * t on
 *     right[i]   column g               bytes from 16 * i + 4 * t on
 *     sums[i]    row g + 8 * (i / 2)    column 2 * t + i % 2
 *
 * The source is the PTX ISA, "Matrix Fragments for mma.m16n8k16" and "for mma.m16n8k32". Every lane of a warp
 * must reach the same `mma` or `ldmatrix`. */
#ifndef KERNELS_CUDA_MMA_INSTRUCTIONS_CUH
#define KERNELS_CUDA_MMA_INSTRUCTIONS_CUH

#include "kernels/cuda/threads.cuh"

enum : uint32_t { MMA_ROWS = 16, MMA_COLUMNS = 8 };

/* For older cards the kernels that use these instructions are empty, and are never chosen. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define COMPILES_MMA false
#else
#define COMPILES_MMA true
#endif

#ifdef __CUDACC__

INLINE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

INLINE void mma_bytes_k16(uint32_t *sums, const uint32_t *left, const uint32_t *right) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(right[0]));
}

INLINE void mma_bytes_k32(uint32_t *sums, const uint32_t *left, const uint32_t *right) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}

INLINE void mma_halves_k16(float *sums, const uint32_t *left, const uint32_t *right) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}

/* Loads four matrices of 8 x 8 halves from shared memory. Each lane names row lane % 8 of matrix lane / 8. In
 * to[i] it receives columns 2t and 2t + 1 of row g of matrix i. */
INLINE void load_matrices(uint32_t *to, const uint4 *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* The same, but a lane receives rows 2t and 2t + 1 of column g. */
INLINE void load_matrices_transposed(uint32_t *to, const uint4 *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* Starts a copy from VRAM to shared memory. It lands at any time before this thread's wait_for_copies
 * returns, and other threads need a barrier after that. */
INLINE void start_copy(uint4 *to, const uint4 *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from))
                 : "memory");
}

INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_all;" : : : "memory");
}

/* Has the second-level cache fetch an address in VRAM. */
INLINE void prefetch(const uint8_t *address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(address)));
}

#else
/* The simulator has these functions too. */
#include <ptx_instructions.h>
#endif

/* The row and the column of a lane's sums[i]. */

INLINE uint32_t sum_row(uint32_t i) {
    return lane_index() / 4 + 8 * (i / 2);
}

INLINE uint32_t sum_column(uint32_t i) {
    return lane_index() % 4 * 2 + i % 2;
}

/* Says which 16 bytes of a tile of 16 rows of 32 bytes a lane names to load_matrices. */
struct TilePiece {
    uint32_t row, half;
};

/* This order loads a left matrix. Transposed, it loads two right matrices whose k runs down the rows. */
INLINE TilePiece piece_by_rows() {
    return {lane_index() % 16, lane_index() / 16};
}

/* This order loads two right matrices whose k runs along the rows: rows 0 to 7, and rows 8 to 15. */
INLINE TilePiece piece_by_halves() {
    return {lane_index() / 16 * 8 + lane_index() % 8, lane_index() / 8 % 2};
}

#endif
