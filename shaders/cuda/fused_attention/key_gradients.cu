// The gradients of attention's keys and values. Keys and values stay, and the queries and the
// output's gradient of each head that they serve stream past, so no two blocks add to one sum.

// Where blocks would be too few to fill a card, the query heads of each key head are shared among
// `count` of them. They write f32 to `sums`, `[count, 2, elements]`, which a second kernel adds up.
struct Parts {
    float* sums;
    // Of the keys' gradient.
    i64 elements;
    int count, heads_per_part;
};

// The sums of both gradients of a wider head would not fit in registers, so each gets a pass.
constexpr bool ONE_PASS = WIDTH <= 128;
enum Gradient { OF_KEYS, OF_VALUES };

// A tile of queries, counted through all of a block's heads.
struct Cursor {
    int head, first_query;
};

// Each query's statistics go in the spare chunk at the end of its row.
INLINE void fetch_queries(const TileStream& stream, const Problem& problem, const Work& work, Cursor at) {
    stream.fetch(query_rows(problem.query, problem, work, at.head),
                 query_rows(problem.doutput, problem, work, at.head), at.first_query);
    if (threadIdx.x >= COLUMNS) return;
    const int query = at.first_query + threadIdx.x;
    const float2* from = problem.statistics + first_statistic(problem, work, at.head) + min(query, work.queries - 1);
    start_copy((float2*)(stream.arriving(0) + threadIdx.x * PITCH + CHUNKS), from, query < work.queries);
}

INLINE void store_gradient(const Problem& problem, const Work& work, const Parts& parts, Gradient which,
                           Sums<WIDTH>& sums, int warp_row) {
    const int kv_head = work.unit / parts.count, part = work.unit % parts.count;
    const int first_key = work.first_row + warp_row;
    uint4* const gradient = which == OF_KEYS ? problem.dkey : problem.dvalue;
    const Rows rows = key_rows(gradient, problem, work, kv_head);
    EACH(i, LANE_ROWS) scale_row(sums, i, which == OF_KEYS ? problem.scale : dropout_scale(problem));
    if (parts.count == 1) {
        // The staging is the values' tile, which a second pass does not read.
        store_rows(rows, first_key, sums, shared_tiles + (BLOCK_ROWS + warp_row) * PITCH);
        return;
    }
    EACH(i, LANE_ROWS) {
        const int key = first_key + row_of(i);
        if (key >= work.keys) continue;
        float* row = parts.sums + (2 * part + which) * parts.elements + (rows[key] - gradient) * 8;
        EACH(chunk, CHUNKS) {
            *(float2*)(row + column_of(2 * chunk)) = make_float2(sums(i, 2 * chunk), sums(i, 2 * chunk + 1));
        }
    }
}

template <bool KEYS, bool VALUES> INLINE void pass(const Problem& problem, const Work& work, const Parts& parts) {
    const int group = problem.heads / problem.kv_heads, kv_head = work.unit / parts.count;
    const int first_head = kv_head * group + work.unit % parts.count * parts.heads_per_part;
    const Band band = transposed(visible_keys(problem, work));
    const int begin = band.begin(work.first_row), end = band.last_end(work.first_row, BLOCK_ROWS);
    // No query may see these keys, if they lie before every window.
    const int end_head = begin < end ? min(first_head + parts.heads_per_part, (kv_head + 1) * group) : first_head;

    TileStream stream = {shared_tiles + 2 * BLOCK_ROWS * PITCH, 0};
    Cursor at = {first_head, begin};
    if (at.head < end_head) fetch_queries(stream, problem, work, at);
    stream.advance();

    const int warp_row = first_warp_row(), first_key = work.first_row + warp_row;
    const WarpRows keys(shared_tiles + warp_row * PITCH), values(shared_tiles + (BLOCK_ROWS + warp_row) * PITCH);
    const float factor = score_factor(problem);
    Sums<WIDTH> dkey, dvalue;
    while (at.head < end_head) {
        const Cursor next = at.first_query + COLUMNS < end ? Cursor{at.head, at.first_query + COLUMNS}
                                                           : Cursor{at.head + 1, begin};
        if (next.head < end_head) fetch_queries(stream, problem, work, next);
        if (band.meets(first_key, at.first_query)) {
            const uint4 *queries = stream.current(0), *doutputs = stream.current(1);
            Sums<COLUMNS> scores = visible_scores(problem, band, keys, queries, first_key, at.first_query);
            Sums<COLUMNS> gradients;
            if constexpr (KEYS) gradients = dot_products(values, doutputs);
            EACH(j, COLUMNS / 4) {
                const float2 statistics = *(const float2*)(queries + column_of(j) * PITCH + CHUNKS);
                const float shift = statistics.x, mean = statistics.y;
                EACH(i, LANE_ROWS) {
                    const float weight = fast_exp2(scores(i, j) * factor - shift);
                    const bool kept = is_kept(problem, work, at.head, at.first_query + column_of(j), first_key + row_of(i));
                    gradients(i, j) = dot_gradient(problem, scores(i, j), weight, kept, gradients(i, j), mean);
                    scores(i, j) = kept ? weight : 0.0f;
                }
            }
            if constexpr (VALUES) add_products(dvalue, scores, doutputs);
            if constexpr (KEYS) add_products(dkey, gradients, queries);
        }
        stream.advance();
        at = next;
    }

    if constexpr (KEYS) store_gradient(problem, work, parts, OF_KEYS, dkey, warp_row);
    if constexpr (VALUES) store_gradient(problem, work, parts, OF_VALUES, dvalue, warp_row);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) fused_attention_key_gradients(Problem problem, Schedule schedule, Parts parts) {
    const Work work = own_work(problem, schedule, FIRST_TILE_FIRST);
    const int kv_head = work.unit / parts.count;
    uint4 *const key_tile = shared_tiles, *const value_tile = shared_tiles + BLOCK_ROWS * PITCH;
    fetch_rows<BLOCK_ROWS>(key_tile, key_rows(problem.key, problem, work, kv_head), work.first_row);
    fetch_rows<BLOCK_ROWS>(value_tile, key_rows(problem.value, problem, work, kv_head), work.first_row);
    pass<true, ONE_PASS>(problem, work, parts);
    if constexpr (!ONE_PASS) pass<false, true>(problem, work, parts);
}

extern "C" __global__ void fused_attention_add_parts(Problem problem, Parts parts) {
    EACH_ITEM(item, 2 * parts.elements / 4) {
        float4 sum = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
        for (int part = 0; part < parts.count; part++) {
            const float4 term = ((const float4*)(parts.sums + 2 * part * parts.elements))[item];
            sum = make_float4(sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w);
        }
        const bool of_keys = 4 * item < parts.elements;
        const Array gradient = {of_keys ? problem.dkey : problem.dvalue, BF16};
        store4(gradient, of_keys ? 4 * item : 4 * item - parts.elements, sum);
    }
}
