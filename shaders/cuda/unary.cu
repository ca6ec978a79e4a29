// Functions of one element, their slopes, and gated activations.

enum { AFFINE, CLAMP, POW, ABS, SQUARE, SQRT, RECIP, EXP, LOG, SIN, COS, RELU, SIGMOID, TANH, SILU, GELU, GELU_TANH };

struct Function {
    u32 op;
    float first, second;
};

#define GELU_SCALE 0.7978846f
#define GELU_CUBIC 0.044715f
#define NORMAL_PEAK 0.3989423f

INLINE float indicator(bool condition) { return condition ? 1.0f : 0.0f; }
// Exact division has a branch, behind which the compiler would move a kernel's other loads.
INLINE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + expf(-x)); }
INLINE float normal_cdf(float x) { return 0.5f + 0.5f * erff(x * 0.70710678f); }
INLINE float approximate_cdf(float x) { return sigmoid(2.0f * GELU_SCALE * x * (1.0f + GELU_CUBIC * x * x)); }

INLINE float approximate_gelu_slope(float x) {
    float cdf = approximate_cdf(x);
    return cdf + x * cdf * (1.0f - cdf) * 2.0f * GELU_SCALE * (1.0f + 3.0f * GELU_CUBIC * x * x);
}

INLINE float value_at(Function f, float x) {
    switch (f.op) {
        case AFFINE: return x * f.first + f.second;
        case CLAMP: return x != x ? x : fminf(fmaxf(x, f.first), f.second);
        case POW: return powf(x, f.first);
        case ABS: return fabsf(x);
        case SQUARE: return x * x;
        case SQRT: return sqrtf(x);
        case RECIP: return 1.0f / x;
        case EXP: return expf(x);
        case LOG: return logf(x);
        case SIN: return sinf(x);
        case COS: return cosf(x);
        case RELU: return x < 0.0f ? 0.0f : x;
        case SIGMOID: return sigmoid(x);
        case TANH: return tanhf(x);
        case SILU: return x * sigmoid(x);
        case GELU: return x * normal_cdf(x);
        case GELU_TANH: return x * approximate_cdf(x);
    }
    return x;
}

INLINE float slope_at(Function f, float x) {
    switch (f.op) {
        case AFFINE: return f.first;
        case CLAMP: return indicator(x >= f.first && x <= f.second);
        case POW: return f.first == 0.0f ? 0.0f : f.first * powf(x, f.first - 1.0f);
        case ABS: return indicator(x > 0.0f) - indicator(x < 0.0f);
        case SQUARE: return 2.0f * x;
        case SQRT: return 0.5f / sqrtf(x);
        case RECIP: return -1.0f / (x * x);
        case EXP: return expf(x);
        case LOG: return 1.0f / x;
        case SIN: return cosf(x);
        case COS: return -sinf(x);
        case RELU: return indicator(x > 0.0f);
        case SIGMOID: return sigmoid(x) * (1.0f - sigmoid(x));
        case TANH: return 1.0f - tanhf(x) * tanhf(x);
        case SILU: return sigmoid(x) * (1.0f + x * (1.0f - sigmoid(x)));
        case GELU: return normal_cdf(x) + x * NORMAL_PEAK * expf(-0.5f * x * x);
        case GELU_TANH: return approximate_gelu_slope(x);
    }
    return x;
}

// A function that is chosen at run time. It is called, since a copy of every case for each lane of
// each kernel takes several times as long to compile.
__device__ __noinline__ float call_value(Function f, float x) { return value_at(f, x); }
__device__ __noinline__ float call_slope(Function f, float x) { return slope_at(f, x); }

struct Called {
    Function f;
    INLINE u32 op() const { return f.op; }
    INLINE float value(float x) const { return call_value(f, x); }
    INLINE float slope(float x) const { return call_slope(f, x); }
};

// A function that the compiler knows, so that the arithmetic of a pack's lanes overlaps.
template <u32 OP> struct Inlined {
    INLINE u32 op() const { return OP; }
    INLINE float value(float x) const { return value_at({OP, 0.0f, 0.0f}, x); }
    INLINE float slope(float x) const { return slope_at({OP, 0.0f, 0.0f}, x); }
};

template <int N, class F> INLINE void unary_at(const Place& place, F f, const Strided& x, const Strided& out) {
    Pack<N> pack = get<N>(x, place);
    EACH_LANE(lane) pack[lane] = f.value(pack[lane]);
    put(out, place, pack);
}

template <int N, class F>
INLINE void unary_backward_at(const Place& place, F f, const Strided& x, const Strided& dy, const Strided& dx) {
    Pack<N> pack = get<N>(x, place), gradient = get<N>(dy, place);
    bool has_flats = f.op() == RELU || f.op() == CLAMP;
    EACH_LANE(lane) {
        float slope = f.slope(pack[lane]);
        gradient[lane] = has_flats && slope == 0.0f ? 0.0f : gradient[lane] * slope;
    }
    put(dx, place, gradient);
}

template <int N, class F>
INLINE void gated_at(const Place& place, F f, const Strided& gate, const Strided& up, const Strided& out) {
    Pack<N> x = get<N>(gate, place), factor = get<N>(up, place);
    EACH_LANE(lane) factor[lane] *= f.value(x[lane]);
    put(out, place, factor);
}

template <int N, class F>
INLINE void gated_backward_at(
    const Place& place, F f, const Strided& gate, const Strided& up, const Strided& dy, const Strided& dgate,
    const Strided& dup) {
    Pack<N> x = get<N>(gate, place), factor = get<N>(up, place), gradient = get<N>(dy, place);
    EACH_LANE(lane) {
        factor[lane] = gradient[lane] * factor[lane] * f.slope(x[lane]);
        gradient[lane] *= f.value(x[lane]);
    }
    put(dgate, place, factor);
    put(dup, place, gradient);
}

// Any function, on any operands

extern "C" __global__ void unary(Shape shape, Strided x, Strided out, Function f) {
    EACH_PLACE(shape, unary_at, Called{f}, x, out);
}

extern "C" __global__ void unary_backward(Shape shape, Strided x, Strided dy, Strided dx, Function f) {
    EACH_PLACE(shape, unary_backward_at, Called{f}, x, dy, dx);
}

extern "C" __global__ void gated(Shape shape, Strided gate, Strided up, Strided out, Function f) {
    EACH_PLACE(shape, gated_at, Called{f}, gate, up, out);
}

extern "C" __global__ void gated_backward(
    Shape shape, Strided gate, Strided up, Strided dy, Strided dgate, Strided dup, Function f) {
    EACH_PLACE(shape, gated_backward_at, Called{f}, gate, up, dy, dgate, dup);
}

// The models' activations, on `packs` whole packs of bf16. With the dtypes known to the compiler, a
// thread's loads are all in flight at once.

INLINE Strided packed(void* data) { return {{data, BF16}, {1, 0, 0, 0}}; }

#define EACH_PACK_WITH(OP, packs, function, ...) \
    EACH_ITEM(i, packs) function<WIDE>(Place{{i * WIDE, 0, 0, 0}}, Inlined<OP>{}, __VA_ARGS__)

#define EACH_PACK(op, ...) \
    switch (op) { \
        case RELU: EACH_PACK_WITH(RELU, __VA_ARGS__); break; \
        case SILU: EACH_PACK_WITH(SILU, __VA_ARGS__); break; \
        case GELU: EACH_PACK_WITH(GELU, __VA_ARGS__); break; \
        case GELU_TANH: EACH_PACK_WITH(GELU_TANH, __VA_ARGS__); break; \
    }

extern "C" __global__ void unary_bf16(i64 packs, void* x, void* out, Function f) {
    EACH_PACK(f.op, packs, unary_at, packed(x), packed(out))
}

extern "C" __global__ void unary_backward_bf16(i64 packs, void* x, void* dy, void* dx, Function f) {
    EACH_PACK(f.op, packs, unary_backward_at, packed(x), packed(dy), packed(dx))
}

extern "C" __global__ void gated_bf16(i64 packs, void* gate, void* up, void* out, Function f) {
    EACH_PACK(f.op, packs, gated_at, packed(gate), packed(up), packed(out))
}

extern "C" __global__ void gated_backward_bf16(
    i64 packs, void* gate, void* up, void* dy, void* dgate, void* dup, Function f) {
    EACH_PACK(f.op, packs, gated_backward_at, packed(gate), packed(up), packed(dy), packed(dgate), packed(dup))
}
