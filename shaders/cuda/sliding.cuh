// Windows that slide over images, for convolution.cu and pooling.cu.

namespace sliding {

// Tap `t` of window `w` is at `w·stride + t·dilation − padding`. The work is on `windows` of them
// from `first_window` on, and on `places` of the input from `first_place` on.
struct Axis {
    u32 size, kernel, stride, padding, dilation;
    // Only taps a multiple of this apart can meet the same place.
    u32 period;
    u32 first_window, windows, first_place, places;
};

struct Frame {
    Axis down, across;
};

// An element of a stack of images. Its row and column count from the corner of the frame's box.
struct Spot {
    u64 plane;
    u32 row, column;
};

INLINE Spot locate(u64 index, u32 rows, u32 columns) {
    const u64 plane = index / (rows * columns);
    const u32 within = (u32)(index - plane * (rows * columns));
    return Spot{plane, within / columns, within % columns};
}

INLINE u32 input_area(const Frame& frame) {
    return frame.down.size * frame.across.size;
}

INLINE u32 window_count(const Frame& frame) {
    return frame.down.windows * frame.across.windows;
}

INLINE u32 tap_count(const Frame& frame) {
    return frame.down.kernel * frame.across.kernel;
}

// In the padding it is `axis.size` or more, as it wraps around before the start.
INLINE u32 place_of(const Axis& axis, u32 window, u32 tap) {
    return (axis.first_window + window) * axis.stride + tap * axis.dilation - axis.padding;
}

// The taps that meet one place: from `first` up to `end`, a period apart. `first` is in `window`,
// and each next one `step` windows earlier.
struct Taps {
    u32 first, end, window, step;
};

INLINE Taps taps_at(const Axis& axis, u32 place) {
    const u32 padded = axis.first_place + place + axis.padding;
    const u32 first_start = axis.first_window * axis.stride;
    if (padded < first_start) return Taps{0, 0, 0, 0};
    const u32 reach = padded - first_start, last_start = (axis.windows - 1) * axis.stride;
    u32 first = max(reach, last_start) - last_start, end = reach + 1, step = 1;
    if (axis.dilation == 1) {
        first += (reach - first) % axis.stride;
    } else {
        first = (first + axis.dilation - 1) / axis.dilation;
        end = min(axis.kernel, reach / axis.dilation + 1);
        step = (u32)((u64)axis.period * axis.dilation / axis.stride);
        while (first < end && (reach - first * axis.dilation) % axis.stride != 0) first++;
    }
    return Taps{first, min(end, axis.kernel), (reach - first * axis.dilation) / axis.stride, step};
}

// The sum of `term(window, tap)` over the windows that read `at`, with both in row-major order.
// A thread that owns the element can so gather its gradient, and no two write one place.
template <class Term>
INLINE float sum_over_readers(const Frame& frame, Spot at, Term term) {
    const Taps down = taps_at(frame.down, at.row), across = taps_at(frame.across, at.column);
    float sum = 0.0f;
    u32 row = down.window;
    for (u32 i = down.first; i < down.end; i += frame.down.period, row -= down.step) {
        u32 column = across.window;
        for (u32 j = across.first; j < across.end; j += frame.across.period) {
            sum += term(row * frame.across.windows + column, i * frame.across.kernel + j);
            column -= across.step;
        }
    }
    return sum;
}

}  // namespace sliding
