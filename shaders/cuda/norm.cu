// RMS norm and layer norm. A row is read again from the cache, so that any width fits.

struct Norm {
    i64 rows, width;
    float eps;
    u32 centered, lanes;
};

INLINE float team_mean(const Norm& norm, float sum) { return team_reduce(SUM, sum) / (float)norm.width; }

// The value subtracted from a row.
template <int N> INLINE float shift_of(const Norm& norm, Array x) {
    if (!norm.centered) return 0.0f;
    float sum = 0.0f;
    EACH_COLUMN(column, norm.width) {
        Pack<N> pack = load_pack<N>(x, column);
        EACH_LANE(lane) sum += pack[lane];
    }
    return team_mean(norm, sum);
}

INLINE float scale_of(const Norm& norm, float squares) { return 1.0f / sqrtf(team_mean(norm, squares) + norm.eps); }

template <int N> INLINE void norm_row(const Norm& norm, Array x, Array weight, Array bias, Array out) {
    float shift = shift_of<N>(norm, x), squares = 0.0f;
    EACH_COLUMN(column, norm.width) {
        Pack<N> pack = load_pack<N>(x, column);
        EACH_LANE(lane) squares += (pack[lane] - shift) * (pack[lane] - shift);
    }
    float scale = scale_of(norm, squares);
    EACH_COLUMN(column, norm.width) {
        Pack<N> pack = load_pack<N>(x, column), factor = load_pack<N>(weight, column);
        Pack<N> term = bias.data ? load_pack<N>(bias, column) : splat<N>(0.0f);
        EACH_LANE(lane) pack[lane] = (pack[lane] - shift) * scale * factor[lane] + term[lane];
        store_pack(out, column, pack);
    }
}

extern "C" __global__ void norm_forward(Norm norm, Array x, Array weight, Array bias, Array out) {
    EACH_ROW(row, norm.rows) {
        BY_LANES(norm.lanes, norm_row, norm, skip(x, row * norm.width), weight, bias, skip(out, row * norm.width));
    }
}

// Returns the row's shift and scale.
template <int N>
INLINE float2 norm_backward_row(const Norm& norm, Array x, Array weight, Array dy, Array dx, bool accumulate) {
    float shift = shift_of<N>(norm, x), squares = 0.0f, projection = 0.0f, sum = 0.0f;
    EACH_COLUMN(column, norm.width) {
        Pack<N> pack = load_pack<N>(x, column), factor = load_pack<N>(weight, column);
        Pack<N> gradient = load_pack<N>(dy, column);
        EACH_LANE(lane) {
            float centered = pack[lane] - shift, dunit = factor[lane] * gradient[lane];
            squares += centered * centered;
            projection += dunit * centered;
            sum += dunit;
        }
    }
    float scale = scale_of(norm, squares), along_row = team_mean(norm, projection) * scale;
    float along_ones = norm.centered ? team_mean(norm, sum) : 0.0f;
    EACH_COLUMN(column, norm.width) {
        Pack<N> pack = load_pack<N>(x, column), factor = load_pack<N>(weight, column);
        Pack<N> gradient = load_pack<N>(dy, column), total = accumulate ? load_pack<N>(dx, column) : splat<N>(0.0f);
        EACH_LANE(lane) {
            float unit = (pack[lane] - shift) * scale;
            total[lane] += scale * (factor[lane] * gradient[lane] - along_ones - unit * along_row);
        }
        store_pack(dx, column, total);
    }
    return make_float2(shift, scale);
}

extern "C" __global__ void norm_backward(
    Norm norm, Array x, Array weight, Array dy, Array dx, float2* moments, bool accumulate) {
    EACH_ROW(row, norm.rows) {
        i64 start = row * norm.width;
        float2 row_moments = BY_LANES(
            norm.lanes, norm_backward_row, norm, skip(x, start), weight, skip(dy, start), skip(dx, start), accumulate);
        if (threadIdx.x == 0) moments[row] = row_moments;
    }
}

template <int N>
INLINE void sum_down(Array x, Array dy, const float2* moments, i64 first, i64 end, i64 width, Array out) {
    Pack<N> total = splat<N>(0.0f);
    for (i64 row = first; row < end; row++) {
        Pack<N> pack = load_pack<N>(x, row * width), gradient = load_pack<N>(dy, row * width);
        float2 row_moments = moments[row];
        EACH_LANE(lane) total[lane] += gradient[lane] * ((pack[lane] - row_moments.x) * row_moments.y);
    }
    store_pack(out, 0, total);
}

// To `[pieces, width]`. Each thread sums a pack of columns over `piece` rows.
extern "C" __global__ void norm_weight_gradient(
    Norm norm, Array x, Array dy, const float2* moments, Array out, i64 pieces, i64 piece) {
    i64 packs = norm.width / norm.lanes;
    EACH_ITEM(i, pieces * packs) {
        i64 part = i, column = split(part, packs) * norm.lanes, end = min((part + 1) * piece, norm.rows);
        BY_LANES(
            norm.lanes, sum_down, skip(x, column), skip(dy, column), moments, part * piece, end, norm.width,
            skip(out, i * norm.lanes));
    }
}
