// ggml's blocks, as `Quantization` describes them. A block is aligned only to 2 bytes, so it is read
// in half words. A quad is 4 neighbouring values of a row.
// The kernel supplies `stored_word(row, index)`, and the host `FORMAT`.

// As `shader_id` numbers them. Any other is Q4_0.
const Q4_1 = 3u;
const Q5_0 = 6u;
const Q5_1 = 7u;
const Q8_0 = 8u;
const Q4_K = 12u;
const Q5_K = 13u;
const Q6_K = 14u;

// A run is 32 values. A block of a K format has 8 runs, and any other block is one.
const RUN_QUADS = 8u;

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

// The 4 bytes from the even byte `start` of a row on.
fn four_bytes(row: u32, start: u32) -> vec4<u32> {
    let pairs = vec2(half_word(row, start / 2u), half_word(row, start / 2u + 1u));
    return (pairs.xxyy >> vec4(0u, 8u, 0u, 8u)) & vec4(0xffu);
}

fn byte_at(row: u32, index: u32) -> u32 {
    return (stored_word(row, index / 4u) >> (index % 4u * 8u)) & 0xffu;
}

fn f16_at(row: u32, start: u32) -> f32 {
    return from_f16(half_word(row, start / 2u));
}

// The field with `mask` at bit `shift` of each of 4 bytes.
fn fields(row: u32, start: u32, shift: u32, mask: u32) -> vec4<u32> {
    return (four_bytes(row, start) >> vec4(shift)) & vec4(mask);
}

// Each of these gives the 4 values from element `first` of run `run` of a row on.

fn decode_q8_0(row: u32, run: u32, first: u32) -> vec4<f32> {
    // Flipping the sign bit of a signed byte adds 128 to it.
    let codes = four_bytes(row, run * 34u + 2u + first) ^ vec4(128u);
    return f16_at(row, run * 34u) * vec4<f32>(vec4<i32>(codes) - 128);
}

// Q4_0, Q4_1, Q5_0 and Q5_1.
fn decode_nibbles(row: u32, run: u32, first: u32) -> vec4<f32> {
    let has_minimum = FORMAT == Q4_1 || FORMAT == Q5_1;
    let has_fifth_bits = FORMAT == Q5_0 || FORMAT == Q5_1;
    let header = select(2u, 4u, has_minimum) + select(0u, 4u, has_fifth_bits);
    let block = run * (header + 16u);
    var codes = fields(row, block + header + first % 16u, first / 16u * 4u, 15u);
    if has_fifth_bits {
        let bits = byte_at(row, block + header + first / 8u - 4u) >> (first % 8u);
        codes |= ((vec4(bits) >> vec4(0u, 1u, 2u, 3u)) & vec4(1u)) << vec4(4u);
    }
    if has_minimum {
        return f16_at(row, block) * vec4<f32>(codes) + f16_at(row, block + 2u);
    }
    return f16_at(row, block) * vec4<f32>(vec4<i32>(codes) - select(8, 16, has_fifth_bits));
}

// Q4_K and Q5_K.
fn decode_with_offsets(row: u32, run: u32, first: u32) -> vec4<f32> {
    let header = select(16u, 48u, FORMAT == Q5_K);
    let block = run / 8u * (header + 128u);
    let index = run % 8u;
    let at = block + index % 4u;
    let own = vec2(byte_at(row, at + 4u), byte_at(row, at + 8u));
    let nibbles = (vec2(byte_at(row, at + 12u)) >> vec2(0u, 4u)) & vec2(15u);
    let factors = select(nibbles | ((own >> vec2(6u)) << vec2(4u)), own & vec2(63u), index < 4u);
    var codes = fields(row, block + header + index / 2u * 32u + first, index % 2u * 4u, 15u);
    if FORMAT == Q5_K {
        codes |= fields(row, block + 16u + first, index, 1u) << vec4(4u);
    }
    let scale = f16_at(row, block) * f32(factors.x);
    return scale * vec4<f32>(codes) - f16_at(row, block + 2u) * f32(factors.y);
}

fn decode_q6_k(row: u32, run: u32, first: u32) -> vec4<f32> {
    let block = run / 8u * 210u;
    let index = run % 8u;
    let low = fields(row, block + index / 4u * 64u + index % 2u * 32u + first, index % 4u / 2u * 4u, 15u);
    let high = fields(row, block + 128u + index / 4u * 32u + first, index % 4u * 2u, 3u);
    let factor = i32(byte_at(row, block + 192u + 2u * index + first / 16u) ^ 128u) - 128;
    let scale = f16_at(row, block + 208u) * f32(factor);
    return scale * vec4<f32>(vec4<i32>(low | (high << vec4(4u))) - 32);
}

fn decode(row: u32, quad: u32) -> vec4<f32> {
    let run = quad / RUN_QUADS;
    let first = quad % RUN_QUADS * 4u;
    if FORMAT == Q8_0 {
        return decode_q8_0(row, run, first);
    }
    if FORMAT == Q6_K {
        return decode_q6_k(row, run, first);
    }
    if FORMAT == Q4_K || FORMAT == Q5_K {
        return decode_with_offsets(row, run, first);
    }
    return decode_nibbles(row, run, first);
}
