// Windows that slide over images. A `vec2` is a row and a column of a whole image or result.
//
// The input's operands hold the box `p.places`, and the result's the box `p.windows`: `xy` is a
// box's first corner, and `zw` is just past its last. The work is spread over `p.shape`.

fn kernel_size() -> vec2<u32> {
    return p.kernel_and_stride.xy;
}

fn stride() -> vec2<u32> {
    return p.kernel_and_stride.zw;
}

fn padding() -> vec2<u32> {
    return p.padding_and_dilation.xy;
}

fn dilation() -> vec2<u32> {
    return p.padding_and_dilation.zw;
}

// The image, channel, row and column within `p.shape`. Past its end, the image is too large.
fn locate(index: u32) -> vec4<u32> {
    let row = index / p.shape.w;
    let plane = row / p.shape.z;
    return vec4(plane / p.shape.y, plane % p.shape.y, row % p.shape.z, index % p.shape.w);
}

// Where `tap` of a window is in the input's box. Before its start, it wraps around.
fn place_of(window: vec2<u32>, tap: vec2<u32>) -> vec2<u32> {
    return (p.windows.xy + window) * stride() + tap * dilation() - padding() - p.places.xy;
}

fn is_padding(place: vec2<u32>) -> bool {
    return any(place >= p.places.zw - p.places.xy);
}

// The taps that meet one place: from `first` up to `end`, `step` apart.
struct Taps {
    padded: vec2<u32>,
    first: vec2<u32>,
    end: vec2<u32>,
    step: vec2<u32>,
}

// The first tap from `low` on that meets `padded` on one axis, or else `end` or more.
fn first_tap(padded: u32, low: u32, end: u32, step: u32, gap: u32, period: u32) -> u32 {
    if gap == 1u {
        return low + (padded - low) % step;
    }
    for (var tap = low; tap < min(end, low + period); tap++) {
        if (padded - tap * gap) % step == 0u {
            return tap;
        }
    }
    return end;
}

fn taps_at(place: vec2<u32>) -> Taps {
    let padded = p.places.xy + place + padding();
    let first_start = p.windows.xy * stride();
    let last_start = (p.windows.zw - 1u) * stride();
    let low = (max(padded, last_start) - last_start + dilation() - 1u) / dilation();
    let reached = min(kernel_size(), (padded - first_start) / dilation() + 1u);
    let end = select(reached, vec2(0u), padded < first_start);
    let period = p.period.zw;
    let row = first_tap(padded.x, low.x, end.x, stride().x, dilation().x, period.x);
    let column = first_tap(padded.y, low.y, end.y, stride().y, dilation().y, period.y);
    return Taps(padded, vec2(row, column), end, period);
}

// The window, within the result's box, that has the place at `tap`.
fn window_of(taps: Taps, tap: vec2<u32>) -> vec2<u32> {
    return (taps.padded - tap * dilation()) / stride() - p.windows.xy;
}
