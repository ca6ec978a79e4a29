// The sample, the key head, the query head of its group and the position of a row.
fn place_of_row(row: u32) -> vec4<u32> {
    let head = row / p.sizes.w;
    let key_head = head / p.sizes.z;
    return vec4(key_head / p.sizes.y, key_head % p.sizes.y, head % p.sizes.z, row % p.sizes.w);
}
