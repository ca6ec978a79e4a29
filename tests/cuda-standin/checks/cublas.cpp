// cuBLAS's products and rules.
#include <cstdint>

#include "harness.h"

struct Blas : Gpu {
    cublasHandle_t handle;
    float alpha = 1, beta = 0;

    Blas() {
        OK(cublasCreate_v2(&handle));
        OK(cublasSetStream_v2(handle, stream));
    }

    // Of two square matrices.
    int gemm(int size, const void* a, const void* b, void* c, int leading, cudaDataType from = CUDA_R_32F,
             cudaDataType to = CUDA_R_32F, cublasComputeType_t compute = CUBLAS_COMPUTE_32F) const {
        return cublasGemmEx(handle, CUBLAS_OP_N, CUBLAS_OP_N, size, size, size, &alpha, a, from, leading, b, from,
                            leading, &beta, c, to, leading, compute, CUBLAS_GEMM_DEFAULT);
    }
};

static Floats small_integers(int count, int step) {
    Floats values;
    for (int i = 0; i < count; i++) values.push_back(i * step % 11 - 5);
    return values;
}

CHECK(batched_products_equal_plain_loops) {
    Blas blas;
    blas.alpha = 2;
    blas.beta = -1;
    constexpr int m = 131, n = 7, k = 19, ld = 140, stride = ld * ld;
    Floats a = small_integers(2 * stride, 3), b = small_integers(2 * stride, 7), c = small_integers(2 * stride, 5);
    for (cublasOperation_t op_a : {CUBLAS_OP_N, CUBLAS_OP_T})
        for (cublasOperation_t op_b : {CUBLAS_OP_N, CUBLAS_OP_T}) {
            Floats expected = c;
            for (int base : {0, stride})
                for (int i = 0; i < m; i++)
                    for (int j = 0; j < n; j++) {
                        float& total = expected[base + j * ld + i] *= blas.beta;
                        for (int d = 0; d < k; d++)
                            total += blas.alpha * a[base + (op_a ? i * ld + d : d * ld + i)] *
                                     b[base + (op_b ? d * ld + j : j * ld + d)];
                    }
            float *left = blas.upload(a), *right = blas.upload(b), *strided = blas.upload(c), *listed = blas.upload(c);
            OK(cublasGemmStridedBatchedEx(blas.handle, op_a, op_b, m, n, k, &blas.alpha, left, CUDA_R_32F, ld, stride,
                                          right, CUDA_R_32F, ld, stride, &blas.beta, strided, CUDA_R_32F, ld, stride, 2,
                                          CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
            void** list = blas.upload<void*>({left, left + stride, right, right + stride, listed, listed + stride});
            OK(cublasGemmBatchedEx(blas.handle, op_a, op_b, m, n, k, &blas.alpha, list, CUDA_R_32F, ld, list + 2,
                                   CUDA_R_32F, ld, &blas.beta, list + 4, CUDA_R_32F, ld, 2, CUBLAS_COMPUTE_32F,
                                   CUBLAS_GEMM_DEFAULT));
            EXPECT(blas.download(strided, c.size()) == expected && blas.download(listed, c.size()) == expected);
        }
}

CHECK(tf32_and_bf16_round) {
    Blas blas;
    float fine = 1 + 0x1p-12f, *a = blas.upload({fine}), *one = blas.upload({1}), *c = blas.allocate(1);
    OK(blas.gemm(1, a, one, c, 1));
    EXPECT(blas.download(c, 1)[0] == fine);
    OK(blas.gemm(1, a, one, c, 1, CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32));
    EXPECT(blas.download(c, 1)[0] == 1);
    OK(cublasSetMathMode(blas.handle, CUBLAS_TF32_TENSOR_OP_MATH));
    OK(blas.gemm(1, a, a, c, 1));
    EXPECT(blas.download(c, 1)[0] == 1);

    uint16_t *narrow = blas.upload<uint16_t>({0x3f81}), *square = blas.allocate<uint16_t>(1);
    OK(blas.gemm(1, narrow, narrow, c, 1, CUDA_R_16BF));
    OK(blas.gemm(1, narrow, narrow, square, 1, CUDA_R_16BF, CUDA_R_16BF));
    EXPECT(blas.download(c, 1)[0] == 1 + 0x1p-6f + 0x1p-14f && blas.download(square, 1)[0] == 0x3f82);
}

CATCHES(a_short_leading_dimension, "lda is 3") {
    Blas blas;
    float* a = blas.allocate(16);
    EXPECT(blas.gemm(4, a, a, blas.allocate(16), 3) == CUBLAS_STATUS_INVALID_VALUE);
}

CATCHES(f32_into_bf16, "combinations") {
    Blas blas;
    float* a = blas.allocate(1);
    EXPECT(blas.gemm(1, a, a, blas.allocate(1), 1, CUDA_R_32F, CUDA_R_16BF) == CUBLAS_STATUS_NOT_SUPPORTED);
}

CATCHES(a_matrix_that_overruns, "C overruns") {
    Blas blas;
    float* a = blas.allocate(16);
    EXPECT(blas.gemm(4, a, a, blas.allocate(15), 4) == CUBLAS_STATUS_INVALID_VALUE);
}

CATCHES(a_result_that_overlaps_an_operand, "C overlaps") {
    Blas blas;
    float* a = blas.allocate(32);
    OK(blas.gemm(4, a, a, a + 4, 8));  // Interleaved, but disjoint.
    EXPECT(blas.gemm(4, a, a, a + 3, 8) == CUBLAS_STATUS_INVALID_VALUE);
}

CATCHES(a_misaligned_pointer_in_an_array, "aligned to 16 bytes") {
    Blas blas;
    float* a = blas.allocate(9);
    void** list = blas.upload<void*>({a + 1, a, blas.allocate(1)});
    OK(cublasGemmBatchedEx(blas.handle, CUBLAS_OP_N, CUBLAS_OP_N, 1, 1, 8, &blas.alpha, list, CUDA_R_32F, 1, list + 1,
                           CUDA_R_32F, 8, &blas.beta, list + 2, CUDA_R_32F, 1, 1, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    EXPECT(blas.synchronize() == CUDA_ERROR_MISALIGNED_ADDRESS);
}
