// Widening quantised weights, and thin products that read them as they are stored.

//@use quantized_blocks

fn stored_word(row: u32, index: u32) -> u32 {
    return words_get(row * p.words_strides.z + index);
}

//@kernel dequantize
fn store(start: u32, quad: u32, values: vec4<f32>) {
    out_set(start + quad, values);
}

//@kernel dequantize_unaligned
fn store(start: u32, quad: u32, values: vec4<f32>) {
    for (var lane = 0u; lane < 4u; lane++) {
        out_set(start + 4u * quad + lane, values[lane]);
    }
}

//@kernel dequantize dequantize_unaligned
// A thread for each quad.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let row = thread_index(place) / p.quads;
    let quad = thread_index(place) % p.quads;
    if row < p.rows {
        store(row * p.out_strides.z, quad, decode(row, quad));
    }
}

//@kernel quantized_columns
// Up to 4 rows of `a` times the transposed weight. A team takes each column of the result, and
// decodes the weight's row for it once.
@compute @workgroup_size(THREADS)
fn main(member: Member) {
    let column = team_index(member);
    if column >= p.columns {
        return;
    }
    let a_rows = min(LANE_NUMBERS, vec4(p.rows - 1u)) * p.a_strides.z;
    var sums = vec4(0.0);
    // Every thread takes every round, or FXC refuses the barriers of the next loop.
    for (var done = 0u; done < p.quads; done += TEAM) {
        let quad = done + team_lane(member);
        if quad < p.quads {
            let weights = decode(column, quad);
            let at = a_rows + quad;
            sums.x += dot(a_get(at.x), weights);
            if p.rows > 1u {
                sums.y += dot(a_get(at.y), weights);
                sums.z += dot(a_get(at.z), weights);
                sums.w += dot(a_get(at.w), weights);
            }
        }
    }
    for (var row = 0u; row < p.rows; row++) {
        var sum = team_sum(member, sums.x);
        if team_lane(member) == 0u {
            let index = row * p.out_strides.z + column;
            if p.accumulate != 0u {
                sum += out_get(index);
            }
            out_set(index, sum);
        }
        sums = sums.yzwx;
    }
}
