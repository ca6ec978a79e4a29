// Decoding ggml's blocks, as `Quantization` describes them. A block is aligned only to 2 bytes, so
// it is read as u16s: its scale, and then its codes.

#define BLOCK_LEN 32

struct Blocks {
    const u16* first;
    // A row has `packs` packs of `WIDE` values, and `pitch` u16s lie from one row to the next.
    i64 rows, packs, pitch;
    // Q4_0 has codes of half a byte, and Q8_0 of a whole one.
    u32 has_nibbles;
};

// NVRTC has no header for f16. Real weights often have subnormal scales.
INLINE float from_f16(u32 bits) {
    const u32 magnitude = bits & 0x7fffu, sign = (bits & 0x8000u) << 16;
    // The exponent's bias goes from 15 to 127, and that of an infinity or a NaN stays all ones.
    const u32 rebias = (magnitude >= 0x7c00u ? 224u : 112u) << 23;
    const u32 subnormal = __float_as_uint((float)magnitude * (1.0f / (1 << 24)));
    return __uint_as_float(sign | (magnitude < 0x400u ? subnormal : (magnitude << 13) + rebias));
}

INLINE Pack<WIDE> decode(const Blocks& blocks, i64 row, i64 pack) {
    const u32 code_bytes = blocks.has_nibbles ? BLOCK_LEN / 2 : BLOCK_LEN;
    const u16* block = blocks.first + row * blocks.pitch + pack / (BLOCK_LEN / WIDE) * (1 + code_bytes / 2);
    const u32 first = (u32)(pack % (BLOCK_LEN / WIDE)) * WIDE;
    // With nibbles, the second half of a block's values is in the high halves of the same bytes.
    const bool is_high = first >= code_bytes;
    const u16* codes = block + 1 + (is_high ? first - code_bytes : first) / 2;
    const float scale = from_f16(block[0]);
    Pack<WIDE> values;
    UNROLL for (int lane = 0; lane < WIDE; lane++) {
        const int byte = (codes[lane / 2] >> (lane % 2 * 8)) & 0xff;
        const int nibble = is_high ? byte >> 4 : byte & 15;
        values[lane] = scale * (float)(blocks.has_nibbles ? nibble - 8 : (int)(signed char)byte);
    }
    return values;
}

// `out` is contiguous.
extern "C" __global__ void dequantize(Blocks blocks, Array out, u32 is_aligned) {
    EACH_ITEM(i, blocks.rows * blocks.packs) {
        i64 row = i, pack = split(row, blocks.packs);
        Pack<WIDE> values = decode(blocks, row, pack);
        if (is_aligned) {
            store_pack(out, i * WIDE, values);
        } else {
            UNROLL for (int lane = 0; lane < WIDE; lane++) store(out, i * WIDE + lane, values[lane]);
        }
    }
}
