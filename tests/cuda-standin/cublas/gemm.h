// C = alpha op(A) op(B) + beta C, on column-major matrices.
#pragma once
#include <cstddef>

namespace standin {

// The values of cudaDataType.
enum Element { F32 = 0, BF16 = 14 };

// As it is stored, before any transposition.
struct Layout {
    int element;
    long rows, columns, leading;

    size_t element_size() const { return element == F32 ? 4 : 2; }
    size_t bytes() const { return rows && columns ? ((columns - 1) * leading + rows) * element_size() : 0; }
};

struct Gemm {
    Layout a, b, c;
    bool transpose_a, transpose_b;
    long depth;
    float alpha, beta;
    int input_mantissa_bits;
};

void multiply(const Gemm& gemm, const char* a, const char* b, char* c);

}  // namespace standin
