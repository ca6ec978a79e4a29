// Functions of one element, their slopes, and gated activations. `OP` picks the function, and
// `p.first` and `p.second` are its arguments.
//@use strided
//@use tanh

const AFFINE = 0u;
const CLAMP = 1u;
const POW = 2u;
const ABS = 3u;
const SQUARE = 4u;
const SQRT = 5u;
const RECIP = 6u;
const EXP = 7u;
const LOG = 8u;
const SIN = 9u;
const COS = 10u;
const RELU = 11u;
const SIGMOID = 12u;
const TANH = 13u;
const SILU = 14u;
const GELU = 15u;

const GELU_SCALE = 0.7978846;
const GELU_CUBIC = 0.044715;
const NORMAL_PEAK = 0.3989423;

fn indicator(condition: Flags) -> V {
    return select(V(0.0), V(1.0), condition);
}

fn keeping_nan(x: V, result: V) -> V {
    return select(result, x, is_nan(x));
}

// Its exponential never overflows, which fast-math would not forgive.
fn sigmoid(x: V) -> V {
    let small = exp(-abs(x));
    return select(V(1.0), small, x < V(0.0)) / (1.0 + small);
}

// The built-in one loses its digits near 1.
fn logarithm(x: V) -> V {
    let ratio = (x - 1.0) / (x + 1.0);
    let square = ratio * ratio;
    let series = 2.0 * ratio * (1.0 + square * (1.0 / 3.0 + square * (0.2 + square * (1.0 / 7.0 + square / 9.0))));
    return select(log(x), series, abs(x - 1.0) < V(0.25));
}

// The built-in one takes only a positive base.
fn power(x: V, exponent: f32) -> V {
    let whole = exponent == floor(exponent);
    let odd = whole && fract(exponent * 0.5) != 0.0;
    let at_zero = select(0.0, infinity(), exponent < 0.0);
    let size = select(pow(abs(x), V(exponent)), V(at_zero), x == V(0.0));
    let of_negative = select(V(from_bits(0x7fc00000u)), select(size, -size, odd), whole);
    return select(keeping_nan(x, select(size, of_negative, x < V(0.0))), V(1.0), exponent == 0.0);
}

// Formula 7.1.26 of Abramowitz and Stegun.
fn normal_cdf(x: V) -> V {
    let t = 1.0 / (1.0 + abs(x) * 0.2316419);
    let series = 0.2548296 + t * (-0.28449672 + t * (1.4214138 + t * (-1.453152 + t * 1.0614054)));
    let tail = 0.5 * t * series * exp(-0.5 * x * x);
    return select(1.0 - tail, tail, x < V(0.0));
}

fn approximate_cdf(x: V) -> V {
    return sigmoid(2.0 * GELU_SCALE * x * (1.0 + GELU_CUBIC * x * x));
}

fn value(x: V) -> V {
    switch OP {
        case AFFINE: { return x * p.first + p.second; }
        case CLAMP: { return keeping_nan(x, min(max(x, V(p.first)), V(p.second))); }
        case POW: { return power(x, p.first); }
        case ABS: { return abs(x); }
        case SQUARE: { return x * x; }
        case SQRT: { return sqrt(x); }
        case RECIP: { return 1.0 / x; }
        case EXP: { return keeping_nan(x, exp(x)); }
        case LOG: { return keeping_nan(x, logarithm(x)); }
        case SIN: { return keeping_nan(x, sin(x)); }
        case COS: { return keeping_nan(x, cos(x)); }
        case RELU: { return keeping_nan(x, max(x, V(0.0))); }
        case SIGMOID: { return keeping_nan(x, sigmoid(x)); }
        case TANH: { return keeping_nan(x, hyperbolic_tangent(x)); }
        case SILU: { return x * sigmoid(x); }
        case GELU: { return x * normal_cdf(x); }
        default: { return x * approximate_cdf(x); }
    }
}

fn slope(x: V) -> V {
    switch OP {
        case AFFINE: { return V(p.first); }
        case CLAMP: { return indicator((x >= V(p.first)) & (x <= V(p.second))); }
        case POW: { return select(p.first * power(x, p.first - 1.0), V(0.0), p.first == 0.0); }
        case ABS: { return indicator(x > V(0.0)) - indicator(x < V(0.0)); }
        case SQUARE: { return 2.0 * x; }
        case SQRT: { return 0.5 / sqrt(x); }
        case RECIP: { return -1.0 / (x * x); }
        case EXP: { return value(x); }
        case LOG: { return 1.0 / x; }
        case SIN: { return keeping_nan(x, cos(x)); }
        case COS: { return keeping_nan(x, -sin(x)); }
        case RELU: { return indicator(x > V(0.0)); }
        case SIGMOID: { return value(x) * (1.0 - value(x)); }
        case TANH: { return 1.0 - value(x) * value(x); }
        case SILU: { return sigmoid(x) * (1.0 + x * (1.0 - sigmoid(x))); }
        case GELU: { return normal_cdf(x) + x * NORMAL_PEAK * exp(-0.5 * x * x); }
        default: {
            let cdf = approximate_cdf(x);
            return cdf + x * cdf * (1.0 - cdf) * 2.0 * GELU_SCALE * (1.0 + 3.0 * GELU_CUBIC * x * x);
        }
    }
}

//@kernel unary
fn element(at: vec4<u32>) {
    out_set(dot(at, p.out_strides), value(x_get(dot(at, p.x_strides))));
}

//@kernel unary_backward
fn element(at: vec4<u32>) {
    let derivative = slope(x_get(dot(at, p.x_strides)));
    var gradient = dy_get(dot(at, p.dy_strides)) * derivative;
    if OP == RELU || OP == CLAMP {
        gradient = select(gradient, V(0.0), derivative == V(0.0));
    }
    dx_set(dot(at, p.dx_strides), gradient);
}

//@kernel gated
fn element(at: vec4<u32>) {
    let gate = gate_get(dot(at, p.gate_strides));
    out_set(dot(at, p.out_strides), value(gate) * up_get(dot(at, p.up_strides)));
}

//@kernel gated_backward
fn element(at: vec4<u32>) {
    let gate = gate_get(dot(at, p.gate_strides));
    let dy = dy_get(dot(at, p.dy_strides));
    dgate_set(dot(at, p.dgate_strides), dy * up_get(dot(at, p.up_strides)) * slope(gate));
    dup_set(dot(at, p.dup_strides), dy * value(gate));
}
