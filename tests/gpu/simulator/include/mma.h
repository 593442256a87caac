/* Tensor cores, for 16 x 16 x 16 tiles with float sums. Which lane holds which element is unspecified, so
 * here one lane holds them all and does the work: code that assumes an even share fails. */
#ifndef CUDA_SIM_MMA_H
#define CUDA_SIM_MMA_H

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

namespace sim {
enum { TILE_SIDE = 16, TILE_VALUES = 256, HOLDING_LANE = 13 };
enum TileFormat { TILE_HALF, TILE_BFLOAT, TILE_FLOAT };

/* Checks a tile's alignment, and that all lanes name the same one. True in the lane that holds fragments. */
bool use_tile(const void *tile, size_t stride_bytes);
void load_tile(float *to, const void *tile, unsigned stride, TileFormat format, bool by_columns);
void multiply_tiles(float *out, const float *left, const float *right, const float *addend);
} // namespace sim

namespace nvcuda::wmma {
struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

template <class Use, int M, int N, int K, class Element, class Layout = void> struct fragment {
    static_assert(M == sim::TILE_SIDE && N == M && K == M, "this shape is not modelled");
    int num_elements = sim::lane() == sim::HOLDING_LANE ? sim::TILE_VALUES : 0;
    float x[sim::TILE_VALUES];
};

using Sums = fragment<accumulator, 16, 16, 16, float>;

inline void fill_fragment(Sums &sums, float value) {
    for (int i = 0; i < sums.num_elements; i++)
        sums.x[i] = value;
}

template <class Use, class Element, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, Element, Layout> &to, const Element *tile, unsigned stride) {
    if (sim::use_tile(tile, stride * sizeof *tile))
        sim::load_tile(to.x, tile, stride, std::is_same_v<Element, half> ? sim::TILE_HALF : sim::TILE_BFLOAT,
                       std::is_same_v<Layout, col_major>);
}

inline void load_matrix_sync(Sums &to, const float *tile, unsigned stride, layout_t) {
    if (sim::use_tile(tile, stride * sizeof *tile))
        sim::load_tile(to.x, tile, stride, sim::TILE_FLOAT, false);
}

inline void store_matrix_sync(float *tile, const Sums &from, unsigned stride, layout_t) {
    if (sim::use_tile(tile, stride * sizeof *tile))
        for (int row = 0; row < sim::TILE_SIDE; row++)
            memcpy(tile + row * stride, from.x + row * sim::TILE_SIDE, sim::TILE_SIDE * sizeof *tile);
}

template <class Element, class LeftLayout, class RightLayout>
void mma_sync(Sums &out, const fragment<matrix_a, 16, 16, 16, Element, LeftLayout> &left,
              const fragment<matrix_b, 16, 16, 16, Element, RightLayout> &right, const Sums &addend) {
    if (sim::use_tile(nullptr, 0))
        sim::multiply_tiles(out.x, left.x, right.x, addend.x);
}
} // namespace nvcuda::wmma

#endif
