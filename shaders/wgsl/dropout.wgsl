// Dropout. The input and the output have the same strides.
//@use strided
//@use mask

//@kernel dropout
fn element(at: vec4<u32>) {
    let kept = mask_keeps(vec4(at.y), vec4(at.z), at.w * LANES + vec4(0u, 1u, 2u, 3u));
    let i = dot(at, p.x_strides);
    out_set(i, select(V(0.0), x_get(i) * p.mask_scale, first_lanes(kept)));
}
