// Part of every kernel. The host adds the constants, the parameters `p` and, for each operand `x`,
// `x_get(index)` and `x_set(index, value)`, which hide its element type.

// A constant expression may not be infinite.
fn from_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits);
}

fn infinity() -> f32 {
    return from_bits(0x7f800000u);
}

// By its bits, since fast-math removes `x != x`.
fn is_nan(x: V) -> Flags {
    return (bitcast<Bits>(x) & Bits(0x7fffffffu)) > Bits(0x7f800000u);
}

// Unsigned integers that are ordered as the floats are, with NaN above all.
fn order_key(x: V) -> Bits {
    let bits = bitcast<Bits>(x);
    let key = select(bits | Bits(0x80000000u), ~bits, bits >= Bits(0x80000000u));
    return select(key, Bits(0xffffffffu), is_nan(x));
}

fn from_order_key(key: u32) -> f32 {
    return from_bits(select(~key, key & 0x7fffffffu, key >= 0x80000000u));
}

const LOWEST_KEY = 0x007fffffu;

fn to_bf16(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    let rounded = (bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u;
    return select(rounded, 0x7fc0u, (bits & 0x7fffffffu) > 0x7f800000u);
}

fn pack_bf16(x: vec4<f32>) -> vec2<u32> {
    return vec2(to_bf16(x.x) | (to_bf16(x.y) << 16u), to_bf16(x.z) | (to_bf16(x.w) << 16u));
}

fn unpack_bf16(pairs: vec2<u32>) -> vec4<f32> {
    let low = pairs << vec2(16u);
    let high = pairs & vec2(0xffff0000u);
    return bitcast<vec4<f32>>(vec4(low.x, high.x, low.y, high.y));
}

// The grid has two dimensions, since one holds only 65,535 workgroups. Its last few may be idle.
fn group_index(id: vec3<u32>) -> u32 {
    return id.y * p.grid_width + id.x;
}

struct Place {
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) lane: u32,
}

fn thread_index(place: Place) -> u32 {
    return group_index(place.group) * THREADS + place.lane;
}
