// Softmax and cross-entropy, on `rows` rows of `width` elements.

// `exp(x - shift)`, where a masked logit gives 0 even if all are masked.
INLINE float shifted_exp(float x, float shift) { return x == -INF ? 0.0f : expf(x - shift); }

// The largest value of a row that is not NaN, and the sum of the exponentials relative to that. It
// reads the row once, and rescales the sum when the largest changes.
template <int N> INLINE float2 largest_and_total(Array x, i64 width) {
    float largest = -INF, total = 0.0f;
    EACH_COLUMN(column, width) {
        Pack<N> pack = load_pack<N>(x, column);
        float before = largest;
        EACH_LANE(lane) largest = fmaxf(largest, pack[lane]);
        if (largest != before) total *= shifted_exp(before, largest);
        EACH_LANE(lane) total += shifted_exp(pack[lane], largest);
    }
    float of_row = team_reduce(MAX, largest);
    return make_float2(of_row, team_reduce(SUM, total * shifted_exp(largest, of_row)));
}

template <int N> INLINE void softmax_row(Array x, Array out, i64 width, bool logarithm) {
    float2 row = largest_and_total<N>(x, width);
    float log_total = logf(row.y), share = 1.0f / row.y;
    EACH_COLUMN(column, width) {
        Pack<N> pack = load_pack<N>(x, column);
        EACH_LANE(lane) {
            pack[lane] = logarithm ? pack[lane] - row.x - log_total : shifted_exp(pack[lane], row.x) * share;
        }
        store_pack(out, column, pack);
    }
}

extern "C" __global__ void softmax(Array x, Array out, i64 rows, i64 width, bool logarithm, u32 lanes) {
    EACH_ROW(row, rows) {
        BY_LANES(lanes, softmax_row, skip(x, row * width), skip(out, row * width), width, logarithm);
    }
}

template <int N> INLINE void softmax_backward_row(Array y, Array dy, Array dx, i64 width, bool logarithm) {
    float total = 0.0f;
    EACH_COLUMN(column, width) {
        Pack<N> weights = logarithm ? splat<N>(1.0f) : load_pack<N>(y, column), gradient = load_pack<N>(dy, column);
        EACH_LANE(lane) total += weights[lane] * gradient[lane];
    }
    total = team_reduce(SUM, total);
    EACH_COLUMN(column, width) {
        Pack<N> result = load_pack<N>(y, column), gradient = load_pack<N>(dy, column);
        EACH_LANE(lane) {
            float upstream = gradient[lane];
            gradient[lane] = logarithm ? upstream - expf(result[lane]) * total : result[lane] * (upstream - total);
        }
        store_pack(dx, column, gradient);
    }
}

extern "C" __global__ void softmax_backward(
    Array y, Array dy, Array dx, i64 rows, i64 width, bool logarithm, u32 lanes) {
    EACH_ROW(row, rows) {
        i64 start = row * width;
        BY_LANES(lanes, softmax_backward_row, skip(y, start), skip(dy, start), skip(dx, start), width, logarithm);
    }
}

extern "C" __global__ void cross_entropy_statistics(
    Array logits, const u32* targets, Array statistics, i64 rows, i64 width, u32 first_class, u32 lanes) {
    EACH_ROW(row, rows) {
        float2 found = BY_LANES(lanes, largest_and_total, skip(logits, row * width), width);
        if (threadIdx.x == 0) {
            i64 wanted = (i64)targets[row] - first_class;
            store(statistics, row, found.x);
            store(statistics, rows + row, found.y);
            store(statistics, 2 * rows + row, wanted >= 0 && wanted < width ? load(logits, row * width + wanted) : 0.0f);
        }
    }
}

// `wanted` counts from the pack's first class.
template <int N> INLINE void replace_logits(Array logits, i64 wanted, float log_sum_exp, float weight) {
    Pack<N> pack = load_pack<N>(logits, 0);
    EACH_LANE(lane) pack[lane] = (shifted_exp(pack[lane], log_sum_exp) - (wanted == lane ? 1.0f : 0.0f)) * weight;
    store_pack(logits, 0, pack);
}

extern "C" __global__ void cross_entropy_gradient(
    Array logits, const u32* targets, Array log_sum_exp, Array weights, i64 rows, i64 packs, u32 first_class,
    u32 lanes) {
    EACH_ITEM(i, rows * packs) {
        i64 row = i, column = split(row, packs) * lanes, wanted = (i64)targets[row] - first_class - column;
        BY_LANES(lanes, replace_logits, skip(logits, i * lanes), wanted, load(log_sum_exp, row), load(weights, row));
    }
}
