// A causal depthwise convolution and its SiLU, on `[tokens, channels]`. A thread makes one pack of `out`.

struct Call {
    // `[taps, channels]`. The last tap is for the present token.
    Array weights;
    Array x, gradient, out;
    // How many earlier tokens each token may see.
    const u32* places;
    i64 tokens, channels, taps, piece, count;
    u32 lanes;
};

template <int N> INLINE void add_product(Pack<N>& sum, const Call& call, i64 column, Array a, i64 a_row, Array b, i64 b_row) {
    Pack<N> left = load_pack<N>(a, a_row * call.channels + column), right = load_pack<N>(b, b_row * call.channels + column);
    EACH_LANE(lane) sum[lane] += left[lane] * right[lane];
}

// With a gradient, it writes that times the SiLU's slope.
template <int N> INLINE void convolve(const Call& call, i64 i) {
    i64 token = i, column = split(token, call.channels), seen = min(call.taps, (i64)call.places[token] + 1);
    Pack<N> sum = splat<N>(0.0f);
    for (i64 back = 0; back < seen; back++) add_product(sum, call, column, call.x, token - back, call.weights, call.taps - 1 - back);
    Pack<N> dy = call.gradient.data ? load_pack<N>(call.gradient, i) : splat<N>(0.0f);
    EACH_LANE(lane) {
        float gate = 1.0f / (1.0f + expf(-sum[lane]));
        sum[lane] = call.gradient.data ? dy[lane] * gate * (1.0f + sum[lane] * (1.0f - gate)) : sum[lane] * gate;
    }
    store_pack(call.out, i, sum);
}

extern "C" __global__ void causal_conv(Call call) {
    EACH_ITEM(pack, call.count) BY_LANES(call.lanes, convolve, call, pack * call.lanes);
}

template <int N> INLINE void convolve_transposed(const Call& call, i64 i) {
    i64 token = i, column = split(token, call.channels), most = min(call.taps, call.tokens - token);
    Pack<N> sum = splat<N>(0.0f);
    for (i64 back = 0; back < most && back <= call.places[token + back]; back++) {
        add_product(sum, call, column, call.gradient, token + back, call.weights, call.taps - 1 - back);
    }
    store_pack(call.out, i, sum);
}

extern "C" __global__ void causal_conv_transposed(Call call) {
    EACH_ITEM(pack, call.count) BY_LANES(call.lanes, convolve_transposed, call, pack * call.lanes);
}

// To `[pieces, taps, channels]`.
template <int N> INLINE void correlate(const Call& call, i64 i) {
    i64 piece = i, column = split(piece, call.channels), back = call.taps - 1 - split(piece, call.taps);
    Pack<N> sum = splat<N>(0.0f);
    for (i64 token = piece * call.piece; token < min((piece + 1) * call.piece, call.tokens); token++) {
        if (back <= call.places[token]) add_product(sum, call, column, call.gradient, token, call.x, token - back);
    }
    store_pack(call.out, i, sum);
}

extern "C" __global__ void causal_conv_correlate(Call call) {
    EACH_ITEM(pack, call.count) BY_LANES(call.lanes, correlate, call, pack * call.lanes);
}
