// Rotary positions. The operands are the first halves of their rows, and the second lie `half` on.

INLINE Strided second_half(Strided x, i64 half) {
    x.array = skip(x.array, half);
    return x;
}

template <int N>
INLINE void rotary_at(
    const Place& place, const Strided& x, const Strided& cos_sin, const Strided& out, i64 half, float direction) {
    Pack<N> low = get<N>(x, place), high = get<N>(second_half(x, half), place);
    Pack<N> cosines = get<N>(cos_sin, place), sines = get<N>(second_half(cos_sin, half), place);
    EACH_LANE(lane) {
        float a = low[lane], b = high[lane], sine = sines[lane] * direction;
        low[lane] = a * cosines[lane] - b * sine;
        high[lane] = b * cosines[lane] + a * sine;
    }
    put(out, place, low);
    put(second_half(out, half), place, high);
}

extern "C" __global__ void rotary(Shape shape, Strided x, Strided cos_sin, Strided out, i64 half, float direction) {
    EACH_PLACE(shape, rotary_at, x, cos_sin, out, half, direction);
}

// For whole packs of bf16, and cos_sin in f32. Once the compiler knows that, all loads are in flight at once.
extern "C" __global__ void rotary_bf16(Shape shape, Strided x, Strided cos_sin, Strided out, i64 half, float direction) {
    x.array.dtype = out.array.dtype = BF16;
    cos_sin.array.dtype = F32;
    x.strides[0] = cos_sin.strides[0] = out.strides[0] = 1;
    EACH_ITEM(i, shape.count) rotary_at<WIDE>(place_of(shape, i), x, cos_sin, out, half, direction);
}
