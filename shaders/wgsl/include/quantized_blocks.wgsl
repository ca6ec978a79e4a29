// ggml's blocks, as `Quantization` describes them. A block is aligned only to 2 bytes, so it is read
// in half words: its scale, and then its codes. A quad is 4 neighbouring values of a row.
// The kernel supplies `stored_word(row, index)`.

const BLOCK_QUADS = 8u;
// Q4_0 has codes of half a byte, and Q8_0 of a whole one.
const CODE_HALVES = select(16u, 8u, HAS_NIBBLES);

fn half_word(row: u32, index: u32) -> u32 {
    return (stored_word(row, index / 2u) >> (index % 2u * 16u)) & 0xffffu;
}

// `unpack2x16float` may flush subnormals to 0, and real weights often have such scales.
fn from_f16(bits: u32) -> f32 {
    let magnitude = bits & 0x7fffu;
    // The exponent's bias goes from 15 to 127, and that of an infinity or a NaN stays all ones.
    let rebias = select(112u, 224u, magnitude >= 0x7c00u) << 23u;
    let subnormal = bitcast<u32>(f32(magnitude) * 0x1p-24f);
    let widened = select((magnitude << 13u) + rebias, subnormal, magnitude < 0x400u);
    return from_bits(((bits & 0x8000u) << 16u) | widened);
}

fn decode(row: u32, quad: u32) -> vec4<f32> {
    let block = quad / BLOCK_QUADS * (1u + CODE_HALVES);
    // With nibbles, the second half of a block's values is in the high halves of the same bytes.
    let first = quad % BLOCK_QUADS * 2u;
    let at = block + 1u + first % CODE_HALVES;
    let pairs = vec2(half_word(row, at), half_word(row, at + 1u));
    let bytes = (pairs.xxyy >> vec4(0u, 8u, 0u, 8u)) & vec4(0xffu);
    let scale = from_f16(half_word(row, block));
    if HAS_NIBBLES {
        let nibbles = (bytes >> vec4(first / CODE_HALVES * 4u)) & vec4(15u);
        return scale * vec4<f32>(vec4<i32>(nibbles) - 8);
    }
    // Flipping the sign bit of a signed byte adds 128 to it.
    return scale * vec4<f32>(vec4<i32>(bytes ^ vec4(128u)) - 128);
}
