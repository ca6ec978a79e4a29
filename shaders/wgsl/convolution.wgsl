// Convolution: patches for a matrix product, and direct kernels for a depthwise one.

//@use sliding

//@kernel unfold
// Each thread copies up to `PIECE` taps of one window. `p.shape` has an image for each piece.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    var at = locate(thread_index(place));
    let first = at.x / p.images * PIECE;
    if at.x >= p.shape.x {
        return;
    }
    at.x %= p.images;
    let size = kernel_size();
    let start = dot(at, p.patches_strides);
    var tap = vec2(first / size.y, first % size.y);
    for (var i = first; i < min(first + PIECE, size.x * size.y); i++) {
        let source = place_of(at.zw, tap);
        var value = 0.0;
        if !is_padding(source) {
            value = x_get(dot(vec4(at.xy, source), p.x_strides));
        }
        patches_set(start + i * p.tap_pitch, value);
        tap = select(vec2(tap.x, tap.y + 1u), vec2(tap.x + 1u, 0u), tap.y + 1u == size.y);
    }
}

//@kernel fold
fn term(at: vec4<u32>, tap: u32) -> f32 {
    return patches_get(dot(at, p.patches_strides) + tap * p.tap_pitch);
}

//@kernel depthwise_input_gradient
fn term(at: vec4<u32>, tap: u32) -> f32 {
    let factor = weight_get(at.y * kernel_size().x * kernel_size().y + tap);
    return factor * dy_get(dot(at, p.dy_strides));
}

//@kernel fold depthwise_input_gradient
// Each thread sums the terms of one element of the input, so none writes another's.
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
            sum += term(vec4(at.xy, window), row * kernel_size().y + column);
        }
    }
    let index = dot(at, p.dx_strides);
    if p.accumulate != 0u {
        sum += dx_get(index);
    }
    dx_set(index, sum);
}

//@kernel depthwise
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let at = locate(thread_index(place));
    if at.x >= p.shape.x {
        return;
    }
    let size = kernel_size();
    var sum = 0.0;
    for (var row = 0u; row < size.x; row++) {
        for (var column = 0u; column < size.y; column++) {
            let source = place_of(at.zw, vec2(row, column));
            if !is_padding(source) {
                let factor = weight_get((at.y * size.x + row) * size.y + column);
                sum += factor * x_get(dot(vec4(at.xy, source), p.x_strides));
            }
        }
    }
    if p.has_bias != 0u {
        sum += bias_get(at.y);
    }
    out_set(dot(at, p.out_strides), sum);
}

//@kernel depthwise_weight_gradient
// Each team sums one tap over one whole plane.
@compute @workgroup_size(THREADS)
fn main(member: Member) {
    let at = locate(team_index(member));
    if at.x >= p.shape.x {
        return;
    }
    let grid = p.windows.zw;
    var sum = 0.0;
    for (var i = team_lane(member); i < grid.x * grid.y; i += TEAM) {
        let window = vec2(i / grid.y, i % grid.y);
        let source = place_of(window, at.zw);
        if !is_padding(source) {
            let factor = dy_get(dot(vec4(at.xy, window), p.dy_strides));
            sum += factor * x_get(dot(vec4(at.xy, source), p.x_strides));
        }
    }
    let total = team_sum(member, sum);
    if team_lane(member) == 0u {
        sums_set(dot(at, p.sums_strides), total);
    }
}
