// RMS norm and layer norm, on `p.rows` rows of `p.width` vectors.

//@kernel norm norm_backward
// The value subtracted from a row, and the factor that then normalises it.
fn shift_and_scale(member: Member, start: u32) -> vec2<f32> {
    let count = f32(p.width * LANES);
    var mean = 0.0;
    if CENTERED {
        var sum = V(0.0);
        for (var i = team_lane(member); i < p.width; i += TEAM) {
            sum += x_get(start + i);
        }
        mean = team_sum(member, lane_sum(sum)) / count;
    }
    var squares = V(0.0);
    for (var i = team_lane(member); i < p.width; i += TEAM) {
        let centered = x_get(start + i) - mean;
        squares += centered * centered;
    }
    return vec2(mean, 1.0 / sqrt(team_sum(member, lane_sum(squares)) / count + p.eps));
}

//@kernel norm
@compute @workgroup_size(THREADS)
fn main(member: Member) {
    if team_index(member) >= p.rows {
        return;
    }
    let start = team_index(member) * p.width;
    let row = shift_and_scale(member, start);
    for (var i = team_lane(member); i < p.width; i += TEAM) {
        var result = (x_get(start + i) - row.x) * row.y * weight_get(i);
        if HAS_BIAS {
            result += bias_get(i);
        }
        out_set(start + i, result);
    }
}

//@kernel norm_backward
@compute @workgroup_size(THREADS)
fn main(member: Member) {
    let index = team_index(member);
    if index >= p.rows {
        return;
    }
    let start = index * p.width;
    let row = shift_and_scale(member, start);
    var projection = V(0.0);
    var sum = V(0.0);
    for (var i = team_lane(member); i < p.width; i += TEAM) {
        let dunit = weight_get(i) * dy_get(start + i);
        projection += dunit * (x_get(start + i) - row.x);
        sum += dunit;
    }
    let count = f32(p.width * LANES);
    let along_row = team_sum(member, lane_sum(projection)) * row.y / count;
    var along_ones = 0.0;
    if CENTERED {
        along_ones = team_sum(member, lane_sum(sum)) / count;
    }
    for (var i = team_lane(member); i < p.width; i += TEAM) {
        let unit = (x_get(start + i) - row.x) * row.y;
        var gradient = row.y * (weight_get(i) * dy_get(start + i) - along_ones - unit * along_row);
        if p.accumulate != 0u {
            gradient += dx_get(start + i);
        }
        dx_set(start + i, gradient);
    }
    if team_lane(member) == 0u {
        moments_set(2u * index, row.x);
        moments_set(2u * index + 1u, row.y);
    }
}

//@kernel norm_weight_gradient
// Each thread sums one column over a piece of the rows.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let index = thread_index(place);
    let first = index / p.width * p.piece;
    if first >= p.rows {
        return;
    }
    var sum = V(0.0);
    for (var row = first; row < min(first + p.piece, p.rows); row++) {
        let i = row * p.width + index % p.width;
        sum += dy_get(i) * ((x_get(i) - moments_get(2u * row)) * moments_get(2u * row + 1u));
    }
    out_set(index, sum);
}
