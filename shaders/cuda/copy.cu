// Filling and copying.

template <int N> INLINE void fill_at(const Place& place, const Strided& out, float value) {
    put(out, place, splat<N>(value));
}

extern "C" __global__ void fill(Shape shape, Strided out, float value) {
    EACH_PLACE(shape, fill_at, out, value);
}

template <int N> INLINE void copy_at(const Place& place, const Strided& x, const Strided& out) {
    put(out, place, get<N>(x, place));
}

extern "C" __global__ void copy(Shape shape, Strided x, Strided out) {
    EACH_PLACE(shape, copy_at, x, out);
}
