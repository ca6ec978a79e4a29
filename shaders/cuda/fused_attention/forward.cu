// Attention's output in one pass. Queries stay, keys and values stream past, and each query's sums
// are rescaled whenever its largest score grows.

constexpr float LN_2 = 0.693147181f;

extern "C" __global__ void __launch_bounds__(THREADS, 2) fused_attention_forward(Problem problem, Schedule schedule) {
    const Work work = own_work(problem, schedule, LAST_TILE_FIRST);
    const int head = work.unit, kv_head = head / (problem.heads / problem.kv_heads);
    const Rows keys = key_rows(problem.key, problem, work, kv_head);
    const Rows values = key_rows(problem.value, problem, work, kv_head);
    const Band band = visible_keys(problem, work);
    const int begin = band.begin(work.first_row), end = band.last_end(work.first_row, BLOCK_ROWS);

    TileStream stream = {shared_tiles + BLOCK_ROWS * PITCH, 0};
    fetch_rows<BLOCK_ROWS>(shared_tiles, query_rows(problem.query, problem, work, head), work.first_row);
    stream.fetch(keys, values, begin);
    stream.advance();

    const int warp_row = first_warp_row(), first_query = work.first_row + warp_row;
    uint4* const resident = shared_tiles + warp_row * PITCH;
    const WarpRows queries(resident);
    const float factor = score_factor(problem);
    Sums<WIDTH> output;
    // Each total is this lane's share. `largest` starts finite, so no infinities are subtracted.
    float largest[LANE_ROWS], total[LANE_ROWS] = {};
    EACH(i, LANE_ROWS) largest[i] = __uint_as_float(0xff7fffffu);

    for (int first_key = begin; first_key < end; first_key += COLUMNS) {
        if (first_key + COLUMNS < end) stream.fetch(keys, values, first_key + COLUMNS);
        if (band.meets(first_query, first_key)) {
            Sums<COLUMNS> scores = visible_scores(problem, band, queries, stream.current(0), first_query, first_key);
            EACH(i, LANE_ROWS) {
                float shift = scores(i, 0);
                EACH(j, COLUMNS / 4) shift = fmaxf(shift, scores(i, j));
                shift = fmaxf(largest[i], row_max(shift) * factor);

                const float shrink = fast_exp2(largest[i] - shift);
                largest[i] = shift;
                total[i] *= shrink;
                scale_row(output, i, shrink);
                EACH(j, COLUMNS / 4) {
                    const float weight = fast_exp2(scores(i, j) * factor - shift);
                    const bool kept = is_kept(problem, work, head, first_query + row_of(i), first_key + column_of(j));
                    total[i] += weight;
                    scores(i, j) = kept ? weight : 0.0f;
                }
            }
            add_products(output, scores, stream.current(1));
        }
        stream.advance();
    }

    float* const log_sum_exp = problem.log_sum_exp + first_statistic(problem, work, head);
    EACH(i, LANE_ROWS) {
        const float denominator = row_sum(total[i]);
        const int query = first_query + row_of(i);
        if (query < work.queries && lane_index() % 4 == 0) log_sum_exp[query] = largest[i] * LN_2 + logf(denominator);
        scale_row(output, i, __fdividef(dropout_scale(problem), denominator));
    }
    store_rows(query_rows(problem.output, problem, work, head), first_query, output, resident);
}
