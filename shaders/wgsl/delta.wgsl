// The gated delta rule's work on `p.count` chunks of `p.len` tokens: a workgroup for each chunk, and a
// thread for each column of its square matrices. `src/accel/gpu/delta/mod.rs` describes the operands.

//@kernel solve_chunks
// The decays factor out of the triangular system, which is solved without them. A thread uses only
// its own column.
var<workgroup> undecayed: array<f32, THREADS * THREADS>;

// WGSL does not say what `exp` gives far outside its range.
fn decay_of(log_decay: f32) -> f32 {
    return select(exp(log_decay), 0.0, log_decay < -60.0);
}

// Each span's log decays are summed by themselves: a difference of two long sums would lose the small ones.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let column = place.lane;
    if group_index(place.group) >= p.count || column >= p.len {
        return;
    }
    let first_token = group_index(place.group) * p.len;
    var from_start = 0.0;
    var since_column = 0.0;
    for (var row = 0u; row < p.len; row++) {
        let start = (first_token + row) * p.len;
        var solved = f32(row == column);
        if row <= column {
            from_start += log_decay_get(first_token + row);
        } else {
            since_column += log_decay_get(first_token + row);
            var sum = 0.0;
            for (var earlier = 0u; earlier < row; earlier++) {
                sum += key_dots_get(start + earlier) * undecayed[earlier * THREADS + column];
            }
            solved = -beta_get(first_token + row) * sum;
        }
        let decay = select(decay_of(since_column), 0.0, row < column);
        undecayed[row * THREADS + column] = solved;
        inverse_set(start + column, solved * decay);
        decays_set(start + column, decay);
        scores_set(start + column, scores_get(start + column) * decay);
    }
    let factor = 3u * first_token + column;
    factors_set(factor, decay_of(from_start));
    factors_set(factor + p.len, -decay_of(from_start));
    factors_set(factor + 2u * p.len, decay_of(since_column));
}

//@kernel chunk_gradients
// A token's log decay gets the terms of exactly those spans that hold it. The spans that start after
// this column's token lie below the diagonal, and those that start before the chunk lie on it.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let column = place.lane;
    if group_index(place.group) >= p.count || column >= p.len {
        return;
    }
    let first_token = group_index(place.group) * p.len;
    var since_column = dto_end_get(first_token + column);
    var from_start = 0.0;
    for (var done = 0u; done < p.len; done++) {
        let row = p.len - 1u - done;
        let i = (first_token + row) * p.len + column;
        let decay = decays_get(i);
        let dscore = dscores_get(i);
        let beta = beta_get(first_token + row);
        let dsystem = select(0.0, -dsystem_get(i) * decay, row > column);
        let beta_term = dsystem * key_dots_get(i);
        since_column += dscore * scores_get(i) + beta * beta_term;
        from_start += dfrom_start_get(first_token + row);
        dscores_set(i, dscore * decay);
        dsystem_set(i, beta * dsystem);
        key_dots_set(i, beta_term);
        scores_set(i, select(select(0.0, from_start, row == column), since_column, row > column));
    }
}
