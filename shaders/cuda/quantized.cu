// Decoding ggml's blocks, as `Quantization` describes them. A block is aligned only to 2 bytes, so
// it is read as u16s.

#define BLOCK_LEN 32

// As `shader_id` numbers them.
enum { Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q4_K = 12, Q5_K = 13, Q6_K = 14 };

struct Blocks {
    const u16* first;
    // A row has `count` runs of 32 values, and `pitch` u16s lie from one row to the next.
    i64 rows, count, pitch;
    u32 format;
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

INLINE u32 byte_at(const u16* block, int index) { return block[index / 2] >> (index % 2 * 8) & 0xffu; }

// Elements `first` to `first + WIDE` of run `run` of a row, for the formats that only files hold.
template <int FORMAT> INLINE Pack<WIDE> decode_pack(const u16* row, i64 run, int first) {
    const bool IS_LONG = FORMAT >= Q4_K;
    const int BYTES = FORMAT == Q4_1 ? 20 : FORMAT == Q5_0 ? 22 : FORMAT == Q5_1 ? 24
                    : FORMAT == Q4_K ? 144 : FORMAT == Q5_K ? 176 : 210;
    const u16* block = row + (IS_LONG ? run >> 3 : run) * (BYTES / 2);
    const int index = (int)(run & 7);
    // A value is `scale * (code - zero) + offset`. The codes' low 4 bits are in the bytes from `low` on.
    float scale, offset = 0.0f;
    int low, shift;
    if (!IS_LONG) {
        scale = from_f16(block[0]);
        if (FORMAT != Q5_0) offset = from_f16(block[1]);
        low = BYTES - 16 + first % 16, shift = first / 16 * 4;
    } else if (FORMAT == Q6_K) {
        scale = from_f16(block[104]) * (float)((int)(byte_at(block, 192 + 2 * index + first / 16) ^ 128u) - 128);
        low = index / 4 * 64 + index % 2 * 32 + first, shift = index % 4 / 2 * 4;
    } else {
        const u32 of_scale = byte_at(block, 4 + index % 4), of_offset = byte_at(block, 8 + index % 4);
        const u32 shared = byte_at(block, 12 + index % 4);
        scale = from_f16(block[0]) * (float)(index < 4 ? of_scale & 63u : (shared & 15u) | of_scale >> 6 << 4);
        offset = -from_f16(block[1]) * (float)(index < 4 ? of_offset & 63u : shared >> 4 | of_offset >> 6 << 4);
        low = BYTES - 128 + index / 2 * 32 + first, shift = index % 2 * 4;
    }
    const int zero = FORMAT == Q5_0 ? 16 : FORMAT == Q6_K ? 32 : 0;
    Pack<WIDE> values;
    UNROLL for (int lane = 0; lane < WIDE; lane++) {
        u32 high = 0;
        if (FORMAT == Q5_0 || FORMAT == Q5_1) high = byte_at(block, BYTES - 20 + first / 8) >> lane & 1u;
        if (FORMAT == Q5_K) high = byte_at(block + 8 + first / 2, lane) >> index & 1u;
        if (FORMAT == Q6_K) high = byte_at(block + 64 + index / 4 * 16 + first / 2, lane) >> (index % 4 * 2) & 3u;
        const u32 code = (byte_at(block + low / 2, lane) >> shift & 15u) | high << 4;
        const float product = scale * (float)((int)code - zero);
        values[lane] = zero ? product : product + offset;
    }
    return values;
}

// Two threads share a run, as in `widen_blocks`.
template <int FORMAT> INLINE void widen_runs(const Blocks& blocks, Array out, bool is_aligned) {
    EACH_ITEM(i, blocks.rows * blocks.count * 2) {
        i64 row = i >> 1, run = split(row, blocks.count);
        UNROLL for (int half = 0; half < 2; half++) {
            const int first = half * (BLOCK_LEN / 2) + (int)(i & 1) * WIDE;
            Pack<WIDE> values = decode_pack<FORMAT>(blocks.first + row * blocks.pitch, run, first);
            store_values(out, (i >> 1) * BLOCK_LEN + first, values, is_aligned);
        }
    }
}

// `out` is contiguous.
extern "C" __global__ void dequantize(Blocks blocks, Array out, bool is_aligned) {
    switch (blocks.format) {
        case Q8_0: return widen_blocks<8>(blocks, out, is_aligned);
        case Q4_0: return widen_blocks<4>(blocks, out, is_aligned);
        case Q4_1: return widen_runs<Q4_1>(blocks, out, is_aligned);
        case Q5_0: return widen_runs<Q5_0>(blocks, out, is_aligned);
        case Q5_1: return widen_runs<Q5_1>(blocks, out, is_aligned);
        case Q4_K: return widen_runs<Q4_K>(blocks, out, is_aligned);
        case Q5_K: return widen_runs<Q5_K>(blocks, out, is_aligned);
        case Q6_K: return widen_runs<Q6_K>(blocks, out, is_aligned);
    }
}
