// The PTX instructions that CUDA C has no function for. Each needs compute capability 8.0.
// The stand-in for NVRTC brings its own versions, in tests/cuda-standin/kernel/instructions.h.
#ifdef __CUDACC_RTC__

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// The whole warp adds the product of a 16 x 16 and a 16 x 8 matrix of bf16 to `sums`. With
// g = lane / 4 and t = 2 * (lane % 4), each register of a factor holds two neighbours:
//   a[i]     row g + 8 * (i % 2), columns t and t + 1, plus 8 * (i / 2)
//   b0, b1   column g, rows t and t + 1, plus 8 for b1
//   sums[i]  row g + 8 * (i / 2), column t + i % 2
INLINE void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The whole warp loads four 8 x 8 matrices from shared memory. Lanes 8 * i to 8 * i + 7 name the
// rows of matrix i, and `matrices[i]` gets columns t and t + 1 of its row g.
INLINE void load_matrices(u32 (&matrices)[4], const uint4* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(shared_address(row)));
}

// As above, but `matrices[i]` gets rows t and t + 1 of column g.
INLINE void load_transposed_matrices(u32 (&matrices)[4], const uint4* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(shared_address(row)));
}

// Starts a copy from global to shared memory. Unless `is_real`, it reads nothing and writes zeros.
INLINE void start_copy(uint4* to, const uint4* from, bool is_real) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(is_real ? 16 : 0)
                 : "memory");
}

INLINE void start_copy(float2* to, const float2* from, bool is_real) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
                 :
                 : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(is_real ? 8 : 0)
                 : "memory");
}

// Waits for the copies of this thread. Other threads may read them only after a barrier.
INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }

// Within 2 units in the last place. Subnormal results are 0.
INLINE float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

#endif
