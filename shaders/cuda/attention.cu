// What attention does between its matrix products. A team takes each row of a block of scores.

// A unit is one key head of one sample. A block has `rows` rows for each of its units: for each of
// its queries, one for each of the `group` heads that the unit serves.
struct Block {
    // Of all its units together.
    u64 all_rows;
    u64 first_unit;
    u32 rows, first_query;
    // The keys that its last query sees, and the step between rows, which is a multiple of 4.
    u32 columns, pitch;
    u32 kv_heads, group, queries, keys, width;
    u32 causal, drops;
    float scale;
};

struct Row {
    // Its first element in the block, and its index in the output's rows and in the statistics.
    u64 start, output, statistic;
    // Its sample and row in the dropout mask.
    u32 sample, mask_row;
    // The keys that it sees.
    u32 seen;
};

INLINE Row row_at(const Block& block, u64 index) {
    const u64 unit = block.first_unit + index / block.rows, sample = unit / block.kv_heads;
    const u32 row = (u32)(index % block.rows), query = block.first_query + row / block.group;
    const u64 heads = (u64)block.kv_heads * block.group;
    const u64 head = unit % block.kv_heads * block.group + row % block.group;
    return Row{index * block.pitch,
               (sample * block.queries + query) * heads + head,
               (sample * heads + head) * block.queries + query,
               (u32)sample,
               (u32)(head * block.queries + query),
               block.causal ? query + 1 + block.keys - block.queries : block.keys};
}

INLINE bool is_kept(const Block& block, const Mask& mask, const Row& row, u32 column) {
    return !block.drops || keeps(mask, row.sample, row.mask_row, column);
}

// Four neighbours in a row of a block.
typedef Pack<4> Four;

// Hidden keys, and the gap after the row, read as `hidden`.
INLINE Four read_four(const float* values, const Row& row, u32 column, float hidden) {
    if (column >= row.seen) return Four{{hidden, hidden, hidden, hidden}};
    const float4 four = *(const float4*)(values + row.start + column);
    const u32 left = row.seen - column;
    return Four{{four.x, left > 1 ? four.y : hidden, left > 2 ? four.z : hidden,
                 left > 3 ? four.w : hidden}};
}

INLINE void write_four(Array values, const Row& row, u32 column, Four four) {
    store4(values, row.start + column, make_float4(four.at[0], four.at[1], four.at[2], four.at[3]));
}

// Writes the softmax of `scores`, after dropout, to `weights`, which may be the same memory.
extern "C" __global__ void attention_weights(Block block, Mask mask, const float* scores,
                                             Array weights, float* log_sum_exp) {
    EACH_ROW(index, block.all_rows) {
        const Row row = row_at(block, index);

        // The lowest finite float, so that a lane with no key takes no difference of infinities.
        float largest = __uint_as_float(0xff7fffffu), sum = 0.0f;
        for (u32 column = 4 * threadIdx.x; column < row.seen; column += 4 * blockDim.x) {
            const Four own = read_four(scores, row, column, -INF);
            const float next =
                fmaxf(largest, fmaxf(fmaxf(own.at[0], own.at[1]), fmaxf(own.at[2], own.at[3])));
            sum *= __expf((largest - next) * block.scale);
            largest = next;
            UNROLL for (int i = 0; i < 4; i++) sum += __expf((own.at[i] - largest) * block.scale);
        }
        const float shift = team_reduce(MAX, largest);
        const float total = team_reduce(SUM, sum * __expf((largest - shift) * block.scale));
        if (threadIdx.x == 0) log_sum_exp[row.statistic] = shift * block.scale + logf(total);

        const float factor = (block.drops ? mask.scale : 1.0f) / total;
        for (u32 column = 4 * threadIdx.x; column < block.columns; column += 4 * blockDim.x) {
            Four own = read_four(scores, row, column, -INF);
            UNROLL for (int i = 0; i < 4; i++) {
                const bool kept = is_kept(block, mask, row, column + i);
                own.at[i] = kept ? __expf((own.at[i] - shift) * block.scale) * factor : 0.0f;
            }
            write_four(weights, row, column, own);
        }
    }
}

// Makes the weights again, after dropout, and the gradients of the scores before scaling.
// `weights` may be the memory of `scores`, and `dscores` that of `dweights`.
extern "C" __global__ void attention_score_gradients(Block block, Mask mask,
                                                     const float* scores, const float* dweights,
                                                     const float* log_sum_exp, Array output,
                                                     Array doutput, Array weights, Array dscores) {
    EACH_ROW(index, block.all_rows) {
        const Row row = row_at(block, index);

        // The mean of the weights' gradients under the softmax.
        float mean = 0.0f;
        for (u32 i = threadIdx.x; i < block.width; i += blockDim.x) {
            const u64 at = row.output * block.width + i;
            mean += load(output, at) * load(doutput, at);
        }
        mean = team_reduce(SUM, mean);

        const float shift = log_sum_exp[row.statistic], factor = block.drops ? mask.scale : 1.0f;
        for (u32 column = 4 * threadIdx.x; column < block.columns; column += 4 * blockDim.x) {
            Four own = read_four(scores, row, column, 0.0f);
            Four gradient = read_four(dweights, row, column, 0.0f);
            UNROLL for (int i = 0; i < 4; i++) {
                const bool seen = column + i < row.seen;
                const bool kept = is_kept(block, mask, row, column + i);
                const float weight = __expf(own.at[i] * block.scale - shift);
                const float dweight = kept ? gradient.at[i] * factor : 0.0f;
                own.at[i] = seen && kept ? weight * factor : 0.0f;
                gradient.at[i] = seen ? weight * (dweight - mean) * block.scale : 0.0f;
            }
            write_four(weights, row, column, own);
            write_four(dscores, row, column, gradient);
        }
    }
}
