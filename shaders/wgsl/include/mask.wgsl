// The mask of dropout, as `DropoutMask::keeps` defines it. `p.mask` has the key, the first sample,
// the first place plus the second key, and the pitch of the rows.

fn mix_bits(given: vec4<u32>) -> vec4<u32> {
    var bits = (given ^ (given >> vec4(16u))) * 0x85ebca6bu;
    bits = (bits ^ (bits >> vec4(13u))) * 0xc2b2ae35u;
    return bits ^ (bits >> vec4(16u));
}

// Whether each of four elements is kept.
fn mask_keeps(samples: vec4<u32>, rows: vec4<u32>, columns: vec4<u32>) -> vec4<bool> {
    let of_sample = mix_bits(vec4(p.mask.x) ^ mix_bits(p.mask.y + samples));
    return mix_bits(of_sample ^ mix_bits(rows * p.mask.w + columns + p.mask.z)) >= vec4(p.mask_threshold);
}
