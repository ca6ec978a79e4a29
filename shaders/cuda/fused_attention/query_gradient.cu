// The gradient of attention's queries. Queries and the output's gradient stay, and keys and values
// stream past. It also writes `problem.statistics`, so it runs before the kernel of the keys.

INLINE float pair_product(u32 a, u32 b) { return from_bf16(a) * from_bf16(b) + high_bf16(a) * high_bf16(b); }

// This lane's share of the dot product of two rows.
INLINE float dot_share(const uint4* left, const uint4* right) {
    float sum = 0.0f;
    EACH(step, (CHUNKS + 3) / 4) {
        const int chunk = 4 * step + lane_index() % 4;
        if (chunk >= CHUNKS) continue;
        const uint4 a = left[chunk], b = right[chunk];
        sum += pair_product(a.x, b.x) + pair_product(a.y, b.y) + pair_product(a.z, b.z) + pair_product(a.w, b.w);
    }
    return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) fused_attention_query_gradient(Problem problem, Schedule schedule) {
    const Work work = own_work(problem, schedule, LAST_TILE_FIRST);
    const int head = work.unit, kv_head = head / (problem.heads / problem.kv_heads);
    const Rows keys = key_rows(problem.key, problem, work, kv_head);
    const Rows values = key_rows(problem.value, problem, work, kv_head);
    const Band band = visible_keys(problem, work);
    const int begin = band.begin(work.first_row), end = band.last_end(work.first_row, BLOCK_ROWS);

    uint4 *const query_tile = shared_tiles, *const doutput_tile = shared_tiles + BLOCK_ROWS * PITCH;
    TileStream stream = {shared_tiles + 2 * BLOCK_ROWS * PITCH, 0};
    fetch_rows<BLOCK_ROWS>(query_tile, query_rows(problem.query, problem, work, head), work.first_row);
    fetch_rows<BLOCK_ROWS>(doutput_tile, query_rows(problem.doutput, problem, work, head), work.first_row);
    stream.fetch(keys, values, begin);
    stream.advance();

    const int warp_row = first_warp_row(), first_query = work.first_row + warp_row;
    const Rows outputs = query_rows(problem.output, problem, work, head);
    const i64 statistic = first_statistic(problem, work, head);
    float shift[LANE_ROWS], mean[LANE_ROWS];
    EACH(i, LANE_ROWS) {
        const int query = first_query + row_of(i), real_query = min(query, work.queries - 1);
        shift[i] = problem.log_sum_exp[statistic + real_query] * LOG2_E;
        mean[i] = row_sum(dot_share(outputs[real_query], doutput_tile + (warp_row + row_of(i)) * PITCH));
        if (query == real_query && lane_index() % 4 == 0) {
            problem.statistics[statistic + query] = make_float2(shift[i], mean[i]);
        }
    }

    const WarpRows queries(query_tile + warp_row * PITCH), doutputs(doutput_tile + warp_row * PITCH);
    const float factor = score_factor(problem);
    Sums<WIDTH> dquery;
    for (int first_key = begin; first_key < end; first_key += COLUMNS) {
        if (first_key + COLUMNS < end) stream.fetch(keys, values, first_key + COLUMNS);
        if (band.meets(first_query, first_key)) {
            Sums<COLUMNS> scores = visible_scores(problem, band, queries, stream.current(0), first_query, first_key);
            Sums<COLUMNS> gradients = dot_products(doutputs, stream.current(1));
            EACH(i, LANE_ROWS) EACH(j, COLUMNS / 4) {
                const float weight = fast_exp2(scores(i, j) * factor - shift[i]);
                const bool kept = is_kept(problem, work, head, first_query + row_of(i), first_key + column_of(j));
                gradients(i, j) = dot_gradient(problem, scores(i, j), weight, kept, gradients(i, j), mean[i]);
            }
            add_products(dquery, gradients, stream.current(0));
        }
        stream.advance();
    }

    EACH(i, LANE_ROWS) scale_row(dquery, i, problem.scale);
    store_rows(query_rows(problem.dquery, problem, work, head), first_query, dquery, query_tile + warp_row * PITCH);
}
