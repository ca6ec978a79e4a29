// What the kernels of fused attention share: their arguments, each block's work, which scores are
// hidden, and how a dot product becomes a weight. The host defines SOFT_CAP and DROPOUT as 0 or 1.

constexpr float LOG2_E = 1.44269504f;

// `Attention` and `AttentionGradients`, in bf16 at multiples of 16 bytes.
struct Problem {
    uint4 *query, *key, *value, *output;
    uint4 *dquery, *dkey, *dvalue, *doutput;
    float* log_sum_exp;
    // For each query, the log-sum-exp in base 2 and the mean of its weights' gradients. The kernel
    // of the query's gradient leaves them for that of the keys'.
    float2* statistics;
    int batch, queries, keys, heads, kv_heads;
    // The most keys that a causal query sees.
    int window;
    u32 causal;
    float scale, soft_cap;
    Mask mask;
};

// BLOCK_ROWS rows of one of the samples that lie end to end.
struct __align__(16) SampleTile {
    int sample, start, len, first_row;
};

// A unit is one head of one entry of the batch, and takes a block for each of its tiles. Units go
// in sections that fit the L2 cache, and in each the tiles with the most work come first.
struct Schedule {
    // Null, unless the samples lie end to end.
    const SampleTile* sample_tiles;
    u32 tiles, units_per_entry, units_per_section;
};

// One block's work. Rows count from the start of its sample.
struct Work {
    int entry, unit, first_row;
    // The sample's place in the dropout mask, its first token in the entry, and its lengths.
    int sample, start, queries, keys;
    // The rows that each head has in the dropout mask.
    u32 mask_rows;
};

enum Order { FIRST_TILE_FIRST, LAST_TILE_FIRST };

INLINE Work own_work(const Problem& problem, const Schedule& schedule, Order order) {
    const u32 section_blocks = schedule.units_per_section * schedule.tiles;
    const u32 first_unit = blockIdx.x / section_blocks * schedule.units_per_section;
    const u32 units = min(schedule.units_per_section, problem.batch * schedule.units_per_entry - first_unit);
    const u32 turn = blockIdx.x % section_blocks / units, unit = first_unit + blockIdx.x % section_blocks % units;
    const int entry = unit / schedule.units_per_entry, own_unit = unit % schedule.units_per_entry;
    if (schedule.sample_tiles != nullptr) {
        const SampleTile tile = schedule.sample_tiles[turn];
        return {entry, own_unit, tile.first_row, tile.sample, tile.start, tile.len, tile.len, problem.mask.row_pitch};
    }
    const int tile = order == LAST_TILE_FIRST ? schedule.tiles - 1 - turn : turn;
    return {entry, own_unit, tile * BLOCK_ROWS, entry, 0, problem.queries, problem.keys, (u32)problem.queries};
}

// The sample's rows of an operand that is shaped like the queries.
INLINE Rows query_rows(uint4* operand, const Problem& problem, const Work& work, int head) {
    const i64 token = (i64)work.entry * problem.queries + work.start;
    return {operand + (token * problem.heads + head) * CHUNKS, problem.heads * CHUNKS, work.queries};
}

// The sample's rows of an operand that is shaped like the keys.
INLINE Rows key_rows(uint4* operand, const Problem& problem, const Work& work, int kv_head) {
    const i64 token = (i64)work.entry * problem.keys + work.start;
    return {operand + (token * problem.kv_heads + kv_head) * CHUNKS, problem.kv_heads * CHUNKS, work.keys};
}

// Where the sample's first query is in `log_sum_exp` and `statistics`.
INLINE i64 first_statistic(const Problem& problem, const Work& work, int head) {
    return ((i64)work.entry * problem.heads + head) * problem.queries + work.start;
}

// The visible part of a matrix of scores: row r sees the columns from r + low up to r + high.
struct Band {
    int rows, columns, low, high;

    INLINE int begin(int row) const { return max(row + low, 0); }
    INLINE int end(int row) const { return min(row + high, columns); }

    // The end of the columns that `count` rows from `first_row` on see.
    INLINE int last_end(int first_row, int count) const { return end(min(first_row + count, rows) - 1); }

    // Whether a warp's rows see any column of a tile.
    INLINE bool meets(int first_row, int first_column) const {
        return first_row < rows && first_column < last_end(first_row, WARP_ROWS) &&
               first_column + COLUMNS > begin(first_row);
    }

    // Takes the weight from a warp's hidden scores. Most tiles have none.
    INLINE void hide(Sums<COLUMNS>& scores, int first_row, int first_column) const {
        if (first_column >= begin(first_row + WARP_ROWS - 1) && first_column + COLUMNS <= end(first_row)) return;
        const int own_column = first_column + column_of(0);
        EACH(i, LANE_ROWS) {
            const int row = first_row + row_of(i);
            const int from = begin(row) - own_column, to = end(row) - own_column;
            EACH(j, COLUMNS / 4) {
                const int offset = j / 2 * 8 + j % 2;
                if (offset < from || offset >= to) scores(i, j) = -INF;
            }
        }
    }
};

// With a row for each query.
INLINE Band visible_keys(const Problem& problem, const Work& work) {
    if (!problem.causal) return {work.queries, work.keys, -work.queries, work.keys};
    const int high = work.keys - work.queries + 1;
    return {work.queries, work.keys, high - problem.window, high};
}

INLINE Band transposed(const Band& band) { return {band.columns, band.rows, 1 - band.high, 1 - band.low}; }

// A score, in base 2, is `score_factor` times the squashed dot product.
INLINE float score_factor(const Problem& problem) { return (SOFT_CAP ? problem.soft_cap : problem.scale) * LOG2_E; }

// The squashed dot products of a warp's `rows` with a tile, and -INF for hidden ones.
INLINE Sums<COLUMNS> visible_scores(const Problem& problem, const Band& band, const WarpRows& rows,
                                    const uint4* tile, int first_row, int first_column) {
    Sums<COLUMNS> scores = dot_products(rows, tile);
    if constexpr (SOFT_CAP) {
        const float steepness = problem.scale / problem.soft_cap;
        EACH(i, LANE_ROWS) EACH(j, COLUMNS / 4) scores(i, j) = tanhf(scores(i, j) * steepness);
    }
    band.hide(scores, first_row, first_column);
    return scores;
}

INLINE bool is_kept(const Problem& problem, const Work& work, int head, int query, int key) {
    return !DROPOUT || keeps(problem.mask, work.sample, head * work.mask_rows + query, key);
}

INLINE float dropout_scale(const Problem& problem) { return DROPOUT ? problem.mask.scale : 1.0f; }

// The gradient of a dot product, but for the factor `problem.scale`. `dweight` is that of its weight
// after dropout, and `mean` is the mean of those under the softmax.
INLINE float dot_gradient(const Problem& problem, float score, float weight, bool kept, float dweight, float mean) {
    const float gradient = weight * ((kept ? dweight * dropout_scale(problem) : 0.0f) - mean);
    // The slope of a hidden score would be infinite.
    return SOFT_CAP ? gradient * fmaxf(1.0f - score * score, 0.0f) : gradient;
}
