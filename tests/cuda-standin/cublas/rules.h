// What cuBLAS's documentation demands of a GEMM's arguments. Each function throws on a breach.
#pragma once
#include "core/context.h"
#include "cublas/gemm.h"

namespace standin {

struct GemmArguments {
    int operation_a, operation_b, m, n, k;
    const float *alpha, *beta;
    int type_a, lda, type_b, ldb, type_c, ldc;
    int batch_count, compute_type, algorithm;
};

struct Operands {
    const char *a, *b;
    char* c;
};

Gemm plan_gemm(const GemmArguments& arguments, int math_mode);
void check_operands(const Context& context, const Gemm& gemm, const std::vector<Operands>& batch);
// cuBLAS cannot see the pointers in an array when it picks a kernel, so it assumes these alignments.
void check_array_alignment(const Gemm& gemm, const std::vector<Operands>& batch);

}  // namespace standin
