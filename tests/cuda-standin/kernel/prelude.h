// The part of CUDA C++ that the kernels may use, for g++. Like NVRTC, it has no system header.
#pragma once
#include "abi.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
// g++ would move accesses through such a pointer across a barrier.
#define __restrict__
// Nothing else in a module is zero-initialised, so its .bss is its shared memory.
#define __shared__ static __attribute__((used))
#define __syncthreads() standin_barrier(__LINE__)

using size_t = unsigned long;
constexpr int warpSize = 32;

#define STANDIN_VECTORS(name, T)                                                 \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                           \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };                     \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                   \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
STANDIN_VECTORS(float, float)
STANDIN_VECTORS(uint, unsigned)
STANDIN_VECTORS(int, int)
STANDIN_VECTORS(ushort, unsigned short)

extern "C" {
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float);
float sqrtf(float), tanhf(float), erff(float), erfcf(float), sinf(float), cosf(float);
float fabsf(float), floorf(float), ceilf(float), rintf(float), truncf(float);
float powf(float, float), copysignf(float, float), fmaf(float, float, float);
}
static inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
static inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
static inline float __expf(float x) { return expf(x); }
static inline float __logf(float x) { return logf(x); }
static inline float __fdividef(float a, float b) { return a / b; }
static inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
static inline bool isnan(float x) { return x != x; }
static inline bool isinf(float x) { return __builtin_isinf(x); }
static inline bool isfinite(float x) { return __builtin_isfinite(x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

// CUDA's overloads: a signed and an unsigned argument compare as unsigned.
#define STANDIN_MIN_MAX(R, A, B)                                  \
    inline R min(A a, B b) { return (R)a < (R)b ? (R)a : (R)b; }  \
    inline R max(A a, B b) { return (R)a > (R)b ? (R)a : (R)b; }
#define STANDIN_INTEGER_MIN_MAX(T)                       \
    STANDIN_MIN_MAX(T, T, T)                             \
    STANDIN_MIN_MAX(unsigned T, unsigned T, unsigned T)  \
    STANDIN_MIN_MAX(unsigned T, T, unsigned T)           \
    STANDIN_MIN_MAX(unsigned T, unsigned T, T)
STANDIN_INTEGER_MIN_MAX(int)
STANDIN_INTEGER_MIN_MAX(long)
STANDIN_INTEGER_MIN_MAX(long long)
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }

namespace standin {

template <class T>
inline T exchange(unsigned mask, T value, unsigned source) {
    static_assert(sizeof(T) <= 8 && !__is_class(T), "a shuffle moves one scalar");
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = standin_exchange(mask, bits, source);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T> struct Stored { using Type = T; };
template <class T> struct Stored<T&> { using Type = T; };
template <class T> constexpr bool is_pointer = false;
template <class T> constexpr bool is_pointer<T*> = true;

// Reads a kernel's parameters off its type.
template <auto kernel>
struct Entry;

template <class... P, void (*kernel)(P...)>
struct Entry<kernel> {
    static constexpr Parameter parameters[] = {{sizeof(P), alignof(P), is_pointer<P>}..., {}};

    template <unsigned... i>
    static void call(void* const* arguments) {
        kernel(*static_cast<typename Stored<P>::Type*>(arguments[i])...);
    }

    static constexpr Kernel describe(const char* name, unsigned max_threads = 1024, unsigned = 0) {
        return {name, max_threads, parameters, call<__integer_pack(sizeof...(P))...>};
    }
};

}  // namespace standin

inline void __syncwarp(unsigned mask = ~0u) { standin_exchange(mask, 0, standin_lane); }

template <class T>
inline T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return standin::exchange(mask, value, (standin_lane & -width) | (source & (width - 1)));
}

template <class T>
inline T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    unsigned lane = standin_lane, source = lane + (delta & 31);
    return standin::exchange(mask, value, source <= (lane | (width - 1)) ? source : lane);
}

template <class T>
inline T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
    unsigned lane = standin_lane, source = lane ^ (flip & 31);
    return standin::exchange(mask, value, source <= (lane | (width - 1)) ? source : lane);
}

#include "instructions.h"

extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];
