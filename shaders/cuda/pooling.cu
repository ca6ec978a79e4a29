// Max and average pooling. Forward, a team of one thread or of one warp takes each window.

using namespace sliding;

// The part of a window that is not padding.
struct Span {
    u32 corner, columns, count;
};

INLINE uint2 start_and_length(const Axis& axis, u32 window) {
    const u32 start = max(window * axis.stride, axis.padding) - axis.padding;
    const u32 end = min(window * axis.stride + axis.kernel - axis.padding, axis.size);
    return make_uint2(start, end - start);
}

INLINE Span span_of(const Frame& frame, Spot window) {
    const uint2 rows = start_and_length(frame.down, window.row);
    const uint2 columns = start_and_length(frame.across, window.column);
    return Span{rows.x * frame.across.size + columns.x, columns.y, rows.y * columns.y};
}

// The place in its plane of a span's element `i`, in row-major order.
INLINE u32 place_in(const Frame& frame, Span span, u32 i) {
    return span.corner + i / span.columns * frame.across.size + i % span.columns;
}

struct Candidate {
    float value;
    u32 place;
};

// The last NaN wins, and otherwise the first of the largest.
INLINE Candidate better(Candidate a, Candidate b) {
    if (isnan(a.value)) return isnan(b.value) && b.place > a.place ? b : a;
    return a.value > b.value || (a.value == b.value && a.place < b.place) ? a : b;
}

extern "C" __global__ void max_pool(Frame frame, u64 count, Array x, Array out,
                                    u32* __restrict__ winners) {
    EACH_ROW(index, count) {
        const Spot window = locate(index, frame.down.windows, frame.across.windows);
        const Span span = span_of(frame, window);
        const u64 plane = window.plane * input_area(frame);
        Candidate best{load(x, plane + span.corner), span.corner};
        for (u32 i = 1 + threadIdx.x; i < span.count; i += blockDim.x) {
            const u32 place = place_in(frame, span, i);
            best = better(best, Candidate{load(x, plane + place), place});
        }
        for (u32 distance = blockDim.x / 2; distance > 0; distance /= 2) {
            const float value = __shfl_xor_sync(0xffffffffu, best.value, distance);
            const u32 place = __shfl_xor_sync(0xffffffffu, best.place, distance);
            best = better(best, Candidate{value, place});
        }
        if (threadIdx.x == 0) {
            store(out, index, best.value);
            winners[index] = best.place;
        }
    }
}

extern "C" __global__ void average_pool(Frame frame, u64 count, Array x, Array out) {
    EACH_ROW(index, count) {
        const Spot window = locate(index, frame.down.windows, frame.across.windows);
        const Span span = span_of(frame, window);
        const u64 plane = window.plane * input_area(frame);
        float sum = 0.0f;
        for (u32 i = threadIdx.x; i < span.count; i += blockDim.x) {
            sum += load(x, plane + place_in(frame, span, i));
        }
        if (blockDim.x > 1) sum = warp_reduce(SUM, sum);
        if (threadIdx.x == 0) store(out, index, sum / (float)tap_count(frame));
    }
}

// Of a maximum if there are `winners`, and else of an average.
extern "C" __global__ void pool_backward(Frame frame, u64 count, const u32* __restrict__ winners,
                                         Array dy, bool accumulate, Array dx) {
    EACH_ITEM(index, count) {
        const Spot at = locate(index, frame.down.places, frame.across.places);
        const u64 plane = at.plane * window_count(frame);
        const u32 place = at.row * frame.across.size + at.column;
        float sum = sum_over_readers(frame, at, [&](u32 window, u32) {
            return !winners || winners[plane + window] == place ? load(dy, plane + window) : 0.0f;
        });
        if (!winners) sum /= (float)tap_count(frame);
        store(dx, index, accumulate ? load(dx, index) + sum : sum);
    }
}
