// Dropout. A place is a column, a row and a sample.

template <int N>
INLINE void dropout_at(const Place& place, const Mask& mask, const Strided& x, const Strided& out) {
    Pack<N> pack = get<N>(x, place);
    EACH_LANE(lane) {
        bool kept = keeps(mask, (u32)place.at[2], (u32)place.at[1], (u32)place.at[0] + lane);
        pack[lane] = kept ? pack[lane] * mask.scale : 0.0f;
    }
    put(out, place, pack);
}

extern "C" __global__ void dropout(Shape shape, Strided x, Strided out, Mask mask) {
    EACH_PLACE(shape, dropout_at, mask, x, out);
}
