// In place of the PTX in shaders/cuda/fused_attention/instructions.cuh.
#pragma once

inline void mma(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { standin_mma(sums, a, b0, b1); }
inline void load_matrices(unsigned (&matrices)[4], const uint4* row) { standin_ldmatrix(matrices, row, false); }
inline void load_transposed_matrices(unsigned (&matrices)[4], const uint4* row) { standin_ldmatrix(matrices, row, true); }

template <class T>
inline void start_copy(T* to, const T* from, bool is_real) { standin_start_copy(to, from, sizeof(T), is_real); }
inline void wait_for_copies() { standin_wait_for_copies(); }

inline float fast_exp2(float x) { return x < -126.0f ? 0.0f : exp2f(x); }
