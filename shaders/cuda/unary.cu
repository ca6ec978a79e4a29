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
INLINE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
INLINE float normal_cdf(float x) { return 0.5f + 0.5f * erff(x * 0.70710678f); }
INLINE float approximate_cdf(float x) { return sigmoid(2.0f * GELU_SCALE * x * (1.0f + GELU_CUBIC * x * x)); }

INLINE float approximate_gelu_slope(float x) {
    float cdf = approximate_cdf(x);
    return cdf + x * cdf * (1.0f - cdf) * 2.0f * GELU_SCALE * (1.0f + 3.0f * GELU_CUBIC * x * x);
}

// The branch is outside the lanes, so that their arithmetic overlaps.
#define RESULT(formula) \
    EACH_LANE(lane) { \
        float x = pack[lane]; \
        pack[lane] = formula; \
    } \
    break

template <int N> INLINE Pack<N> value(const Function& f, Pack<N> pack) {
    switch (f.op) {
        case AFFINE: RESULT(x * f.first + f.second);
        case CLAMP: RESULT(x != x ? x : fminf(fmaxf(x, f.first), f.second));
        case POW: RESULT(powf(x, f.first));
        case ABS: RESULT(fabsf(x));
        case SQUARE: RESULT(x * x);
        case SQRT: RESULT(sqrtf(x));
        case RECIP: RESULT(1.0f / x);
        case EXP: RESULT(expf(x));
        case LOG: RESULT(logf(x));
        case SIN: RESULT(sinf(x));
        case COS: RESULT(cosf(x));
        case RELU: RESULT(x < 0.0f ? 0.0f : x);
        case SIGMOID: RESULT(sigmoid(x));
        case TANH: RESULT(tanhf(x));
        case SILU: RESULT(x * sigmoid(x));
        case GELU: RESULT(x * normal_cdf(x));
        case GELU_TANH: RESULT(x * approximate_cdf(x));
    }
    return pack;
}

template <int N> INLINE Pack<N> slope(const Function& f, Pack<N> pack) {
    switch (f.op) {
        case AFFINE: return splat<N>(f.first);
        case CLAMP: RESULT(indicator(x >= f.first && x <= f.second));
        case POW: RESULT(f.first == 0.0f ? 0.0f : f.first * powf(x, f.first - 1.0f));
        case ABS: RESULT(indicator(x > 0.0f) - indicator(x < 0.0f));
        case SQUARE: RESULT(2.0f * x);
        case SQRT: RESULT(0.5f / sqrtf(x));
        case RECIP: RESULT(-1.0f / (x * x));
        case EXP: RESULT(expf(x));
        case LOG: RESULT(1.0f / x);
        case SIN: RESULT(cosf(x));
        case COS: RESULT(-sinf(x));
        case RELU: RESULT(indicator(x > 0.0f));
        case SIGMOID: RESULT(sigmoid(x) * (1.0f - sigmoid(x)));
        case TANH: RESULT(1.0f - tanhf(x) * tanhf(x));
        case SILU: RESULT(sigmoid(x) * (1.0f + x * (1.0f - sigmoid(x))));
        case GELU: RESULT(normal_cdf(x) + x * NORMAL_PEAK * expf(-0.5f * x * x));
        case GELU_TANH: RESULT(approximate_gelu_slope(x));
    }
    return pack;
}

template <int N> INLINE Pack<N> times(Pack<N> a, Pack<N> b) {
    EACH_LANE(lane) a[lane] *= b[lane];
    return a;
}

template <int N>
INLINE void unary_at(const Place& place, const Function& f, const Strided& x, const Strided& out) {
    put(out, place, value(f, get<N>(x, place)));
}

extern "C" __global__ void unary(Shape shape, Strided x, Strided out, Function f) {
    EACH_PLACE(shape, unary_at, f, x, out);
}

template <int N>
INLINE void unary_backward_at(
    const Place& place, const Function& f, const Strided& x, const Strided& dy, const Strided& dx) {
    Pack<N> gradient = get<N>(dy, place), own = slope(f, get<N>(x, place));
    bool has_flats = f.op == RELU || f.op == CLAMP;
    EACH_LANE(lane) gradient[lane] = has_flats && own[lane] == 0.0f ? 0.0f : gradient[lane] * own[lane];
    put(dx, place, gradient);
}

extern "C" __global__ void unary_backward(Shape shape, Strided x, Strided dy, Strided dx, Function f) {
    EACH_PLACE(shape, unary_backward_at, f, x, dy, dx);
}

template <int N>
INLINE void gated_at(
    const Place& place, const Function& f, const Strided& gate, const Strided& up, const Strided& out) {
    Pack<N> factor = get<N>(up, place);
    put(out, place, times(value(f, get<N>(gate, place)), factor));
}

extern "C" __global__ void gated(Shape shape, Strided gate, Strided up, Strided out, Function f) {
    EACH_PLACE(shape, gated_at, f, gate, up, out);
}

template <int N>
INLINE void gated_backward_at(
    const Place& place, const Function& f, const Strided& gate, const Strided& up, const Strided& dy,
    const Strided& dgate, const Strided& dup) {
    Pack<N> x = get<N>(gate, place), factor = get<N>(up, place), gradient = get<N>(dy, place);
    put(dgate, place, times(times(gradient, factor), slope(f, x)));
    put(dup, place, times(gradient, value(f, x)));
}

extern "C" __global__ void gated_backward(
    Shape shape, Strided gate, Strided up, Strided dy, Strided dgate, Strided dup, Function f) {
    EACH_PLACE(shape, gated_backward_at, f, gate, up, dy, dgate, dup);
}
