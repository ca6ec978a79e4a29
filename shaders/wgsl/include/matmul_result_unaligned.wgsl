// Writes 4 sums to the row that begins at `start`, of a result with any strides.

fn finish_row(start: u32, quad: u32, sums: vec4<f32>) {
    var rest = sums;
    for (var column = quad * 4u; column < min(quad * 4u + 4u, p.columns); column++) {
        let index = start + column * p.out_strides.w;
        var before = 0.0;
        if p.accumulate != 0u {
            before = out_get(index);
        }
        out_set(index, rest.x + before);
        rest = rest.yzww;
    }
}
