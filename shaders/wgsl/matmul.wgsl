// Products that tiles do not suit. `a` is `[batch, rows, depth]` and `b` `[batch, columns, depth]`.

fn finish(at: vec3<u32>, sum: f32) {
    let index = dot(at, p.out_strides.yzw);
    var before = 0.0;
    if p.accumulate != 0u {
        before = out_get(index);
    }
    out_set(index, sum + before);
}

//@kernel matmul_elements
// A thread for each element. It adds in the order that the tiles do.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let index = thread_index(place);
    let at = vec3(index / p.columns / p.rows, index / p.columns % p.rows, index % p.columns);
    if at.x >= p.batch {
        return;
    }
    let a_line = dot(at.xy, p.a_strides.yz);
    let b_line = dot(at.xz, p.b_strides.yz);
    var sum = 0.0;
    for (var k = 0u; k < p.depth; k++) {
        sum = fma(a_get(a_line + k * p.a_strides.w), b_get(b_line + k * p.b_strides.w), sum);
    }
    finish(at, sum);
}

//@kernel matmul_columns
// A team for each column, which it reads once for up to 4 rows.
@compute @workgroup_size(THREADS)
fn main(member: Member) {
    let batch = team_index(member) / p.columns;
    let column = team_index(member) % p.columns;
    if batch >= p.batch {
        return;
    }
    let a_lines = batch * p.a_strides.y + min(vec4(0u, 1u, 2u, 3u), vec4(p.rows - 1u)) * p.a_strides.z;
    let b_line = batch * p.b_strides.y + column * p.b_strides.z;
    var sums = vec4(0.0);
    // Every thread takes every round, or FXC refuses the barriers of the next loop.
    for (var done = 0u; done < p.depth / LANES; done += TEAM) {
        let k = done + team_lane(member);
        if k < p.depth / LANES {
            let b = b_get(b_line + k * p.b_strides.w);
            let at = a_lines + k * p.a_strides.w;
            sums.x += lane_sum(a_get(at.x) * b);
            if p.rows > 1u {
                sums.y += lane_sum(a_get(at.y) * b);
                sums.z += lane_sum(a_get(at.z) * b);
                sums.w += lane_sum(a_get(at.w) * b);
            }
        }
    }
    for (var row = 0u; row < p.rows; row++) {
        let sum = team_sum(member, sums.x);
        if team_lane(member) == 0u {
            finish(vec3(batch, row, column), sum);
        }
        sums = sums.yzwx;
    }
}
