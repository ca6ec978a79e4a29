// Decoding ggml's blocks, as `Quantization` describes them. A block is aligned only to 2 bytes, so
// it is read as u16s: its scale, and then its codes.

#define BLOCK_LEN 32

struct Blocks {
    const u16* first;
    // A row has `count` blocks, and `pitch` u16s lie from one row to the next.
    i64 rows, count, pitch;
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

// The code of `BITS` bits at bit `shift` of a u16. It becomes the low bits of a float of 2^23, which
// is exact and takes one integer instruction; those would otherwise set the kernel's speed.
template <int BITS> INLINE float code_at(u32 codes, int shift) {
    // Q4_0 counts from -8. Q8_0 is signed, and counts from -128 once its top bit is flipped.
    const u32 middle = 1u << (BITS - 1), flip = BITS == 8 ? middle << shift : 0u;
    const float step = 1.0f / (float)(1 << shift);
    const float shifted = __uint_as_float((codes & ((2 * middle - 1) << shift)) ^ (0x4b000000u | flip));
    return shifted * step - ((float)(1 << 23) * step + (float)middle);
}

// The values whose codes are at bit `shift` of `WIDE` bytes.
template <int BITS> INLINE Pack<WIDE> decode(const u16* bytes, int shift, float scale) {
    Pack<WIDE> values;
    UNROLL for (int lane = 0; lane < WIDE; lane++) {
        values[lane] = scale * code_at<BITS>(bytes[lane / 2], lane % 2 * 8 + shift);
    }
    return values;
}

INLINE void store_values(Array out, i64 first, Pack<WIDE> values, bool is_aligned) {
    if (is_aligned) return store_pack(out, first, values);
    UNROLL for (int lane = 0; lane < WIDE; lane++) store(out, first + lane, values[lane]);
}

// Two threads share a block, and each takes a pack of both its halves, since Q4_0 has those in the
// same bytes. A warp reads consecutive blocks, and each pair writes whole sectors of 32 bytes.
template <int BITS> INLINE void widen_blocks(const Blocks& blocks, Array out, bool is_aligned) {
    const int HALF = BLOCK_LEN / 2, BLOCK_U16S = 1 + BLOCK_LEN * BITS / 16;
    EACH_ITEM(i, blocks.rows * blocks.count * 2) {
        i64 row = i >> 1, place = split(row, blocks.count), first = (i >> 1) * BLOCK_LEN + (i & 1) * WIDE;
        const u16* block = blocks.first + row * blocks.pitch + place * BLOCK_U16S;
        const u16* bytes = block + 1 + (i & 1) * (WIDE / 2);
        const float scale = from_f16(block[0]);
        Pack<WIDE> low = decode<BITS>(bytes, 0, scale);
        Pack<WIDE> high = BITS == 4 ? decode<BITS>(bytes, 4, scale) : decode<BITS>(bytes + HALF / 2, 0, scale);
        store_values(out, first, low, is_aligned);
        store_values(out, first + HALF, high, is_aligned);
    }
}

// `out` is contiguous.
extern "C" __global__ void dequantize(Blocks blocks, Array out, bool is_aligned) {
    if (blocks.has_nibbles) widen_blocks<4>(blocks, out, is_aligned); else widen_blocks<8>(blocks, out, is_aligned);
}
