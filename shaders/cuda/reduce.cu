// Reductions. A long one is cut into `pieces` of `piece` steps, whose results the host reduces again.

template <int N> INLINE void absorb(u32 op, Pack<N>& total, Pack<N> terms) {
    EACH_LANE(lane) total[lane] = combine(op, total[lane], terms[lane]);
}

template <int N> INLINE float reduce_run(u32 op, Array x, i64 length) {
    Pack<N> total = splat<N>(identity(op));
    EACH_COLUMN(column, length) absorb(op, total, load_pack<N>(x, column));
    float local_total = identity(op);
    EACH_LANE(lane) local_total = combine(op, local_total, total[lane]);
    return team_reduce(op, local_total);
}

// `[outer, length]` to `[outer, pieces]`. A team takes each result.
extern "C" __global__ void reduce_rows(
    Array x, Array out, i64 outer, i64 length, i64 pieces, i64 piece, u32 op, u32 lanes) {
    EACH_ROW(result, outer * pieces) {
        i64 row = result, start = split(row, pieces) * piece;
        float total = BY_LANES(lanes, reduce_run, op, skip(x, row * length + start), min(piece, length - start));
        if (threadIdx.x == 0) store(out, result, total);
    }
}

template <int N> INLINE void reduce_down(u32 op, Array x, i64 steps, i64 pitch, Array out) {
    Pack<N> total = splat<N>(identity(op));
    for (i64 step = 0; step < steps; step++) absorb(op, total, load_pack<N>(x, step * pitch));
    store_pack(out, 0, total);
}

// `[outer, length, inner]` to `[outer, pieces, inner]`. A thread takes each pack of results.
extern "C" __global__ void reduce_columns(
    Array x, Array out, i64 outer, i64 length, i64 inner, i64 pieces, i64 piece, u32 op, u32 lanes) {
    i64 packs = inner / lanes;
    EACH_ITEM(result, outer * pieces * packs) {
        i64 block = result, column = split(block, packs) * lanes, start = split(block, pieces) * piece;
        Array first = skip(x, (block * length + start) * inner + column);
        BY_LANES(lanes, reduce_down, op, first, min(piece, length - start), inner, skip(out, result * lanes));
    }
}

template <int N> INLINE void add_squares(i64 i, Array x, float& total) {
    Pack<N> pack = load_pack<N>(x, i);
    EACH_LANE(lane) total += pack[lane] * pack[lane];
}

// One sum for each chunk.
extern "C" __global__ void sum_squares(List list, float* sums) {
    Chunk chunk = own_chunk(list);
    float total = 0.0f;
    EACH_IN_CHUNK(chunk, add_squares, chunk.of.arrays[0], total);
    total = team_reduce(SUM, total);
    if (threadIdx.x == 0) sums[blockIdx.x] = total;
}
