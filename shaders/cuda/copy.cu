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

template <int N> INLINE void copy_entry_at(i64 i, const Entry& of) {
    store_pack(of.arrays[1], i, load_pack<N>(of.arrays[0], i));
}

// From each entry's first array to its second.
extern "C" __global__ void convert_each(List list) {
    Chunk chunk = own_chunk(list);
    EACH_IN_CHUNK(chunk, copy_entry_at, chunk.of);
}
