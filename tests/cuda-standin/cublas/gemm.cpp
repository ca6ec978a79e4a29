#include "cublas/gemm.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/floats.h"

namespace standin {
namespace {

constexpr long tile_rows = 16, tile_columns = 4;
using Tile = float[tile_columns][tile_rows];

// Copies `count` lines of op(A) or op(B) into panels of `width` lines, each laid out by depth.
template <class T>
void pack_panels(const T* from, long line_stride, long depth_stride, long count, long depth, long width, float* to) {
    for (long first = 0; first < count; first += width)
        for (long d = 0; d < depth; d++, to += width)
            for (long i = 0, lines = std::min(width, count - first); i < lines; i++)
                to[i] = from[(first + i) * line_stride + d * depth_stride];
}

std::vector<float> pack(const Gemm& gemm, const Layout& layout, const char* from, bool depth_is_contiguous, long count,
                        long width) {
    std::vector<float> panels((count + width - 1) / width * width * gemm.depth);
    long line_stride = depth_is_contiguous ? layout.leading : 1, depth_stride = depth_is_contiguous ? 1 : layout.leading;
    if (layout.element == F32)
        pack_panels(reinterpret_cast<const float*>(from), line_stride, depth_stride, count, gemm.depth, width, panels.data());
    else
        pack_panels(reinterpret_cast<const Bf16*>(from), line_stride, depth_stride, count, gemm.depth, width, panels.data());
    if (gemm.input_mantissa_bits < 23)
        for (float& value : panels) value = round_mantissa(value, gemm.input_mantissa_bits);
    return panels;
}

__attribute__((target_clones("fma", "default"))) void multiply_panels(const float* a, const float* b, long depth,
                                                                     Tile& tile) {
    using Lanes = float __attribute__((vector_size(32), aligned(4), may_alias));
    Lanes sums[tile_columns][2] = {};
    for (long d = 0; d < depth; d++, a += tile_rows, b += tile_columns) {
#pragma GCC unroll 4
        for (long j = 0; j < tile_columns; j++) {
            sums[j][0] += *reinterpret_cast<const Lanes*>(a) * b[j];
            sums[j][1] += *reinterpret_cast<const Lanes*>(a + 8) * b[j];
        }
    }
    memcpy(tile, sums, sizeof sums);
}

// With beta 0, C is not read, so it may hold NaN.
template <class T>
void store_tile(const Gemm& gemm, const Tile& tile, long row, long column, T* c) {
    for (long j = 0; j < std::min(tile_columns, gemm.c.columns - column); j++) {
        T* to = c + (column + j) * gemm.c.leading + row;
        for (long i = 0; i < std::min(tile_rows, gemm.c.rows - row); i++)
            to[i] = gemm.alpha * tile[j][i] + (gemm.beta == 0 ? 0.0f : gemm.beta * to[i]);
    }
}

}  // namespace

void multiply(const Gemm& gemm, const char* a, const char* b, char* c) {
    std::vector<float> left = pack(gemm, gemm.a, a, gemm.transpose_a, gemm.c.rows, tile_rows);
    std::vector<float> right = pack(gemm, gemm.b, b, !gemm.transpose_b, gemm.c.columns, tile_columns);
    constexpr long rows_in_cache = 8 * tile_rows;
    for (long first = 0; first < gemm.c.rows; first += rows_in_cache)
        for (long column = 0; column < gemm.c.columns; column += tile_columns)
            for (long row = first; row < std::min(first + rows_in_cache, gemm.c.rows); row += tile_rows) {
                Tile tile;
                multiply_panels(left.data() + row * gemm.depth, right.data() + column * gemm.depth, gemm.depth, tile);
                if (gemm.c.element == F32) store_tile(gemm, tile, row, column, reinterpret_cast<float*>(c));
                else store_tile(gemm, tile, row, column, reinterpret_cast<Bf16*>(c));
            }
}

}  // namespace standin
