// Max and average pooling. A winner is `row·p.width + column` in the whole image.

//@use sliding

//@kernel max_pool average_pool
// The part of a window that is not padding, within the input's box.
struct Span {
    first: vec2<u32>,
    size: vec2<u32>,
}

fn span_of(window: vec2<u32>) -> Span {
    let start = (p.windows.xy + window) * stride();
    let first = max(start, padding()) - padding();
    let end = min(start + kernel_size() - padding(), p.places.zw);
    return Span(first - p.places.xy, end - first);
}

// Element `i` of a span, in row-major order.
fn place_in(span: Span, i: u32) -> vec2<u32> {
    return span.first + vec2(i / span.size.y, i % span.size.y);
}

fn element(at: vec4<u32>, span: Span, i: u32) -> f32 {
    return x_get(dot(vec4(at.xy, place_in(span, i)), p.x_strides));
}

//@kernel max_pool
const NAN_KEY = 0xffffffffu;

// Like `order_key`, but the two zeros are equal.
fn key_of(x: f32) -> u32 {
    let key = order_key(x);
    return select(key, 0x80000000u, key == 0x7fffffffu);
}

@compute @workgroup_size(THREADS)
fn main(member: Member) {
    let at = locate(team_index(member));
    if at.x >= p.shape.x {
        return;
    }
    let span = span_of(at.zw);
    var best = 0u;
    var local_winner = 0u;
    for (var i = team_lane(member); i < span.size.x * span.size.y; i += TEAM) {
        let key = key_of(element(at, span, i));
        if key > best || key == NAN_KEY {
            best = key;
            local_winner = i;
        }
    }
    // The last NaN wins, and otherwise the first of equals, whose flipped index is the largest.
    let largest = team_max(member, best);
    let flip = select(0xffffffffu, 0u, largest == NAN_KEY);
    let winner = team_max(member, select(0u, local_winner ^ flip, best == largest)) ^ flip;
    if team_lane(member) == 0u {
        let place = p.places.xy + place_in(span, winner);
        let index = dot(at, p.out_strides);
        out_set(index, element(at, span, winner));
        winners_set(index, place.x * p.width + place.y);
    }
}

//@kernel average_pool
@compute @workgroup_size(THREADS)
fn main(member: Member) {
    let at = locate(team_index(member));
    if at.x >= p.shape.x {
        return;
    }
    let span = span_of(at.zw);
    var sum = 0.0;
    for (var i = team_lane(member); i < span.size.x * span.size.y; i += TEAM) {
        sum += element(at, span, i);
    }
    let total = team_sum(member, sum);
    if team_lane(member) == 0u {
        out_set(dot(at, p.out_strides), total / f32(kernel_size().x * kernel_size().y));
    }
}

//@kernel max_pool_backward
fn share(index: u32, place: vec2<u32>) -> f32 {
    return select(0.0, dy_get(index), winners_get(index) == place.x * p.width + place.y);
}

//@kernel average_pool_backward
fn share(index: u32, place: vec2<u32>) -> f32 {
    return dy_get(index) / f32(kernel_size().x * kernel_size().y);
}

//@kernel max_pool_backward average_pool_backward
// Each thread sums the shares of one element of the input, so none writes another's.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let at = locate(thread_index(place));
    if at.x >= p.shape.x {
        return;
    }
    let taps = taps_at(at.zw);
    var sum = 0.0;
    for (var row = taps.first.x; row < taps.end.x; row += taps.step.x) {
        for (var column = taps.first.y; column < taps.end.y; column += taps.step.y) {
            let window = window_of(taps, vec2(row, column));
            sum += share(dot(vec4(at.xy, window), p.dy_strides), p.places.xy + at.zw);
        }
    }
    let index = dot(at, p.dx_strides);
    if p.accumulate != 0u {
        sum += dx_get(index);
    }
    dx_set(index, sum);
}
