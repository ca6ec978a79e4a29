// What attention does between its matrix products. A team takes each row of a block of scores.

// One of the samples that lie end to end: its place among them, its first token and its length.
struct Sample {
    u32 index, start, len;
};

// A unit is one key head of one sample. A block has `rows` rows for each of its units: for each of
// its queries, one for each of the `group` heads that the unit serves.
struct Block {
    // Of all its units together.
    u64 all_rows;
    u64 first_unit;
    // Null, unless the units are those of these samples, padded to one length.
    const Sample* samples;
    u32 rows, first_query, first_key;
    // The keys that any of its queries sees, and the step between rows, which is a multiple of 4.
    u32 columns, pitch;
    u32 kv_heads, group, queries, keys, width;
    // The most keys that a query sees.
    u32 window;
    u32 causal, drops;
    // With no cap, `soft_cap` is 0.
    float scale, soft_cap;
};

struct Row {
    // Its first element in the block, and its index in the output's rows and in the statistics.
    u64 start, output, statistic;
    // Its sample and row in the dropout mask.
    u32 sample, mask_row;
    // The columns that it sees. Only a row of padding sees none.
    u32 first, end;
};

INLINE Row row_at(const Block& block, const Mask& mask, u64 index) {
    const u64 unit = block.first_unit + index / block.rows, slot = unit / block.kv_heads;
    const u32 row = (u32)(index % block.rows), query = block.first_query + row / block.group;
    const u64 heads = (u64)block.kv_heads * block.group;
    const u64 head = unit % block.kv_heads * block.group + row % block.group;

    const bool is_packed = block.samples != nullptr;
    const Sample sample = is_packed ? block.samples[slot] : Sample{(u32)slot, 0, block.queries};
    const u64 entry = is_packed ? 0 : slot, position = sample.start + query;
    const u32 keys = is_packed ? sample.len : block.keys;
    const u32 end = block.causal ? query + 1 + keys - sample.len : keys;
    const bool is_padding = query >= sample.len;
    return Row{index * block.pitch,
               (entry * block.queries + position) * heads + head,
               (entry * heads + head) * block.queries + position,
               sample.index,
               (u32)head * (is_packed ? mask.row_pitch : block.queries) + query,
               is_padding ? 0 : end - min(end, block.window) - block.first_key,
               is_padding ? 0 : end - block.first_key};
}

INLINE bool is_seen(const Row& row, u32 column) { return column >= row.first && column < row.end; }

INLINE bool is_kept(const Block& block, const Mask& mask, const Row& row, u32 column) {
    return !block.drops || keeps(mask, row.sample, row.mask_row, block.first_key + column);
}

// A score is `score_factor` times the `squashed` dot product.
INLINE float score_factor(const Block& block) { return block.soft_cap > 0.0f ? block.soft_cap : block.scale; }

INLINE float squashed(const Block& block, float dot) {
    return block.soft_cap > 0.0f ? tanhf(dot * block.scale / block.soft_cap) : dot;
}

// Four neighbours in a row of a block.
typedef Pack<4> Four;

// Those of hidden keys, and of the gap after the row, are arbitrary.
INLINE Four read_four(const float* values, const Row& row, u32 column) {
    if (column >= row.end || column + 4 <= row.first) return splat<4>(0.0f);
    const float4 four = *(const float4*)(values + row.start + column);
    return Four{{four.x, four.y, four.z, four.w}};
}

// Squashed dot products, of which the hidden ones have no weight.
INLINE Four read_scores(const Block& block, const float* dots, const Row& row, u32 column) {
    Four four = read_four(dots, row, column);
    UNROLL for (int i = 0; i < 4; i++) four[i] = is_seen(row, column + i) ? squashed(block, four[i]) : -INF;
    return four;
}

INLINE void write_four(Array values, const Row& row, u32 column, Four four) {
    store4(values, row.start + column, make_float4(four.at[0], four.at[1], four.at[2], four.at[3]));
}

INLINE void write_zeros(const Block& block, Array values, const Row& row) {
    for (u32 column = 4 * threadIdx.x; column < block.columns; column += 4 * blockDim.x) {
        write_four(values, row, column, splat<4>(0.0f));
    }
}

// Writes the softmax of `scores`, after dropout, to `weights`, which may be the same memory.
extern "C" __global__ void attention_weights(Block block, Mask mask, const float* scores,
                                             Array weights, float* log_sum_exp) {
    const float scale = score_factor(block);
    EACH_ROW(index, block.all_rows) {
        const Row row = row_at(block, mask, index);
        if (row.end == 0) {
            write_zeros(block, weights, row);
            continue;
        }

        // The lowest finite float, so that a lane with no key takes no difference of infinities.
        float largest = __uint_as_float(0xff7fffffu), sum = 0.0f;
        for (u32 column = 4 * threadIdx.x; column < row.end; column += 4 * blockDim.x) {
            const Four four = read_scores(block, scores, row, column);
            const float next =
                fmaxf(largest, fmaxf(fmaxf(four.at[0], four.at[1]), fmaxf(four.at[2], four.at[3])));
            sum *= __expf((largest - next) * scale);
            largest = next;
            UNROLL for (int i = 0; i < 4; i++) sum += __expf((four.at[i] - largest) * scale);
        }
        const float shift = team_reduce(MAX, largest);
        const float total = team_reduce(SUM, sum * __expf((largest - shift) * scale));
        if (threadIdx.x == 0) log_sum_exp[row.statistic] = shift * scale + logf(total);

        const float factor = (block.drops ? mask.scale : 1.0f) / total;
        for (u32 column = 4 * threadIdx.x; column < block.columns; column += 4 * blockDim.x) {
            Four four = read_scores(block, scores, row, column);
            UNROLL for (int i = 0; i < 4; i++) {
                const bool kept = is_kept(block, mask, row, column + i);
                four.at[i] = kept ? __expf((four.at[i] - shift) * scale) * factor : 0.0f;
            }
            write_four(weights, row, column, four);
        }
    }
}

// Makes the weights again, after dropout, and the gradients of the dot products.
// `weights` may be the memory of `scores`, and `dscores` that of `dweights`.
extern "C" __global__ void attention_score_gradients(Block block, Mask mask,
                                                     const float* scores, const float* dweights,
                                                     const float* log_sum_exp, Array output,
                                                     Array doutput, Array weights, Array dscores) {
    const float scale = score_factor(block);
    EACH_ROW(index, block.all_rows) {
        const Row row = row_at(block, mask, index);
        if (row.end == 0) {
            write_zeros(block, weights, row);
            write_zeros(block, dscores, row);
            continue;
        }

        // The mean of the weights' gradients under the softmax.
        float mean = 0.0f;
        for (u32 i = threadIdx.x; i < block.width; i += blockDim.x) {
            const u64 at = row.output * block.width + i;
            mean += load(output, at) * load(doutput, at);
        }
        mean = team_reduce(SUM, mean);

        const float shift = log_sum_exp[row.statistic], factor = block.drops ? mask.scale : 1.0f;
        for (u32 column = 4 * threadIdx.x; column < block.columns; column += 4 * blockDim.x) {
            Four four = read_scores(block, scores, row, column);
            Four gradient = read_four(dweights, row, column);
            UNROLL for (int i = 0; i < 4; i++) {
                const bool seen = is_seen(row, column + i);
                const bool kept = is_kept(block, mask, row, column + i);
                const float weight = __expf(four.at[i] * scale - shift);
                const float slope = block.soft_cap > 0.0f ? 1.0f - four.at[i] * four.at[i] : 1.0f;
                const float dweight = kept ? gradient.at[i] * factor : 0.0f;
                four.at[i] = seen && kept ? weight * factor : 0.0f;
                gradient.at[i] = seen ? weight * (dweight - mean) * slope * block.scale : 0.0f;
            }
            write_four(weights, row, column, four);
            write_four(dscores, row, column, gradient);
        }
    }
}

// Copies between an operand whose samples lie end to end, `[tokens, kv_heads, packs]`, and a padded
// batch of some of them, `[samples, kv_heads, positions, packs]`. A pack has `lanes` elements.
struct Padding {
    const Sample* samples;
    // `count` is of all packs of the padded batch.
    i64 count, kv_heads, positions, packs;
    u32 lanes;
};

// Where pack `i` of the padded batch lies in the operand, or a negative number if it is padding.
INLINE i64 packed_index(const Padding& padding, i64 i) {
    const i64 pack = split(i, padding.packs);
    const i64 position = split(i, padding.positions);
    const i64 kv_head = split(i, padding.kv_heads);
    const Sample sample = padding.samples[i];
    if (position >= sample.len) return -1;
    return ((sample.start + position) * padding.kv_heads + kv_head) * padding.packs + pack;
}

template <int N> INLINE void pad_at(const Padding& padding, i64 i, Array packed, Array padded) {
    const i64 from = packed_index(padding, i);
    store_pack(padded, i * N, from < 0 ? splat<N>(0.0f) : load_pack<N>(packed, from * N));
}

extern "C" __global__ void attention_pad(Padding padding, Array packed, Array padded) {
    EACH_ITEM(i, padding.count) BY_LANES(padding.lanes, pad_at, padding, i, packed, padded);
}

template <int N> INLINE void unpad_at(const Padding& padding, i64 i, Array packed, Array padded) {
    const i64 to = packed_index(padding, i);
    if (to >= 0) store_pack(packed, to * N, load_pack<N>(padded, i * N));
}

extern "C" __global__ void attention_unpad(Padding padding, Array packed, Array padded) {
    EACH_ITEM(i, padding.count) BY_LANES(padding.lanes, unpad_at, padding, i, packed, padded);
}
