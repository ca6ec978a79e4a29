// Softmax and cross-entropy. A team takes each of `p.rows` rows of `p.width` vectors.

// `exp(x - shift)`, where a masked logit gives 0 even if all are masked.
fn shifted_exp(x: V, shift: f32) -> V {
    let masked = bitcast<Bits>(x) == Bits(0xff800000u);
    return select(select(exp(x - shift), x - shift, is_nan(x - shift)), V(0.0), masked);
}

//@kernel softmax cross_entropy_statistics
// The largest value of a row that is not NaN, and the sum of the exponentials relative to that.
fn largest_and_total(member: Member, start: u32) -> vec2<f32> {
    var keys = Bits(LOWEST_KEY);
    for (var i = team_lane(member); i < p.width; i += TEAM) {
        let x = x_get(start + i);
        keys = select(max(keys, order_key(x)), keys, is_nan(x));
    }
    let largest = from_order_key(team_max(member, lane_max(keys)));
    var total = V(0.0);
    for (var i = team_lane(member); i < p.width; i += TEAM) {
        total += shifted_exp(x_get(start + i), largest);
    }
    return vec2(largest, team_sum(member, lane_sum(total)));
}

//@kernel softmax
@compute @workgroup_size(THREADS)
fn main(member: Member) {
    if team_index(member) >= p.rows {
        return;
    }
    let start = team_index(member) * p.width;
    let row = largest_and_total(member, start);
    for (var i = team_lane(member); i < p.width; i += TEAM) {
        let x = x_get(start + i);
        if LOG {
            // Adding the product passes on a NaN that `log` might drop.
            out_set(start + i, x - row.x - (log(row.y) + row.y * p.zero));
        } else {
            out_set(start + i, shifted_exp(x, row.x) / row.y);
        }
    }
}

//@kernel softmax_backward
@compute @workgroup_size(THREADS)
fn main(member: Member) {
    if team_index(member) >= p.rows {
        return;
    }
    let start = team_index(member) * p.width;
    var local_total = V(0.0);
    for (var i = start + team_lane(member); i < start + p.width; i += TEAM) {
        local_total += select(y_get(i) * dy_get(i), dy_get(i), LOG);
    }
    let total = team_sum(member, lane_sum(local_total));
    for (var i = start + team_lane(member); i < start + p.width; i += TEAM) {
        let y = y_get(i);
        dx_set(i, select(y * (dy_get(i) - total), dy_get(i) - shifted_exp(y, 0.0) * total, LOG));
    }
}

//@kernel cross_entropy_statistics
@compute @workgroup_size(THREADS)
fn main(member: Member) {
    let row = team_index(member);
    if row >= p.rows {
        return;
    }
    let found = largest_and_total(member, row * p.width);
    if team_lane(member) == 0u {
        let wanted = targets_get(row) - p.first_class;
        var logit = 0.0;
        if targets_get(row) >= p.first_class && wanted < p.width * LANES {
            let near = x_get(row * p.width + wanted / LANES);
            logit = lane_sum(select(V(0.0), near, LANE_NUMBERS == Bits(wanted % LANES)));
        }
        largest_set(row, found.x);
        total_set(row, found.y);
        logit_set(row, logit);
    }
}

//@kernel cross_entropy_gradient
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let i = thread_index(place);
    let row = i / p.width;
    if row >= p.rows {
        return;
    }
    let wanted = targets_get(row);
    let classes = i % p.width * LANES + LANE_NUMBERS;
    let is_target = (classes == Bits(wanted - p.first_class)) & Flags(wanted >= p.first_class);
    let probability = shifted_exp(x_get(i), log_sum_exp_get(row));
    x_set(i, (probability - select(V(0.0), V(1.0), is_target)) * weights_get(row));
}
