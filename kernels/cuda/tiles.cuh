/* A warp's products of 16 x 16 tiles in shared memory, with float sums. 16-bit elements go to the tensor
 * cores. Floats have the same interface in plain arithmetic, so that each kernel is written once. */
#ifndef KERNELS_CUDA_TILES_CUH
#define KERNELS_CUDA_TILES_CUH

#include <cuda_bf16.h>
#include <mma.h>
#include <type_traits>

#include "kernels/cuda/bytes.cuh"

namespace wmma = nvcuda::wmma;
using bfloat = __nv_bfloat16;

enum : uint32_t { TILE = 16 };

/* A row of COLUMNS elements in shared memory. The padding spreads a column over the banks. */
template <class Element, int COLUMNS> using PaddedRow = Element[COLUMNS + 16 / sizeof(Element)];

/* sums[i][j] += left[i][k] * right[k][j], or with TRANSPOSED, right[j][k]. A tile's first element is aligned
 * to 32 bytes. */
template <class Element> struct Tiles {
    struct Left {
        wmma::fragment<wmma::matrix_a, TILE, TILE, TILE, Element, wmma::row_major> fragment;

        template <int STRIDE> __device__ void load(const Element (*rows)[STRIDE], uint32_t column) {
            wmma::load_matrix_sync(fragment, *rows + column, STRIDE);
        }
    };

    template <bool TRANSPOSED> struct Right {
        using Layout = std::conditional_t<TRANSPOSED, wmma::col_major, wmma::row_major>;
        wmma::fragment<wmma::matrix_b, TILE, TILE, TILE, Element, Layout> fragment;

        template <int STRIDE> __device__ void load(const Element (*rows)[STRIDE], uint32_t column) {
            wmma::load_matrix_sync(fragment, *rows + column, STRIDE);
        }
    };

    struct Sums {
        wmma::fragment<wmma::accumulator, TILE, TILE, TILE, float> fragment;

        __device__ void clear() {
            wmma::fill_fragment(fragment, 0.f);
        }

        template <bool TRANSPOSED> __device__ void add(const Left &left, const Right<TRANSPOSED> &right) {
            wmma::mma_sync(fragment, left.fragment, right.fragment, fragment);
        }

        template <int STRIDE> __device__ void load(const float (*rows)[STRIDE], uint32_t column) {
            wmma::load_matrix_sync(fragment, *rows + column, STRIDE, wmma::mem_row_major);
        }

        template <int STRIDE> __device__ void store(float (*rows)[STRIDE], uint32_t column) const {
            wmma::store_matrix_sync(*rows + column, fragment, STRIDE, wmma::mem_row_major);
        }

        /* Multiplies value by value. Which lane holds which value is unspecified, but the same in
         * fragments of one type. */
        __device__ void multiply(const Sums &factors) {
            UNROLL
            for (int i = 0; i < fragment.num_elements; i++)
                fragment.x[i] *= factors.fragment.x[i];
        }
    };
};

/* A lane holds half a row of the sums. */
template <> struct Tiles<float> {
    struct Left {
        const float *first;
        uint32_t stride;

        template <int STRIDE> __device__ void load(const float (*rows)[STRIDE], uint32_t column) {
            first = *rows + column;
            stride = STRIDE;
        }
    };

    template <bool TRANSPOSED> struct Right : Left {};

    struct Sums {
        float values[8];

        __device__ void clear() {
            *this = {};
        }

        template <bool TRANSPOSED> __device__ void add(const Left &left, const Right<TRANSPOSED> &right) {
            uint32_t k_step = TRANSPOSED ? 1 : right.stride;
            uint32_t j_step = TRANSPOSED ? right.stride : 1;
            const float *row = left.first + lane_index() / 2 * left.stride;
            const float *columns = right.first + lane_index() % 2 * 8 * j_step;
            KEEP_LOOP
            for (uint32_t first = 0; first < TILE; first += 4) {
                UNROLL
                for (uint32_t k = first; k < first + 4; k++) {
                    UNROLL
                    for (uint32_t j = 0; j < 8; j++)
                        values[j] += row[k] * columns[k * k_step + j * j_step];
                }
            }
        }

        template <int STRIDE> __device__ void load(const float (*rows)[STRIDE], uint32_t column) {
            UNROLL
            for (uint32_t j = 0; j < 8; j++)
                values[j] = rows[lane_index() / 2][column + lane_index() % 2 * 8 + j];
        }

        template <int STRIDE> __device__ void store(float (*rows)[STRIDE], uint32_t column) const {
            UNROLL
            for (uint32_t j = 0; j < 8; j++)
                rows[lane_index() / 2][column + lane_index() % 2 * 8 + j] = values[j];
        }

        __device__ void multiply(const Sums &factors) {
            UNROLL
            for (uint32_t j = 0; j < 8; j++)
                values[j] *= factors.values[j];
        }
    };
};

template <class Element> INLINE Element rounded(float value) {
    if constexpr (std::is_same_v<Element, half>)
        return __float2half_rn(value);
    else if constexpr (std::is_same_v<Element, bfloat>)
        return __float2bfloat16_rn(value);
    else
        return value;
}

/* These round eight values and store them at a multiple of 16 bytes. */

INLINE void store_octet(float *to, const Octet &octet) {
    ((float4 *)to)[0] = {octet.at[0], octet.at[1], octet.at[2], octet.at[3]};
    ((float4 *)to)[1] = {octet.at[4], octet.at[5], octet.at[6], octet.at[7]};
}

INLINE void store_octet(half *to, uint4 halves) {
    *(uint4 *)to = halves;
}

template <class Element> INLINE void store_octet(Element *to, const Octet &octet) {
    uint32_t words[4];
    UNROLL
    for (int i = 0; i < 4; i++) {
        if constexpr (std::is_same_v<Element, half>) {
            half2 pair = __floats2half2_rn(octet.at[2 * i], octet.at[2 * i + 1]);
            words[i] = *(uint32_t *)&pair;
        } else {
            __nv_bfloat162 pair = __floats2bfloat162_rn(octet.at[2 * i], octet.at[2 * i + 1]);
            words[i] = *(uint32_t *)&pair;
        }
    }
    *(uint4 *)to = {words[0], words[1], words[2], words[3]};
}

#endif
