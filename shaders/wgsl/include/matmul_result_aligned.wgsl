// Writes 4 sums to the row that begins at `start`, of a result that moves as vectors.

fn finish_row(start: u32, quad: u32, sums: vec4<f32>) {
    if quad * 4u < p.columns {
        var before = vec4(0.0);
        if p.accumulate != 0u {
            before = out_get(start + quad);
        }
        out_set(start + quad, sums + before);
    }
}
