// Reductions of pieces of at most `p.piece`. The host then reduces the pieces' results.

const SUM = 0u;
const MAX = 1u;
const MIN = 2u;
const SUM_OF_SQUARES = 3u;
const ADDS = OP == SUM || OP == SUM_OF_SQUARES;

// The minimum is minus the maximum of the negatives.
const SIGN = select(1.0, -1.0, OP == MIN);

//@kernel reduce_rows
@compute @workgroup_size(THREADS)
fn main(member: Member) {
    let index = team_index(member);
    if index >= p.rows * p.pieces {
        return;
    }
    let row = index / p.pieces;
    let first = index % p.pieces * p.piece;
    var sum = V(0.0);
    var largest = Bits(LOWEST_KEY);
    for (var i = first + team_lane(member); i < min(first + p.piece, p.width); i += TEAM) {
        let x = x_get(row * p.x_pitch + i);
        sum += select(x, x * x, OP == SUM_OF_SQUARES);
        largest = max(largest, order_key(x * SIGN));
    }
    var result: f32;
    if ADDS {
        result = team_sum(member, lane_sum(sum));
    } else {
        result = SIGN * from_order_key(team_max(member, lane_max(largest)));
    }
    if team_lane(member) == 0u {
        out_set(row * p.out_pitch + index % p.pieces, result);
    }
}

//@kernel reduce_columns
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let index = thread_index(place);
    if index >= p.count {
        return;
    }
    let at = vec3(index / p.inner / p.pieces, index / p.inner % p.pieces, index % p.inner);
    let first = at.y * p.piece;
    var result = x_get(dot(vec3(at.x, first, at.z), p.x_strides.yzw));
    for (var i = first + 1u; i < min(first + p.piece, p.length); i++) {
        let x = x_get(dot(vec3(at.x, i, at.z), p.x_strides.yzw));
        if ADDS {
            result += x;
        } else {
            result = select(result, x, order_key(x * SIGN) > order_key(result * SIGN));
        }
    }
    out_set(dot(at, p.out_strides.yzw), result);
}
