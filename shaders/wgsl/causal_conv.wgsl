// A causal depthwise convolution and its SiLU, on `p.tokens` rows of `p.width` vectors. A thread makes
// one vector of `out`. `places` says how many earlier tokens each token may see, and `x` starts
// `p.earlier` tokens before the other operands. The last of the weights' rows is for the present token.

//@kernel causal_conv
// If `BACKWARD`, it writes `dy` times the SiLU's slope.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let index = thread_index(place);
    if index >= p.count {
        return;
    }
    let seen = min(p.taps, places_get(index / p.width) + 1u);
    var sum = V(0.0);
    for (var back = 0u; back < seen; back++) {
        let weight = weights_get((p.taps - 1u - back) * p.width + index % p.width);
        sum += weight * x_get(index + p.earlier * p.width - back * p.width);
    }
    // The exponential of a value that is not positive cannot overflow.
    let small = exp(-abs(sum));
    let gate = select(V(1.0), small, sum < V(0.0)) / (1.0 + small);
    if BACKWARD {
        out_set(index, dy_get(index) * gate * (1.0 + sum * (1.0 - gate)));
    } else {
        out_set(index, sum * gate);
    }
}

//@kernel causal_conv_transposed
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let index = thread_index(place);
    if index >= p.count {
        return;
    }
    let token = index / p.width;
    var sum = V(0.0);
    for (var back = 0u; back < min(p.taps, p.tokens - token); back++) {
        if back <= places_get(token + back) {
            let weight = weights_get((p.taps - 1u - back) * p.width + index % p.width);
            sum += weight * dsums_get(index + back * p.width);
        }
    }
    out_set(index, sum);
}

//@kernel causal_conv_correlate
// To `[pieces, taps, width]`.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let index = thread_index(place);
    if index >= p.count {
        return;
    }
    let back = p.taps - 1u - index / p.width % p.taps;
    let first = index / p.width / p.taps * p.piece;
    var sum = V(0.0);
    for (var token = first; token < min(first + p.piece, p.tokens); token++) {
        if back <= places_get(token) {
            let i = token * p.width + index % p.width;
            sum += dsums_get(i) * x_get(i + p.earlier * p.width - back * p.width);
        }
    }
    out_set(index, sum);
}
