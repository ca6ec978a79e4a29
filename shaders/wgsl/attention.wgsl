// Attention, one tile of scores at a time.
//
// A workgroup owns some rows of one sample and one key head, and walks the columns that they meet.
// The rows are queries and the columns keys, or the reverse for the gradients of keys and values.
// The query heads that share a key head are interleaved, so that they share its tiles too.
//
// Each row meets one span of columns, which a causal mask, a window and the bounds of its sample
// narrow. Spans only move on from row to row, so a workgroup walks from the start of its first
// row's span to the end of its last row's. Samples that lie end to end count as one of `p.sizes`.
//
// `p.sizes` and all strides are for sample, key head, query head of its group, and position.
// `p.width` counts vectors, and a chunk is 8 of those. A band is 8 threads that share 4 rows. Each
// of them holds the scores of 4 columns, and one vector of each chunk of the rows' results.

// Stands for the score of a hidden key, since fast-math may assume that nothing is infinite.
const LOWEST = -3.4e38;

fn decay(exponent: V) -> V {
    return select(exp(exponent), V(0.0), exponent < V(-87.0));
}

//@kernel attention attention_dquery attention_dkey
//@use mask
//@use tanh
const BAND = 8u;
const BANDS = THREADS / BAND;
const ROWS = 4u * BANDS;
const COLUMNS = 4u * BAND;
const ZEROS = mat4x4<f32>();
const ONES = V(1.0);

// For each band, 32 vectors that each hold one number for every row: a chunk of the rows, or the
// weights of the columns. The odd pitches keep neighbours out of each other's memory banks.
const BAND_PITCH = COLUMNS + 1u;
var<workgroup> row_tile: array<V, BANDS * BAND_PITCH>;
// A chunk of each column.
const COLUMN_PITCH = BAND + 1u;
var<workgroup> column_tile: array<V, COLUMNS * COLUMN_PITCH>;

// `CHUNKS` chunks of each result. A matrix is a vector of each of 4 rows.
var<private> sums: array<mat4x4<f32>, RESULTS * CHUNKS>;

// For each of 4 rows, the tokens or the columns from `first` up to `end`.
struct Spans {
    first: vec4<u32>,
    end: vec4<u32>,
}

// For each of 4 rows, which of the `p.samples` that lie end to end holds it, and that one's tokens.
struct Samples {
    indices: vec4<u32>,
    tokens: Spans,
}

struct Work {
    sample: u32,
    key_head: u32,
    // Which part of the keys it takes.
    part: u32,
    // The first vector of its results. Several workgroups share rows that are very wide.
    first_vector: u32,
    // The columns that any of the workgroup's rows meets.
    first_column: u32,
    end_column: u32,
    band: u32,
    seat: u32,
    // The thread's rows. All but the first `row_count` are past the end, and repeat the last.
    rows: vec4<u32>,
    row_count: u32,
    row_starts: vec4<u32>,
    samples: Samples,
    met: Spans,
}

fn find_work(place: Place) -> Work {
    let all_rows = select(p.sizes.z * p.sizes.w, p.keys, OWNS_KEYS);
    let tiles = (all_rows + ROWS - 1u) / ROWS;
    var work: Work;
    var rest = group_index(place.group);
    // Under a causal mask the longest walks start first.
    let first_row = select(tiles - 1u - rest % tiles, rest % tiles, OWNS_KEYS) * ROWS;
    let last_row = min(first_row + ROWS, all_rows) - 1u;
    rest /= tiles;
    work.first_vector = rest % p.slices * CHUNKS * BAND;
    rest /= p.slices;
    work.key_head = rest % p.sizes.y;
    rest /= p.sizes.y;
    work.sample = rest % p.sizes.x;
    work.part = rest / p.sizes.x;
    let outer_rows = vec2(first_row, last_row).xyyy;
    let walk = columns_met(outer_rows, find_samples(outer_rows).tokens);
    work.first_column = walk.first.x;
    work.end_column = walk.end.y;

    work.band = place.lane / BAND;
    work.seat = place.lane % BAND;
    let rows = first_row + 4u * work.band + LANE_NUMBERS;
    work.rows = min(rows, vec4(last_row));
    work.row_count = min(4u, max(last_row + 1u, rows.x) - rows.x);
    work.samples = find_samples(work.rows);
    work.met = columns_met(work.rows, work.samples.tokens);
    if OWNS_KEYS {
        work.row_starts = key_starts(work, work.rows);
    } else {
        work.row_starts = query_starts(work, p.query_strides, work.rows);
    }
    return work;
}

fn query_starts(work: Work, strides: vec4<u32>, queries: vec4<u32>) -> vec4<u32> {
    let head = work.sample * strides.x + work.key_head * strides.y;
    return head + queries % p.sizes.z * strides.z + queries / p.sizes.z * strides.w;
}

fn key_starts(work: Work, keys: vec4<u32>) -> vec4<u32> {
    return work.sample * p.key_strides.x + work.key_head * p.key_strides.y + keys * p.key_strides.w;
}

// Places in the whole sequence of keys, in which the dispatch starts at `p.first_query` and
// `p.first_key`. Under a causal mask, a query has the place of the last key that it sees.
fn positions(rows: vec4<u32>) -> vec4<u32> {
    return select(p.first_query + rows / p.sizes.z, p.first_key + rows, OWNS_KEYS);
}

fn four_sample_starts(at: vec4<u32>) -> vec4<u32> {
    return vec4(sample_starts_get(at.x), sample_starts_get(at.y), sample_starts_get(at.z), sample_starts_get(at.w));
}

// By binary search. With no samples, all tokens belong together.
fn find_samples(rows: vec4<u32>) -> Samples {
    var indices = vec4(0u);
    if p.samples == 0u {
        return Samples(indices, Spans(vec4(0u), vec4(0xffffffffu)));
    }
    for (var step = 1u << firstLeadingBit(p.samples); step > 0u; step /= 2u) {
        let next = min(indices + step, vec4(p.samples - 1u));
        indices = select(indices, next, four_sample_starts(next) <= positions(rows));
    }
    return Samples(indices, Spans(four_sample_starts(indices), four_sample_starts(indices + 1u)));
}

// The columns of the dispatch that lie before each of `places`.
fn columns_before(places: vec4<u32>) -> vec4<u32> {
    if OWNS_KEYS {
        return min(max(places, vec4(p.first_query)) - p.first_query, vec4(p.sizes.w)) * p.sizes.z;
    }
    return min(max(places, vec4(p.first_key)) - p.first_key, vec4(p.keys));
}

// `tokens` are those of the rows' samples.
fn columns_met(rows: vec4<u32>, tokens: Spans) -> Spans {
    let at = positions(rows);
    var met = tokens;
    if p.causal != 0u {
        if OWNS_KEYS {
            met = Spans(at, at + min(vec4(p.window), tokens.end - at));
        } else {
            met = Spans(at + 1u - min(vec4(p.window), at + 1u - tokens.first), at + 1u);
        }
    }
    return Spans(columns_before(met.first), columns_before(met.end));
}

// In these four, `second` picks the output's gradient over the queries, and values over keys.
fn key_side(second: bool, index: u32) -> V {
    if second {
        return value_get(index);
    }
    return key_get(index);
}

fn row_get(second: bool, index: u32) -> V {
    if OWNS_KEYS {
        return key_side(second, index);
    }
    return query_side(second, index);
}

fn column_get(work: Work, second: bool, column: u32, index: u32) -> V {
    if OWNS_KEYS {
        return query_side(second, query_starts(work, p.query_strides, vec4(column)).x + index);
    }
    return key_side(second, key_starts(work, vec4(column)).x + index);
}

// One vector of each of the thread's rows.
fn rows_get(work: Work, second: bool, index: u32) -> mat4x4<f32> {
    let at = work.row_starts + index;
    return mat4x4(
        row_get(second, at.x),
        row_get(second, at.y),
        row_get(second, at.z),
        row_get(second, at.w),
    );
}

// The columns from `first` on, of which a tile has at most `COLUMNS`.
struct Columns {
    first: u32,
    count: u32,
}

// What lies past the last column or the last vector is stale, and never reaches a result.
fn stage_columns(work: Work, second: bool, columns: Columns, first_vector: u32) {
    let index = first_vector + work.seat;
    if index < p.width {
        for (var column = work.band; column < columns.count; column += BANDS) {
            let staged = column_get(work, second, columns.first + column, index);
            column_tile[column * COLUMN_PITCH + work.seat] = staged;
        }
    }
}

fn stage_rows(work: Work, numbers: mat4x4<f32>) {
    let at = work.band * BAND_PITCH + work.seat + BAND * LANE_NUMBERS;
    row_tile[at.x] = numbers[0];
    row_tile[at.y] = numbers[1];
    row_tile[at.z] = numbers[2];
    row_tile[at.w] = numbers[3];
}

// In this order each term is one fused multiply-add.
fn add_product(sum: V, a: mat4x4<f32>, b: V) -> V {
    return sum + a[0] * b.x + a[1] * b.y + a[2] * b.z + a[3] * b.w;
}

// Vector `j` holds the dot products of the thread's rows with column `seat + j·BAND`.
fn dot_products(work: Work, second: bool, columns: Columns) -> mat4x4<f32> {
    var dots = ZEROS;
    for (var first = 0u; first < p.width; first += BAND) {
        workgroupBarrier();
        if work.row_count > 0u && first + work.seat < p.width {
            stage_rows(work, transpose(rows_get(work, second, first + work.seat)));
        }
        stage_columns(work, second, columns, first);
        workgroupBarrier();
        if work.row_count > 0u {
            for (var i = 0u; i < min(BAND, p.width - first); i++) {
                let row = work.band * BAND_PITCH + BAND * LANE_NUMBERS + i;
                let column = (work.seat + BAND * LANE_NUMBERS) * COLUMN_PITCH + i;
                let rows = mat4x4(row_tile[row.x], row_tile[row.y], row_tile[row.z], row_tile[row.w]);
                dots[0] = add_product(dots[0], rows, column_tile[column.x]);
                dots[1] = add_product(dots[1], rows, column_tile[column.y]);
                dots[2] = add_product(dots[2], rows, column_tile[column.z]);
                dots[3] = add_product(dots[3], rows, column_tile[column.w]);
            }
        }
    }
    return dots;
}

// Laid out as `dot_products` gives them.
struct Scores {
    values: mat4x4<f32>,
    // Of the soft cap at each, or 1 if there is none.
    slopes: mat4x4<f32>,
}

fn each_times(a: mat4x4<f32>, b: mat4x4<f32>) -> mat4x4<f32> {
    return mat4x4(a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]);
}

fn find_scores(work: Work, columns: Columns) -> Scores {
    let scaled = dot_products(work, false, columns) * p.scale;
    let ones = mat4x4(ONES, ONES, ONES, ONES);
    if p.soft_cap == 0.0 {
        return Scores(scaled, ones);
    }
    let squashed = mat4x4(
        hyperbolic_tangent(scaled[0] / p.soft_cap),
        hyperbolic_tangent(scaled[1] / p.soft_cap),
        hyperbolic_tangent(scaled[2] / p.soft_cap),
        hyperbolic_tangent(scaled[3] / p.soft_cap),
    );
    return Scores(squashed * p.soft_cap, ones - each_times(squashed, squashed));
}

fn meets(work: Work, column: u32) -> vec4<bool> {
    return (vec4(column) >= work.met.first) & (vec4(column) < work.met.end);
}

// Replaces the numbers of the columns that a row does not meet with `hidden`.
fn mask(work: Work, columns: Columns, numbers: mat4x4<f32>, hidden: f32) -> mat4x4<f32> {
    let at = columns.first + work.seat + BAND * LANE_NUMBERS;
    return mat4x4(
        select(V(hidden), numbers[0], meets(work, at.x)),
        select(V(hidden), numbers[1], meets(work, at.y)),
        select(V(hidden), numbers[2], meets(work, at.z)),
        select(V(hidden), numbers[3], meets(work, at.w)),
    );
}

// Whether dropout keeps the weight of each of the thread's rows for `column`.
fn column_kept(work: Work, column: u32) -> vec4<bool> {
    let queries = select(work.rows, vec4(column), OWNS_KEYS);
    let heads = work.key_head * p.whole_group + queries % p.sizes.z;
    let keys = select(vec4(column), work.rows, OWNS_KEYS);
    // The mask counts from the sample's start. A difference may wrap, until `p.mask` is added to it.
    let start = work.samples.tokens.first;
    let mask_rows = heads * p.head_rows + queries / p.sizes.z - start;
    return mask_keeps(work.sample + work.samples.indices, mask_rows, keys - start);
}

// Applies dropout, if there is any, to numbers laid out as `dot_products` gives them.
fn dropped(work: Work, columns: Columns, numbers: mat4x4<f32>) -> mat4x4<f32> {
    if !DROPS {
        return numbers;
    }
    let own = columns.first + work.seat + BAND * LANE_NUMBERS;
    return mat4x4(
        select(V(0.0), numbers[0] * p.mask_scale, column_kept(work, own.x)),
        select(V(0.0), numbers[1] * p.mask_scale, column_kept(work, own.y)),
        select(V(0.0), numbers[2] * p.mask_scale, column_kept(work, own.z)),
        select(V(0.0), numbers[3] * p.mask_scale, column_kept(work, own.w)),
    );
}

fn scale_rows(rows: mat4x4<f32>, factors: V) -> mat4x4<f32> {
    return mat4x4(rows[0] * factors.x, rows[1] * factors.y, rows[2] * factors.z, rows[3] * factors.w);
}

// Multiplies the rows of a result by `kept`, and adds the columns, each times its weight.
fn add_columns(work: Work, second: bool, columns: Columns, weights: mat4x4<f32>, kept: V) {
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        let first = work.first_vector + chunk * BAND;
        if first >= p.width {
            break;
        }
        workgroupBarrier();
        if chunk == 0u {
            stage_rows(work, weights);
        }
        stage_columns(work, second, columns, first);
        workgroupBarrier();
        if work.row_count > 0u {
            let slot = select(0u, RESULTS - 1u, second) * CHUNKS + chunk;
            var sum = scale_rows(sums[slot], kept);
            for (var column = 0u; column < columns.count; column++) {
                let weight = row_tile[work.band * BAND_PITCH + column];
                let term = column_tile[column * COLUMN_PITCH + work.seat];
                sum += mat4x4(term * weight.x, term * weight.y, term * weight.z, term * weight.w);
            }
            sums[slot] = sum;
        }
    }
}

// Hands each vector of a result, times its row's factor, to the kernel's `result_set`.
fn store(work: Work, result: u32, starts: vec4<u32>, factors: V) {
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        let index = work.first_vector + chunk * BAND + work.seat;
        if index >= p.width {
            break;
        }
        let rows = scale_rows(sums[result * CHUNKS + chunk], factors);
        for (var row = 0u; row < work.row_count; row++) {
            result_set(result, starts[row] + index, rows[row]);
        }
    }
}

//@kernel attention attention_dquery
const OWNS_KEYS = false;
const RESULTS = 1u;

fn exponentials(scores: mat4x4<f32>, shift: V) -> mat4x4<f32> {
    let exponents = scores - mat4x4(shift, shift, shift, shift);
    return mat4x4(exp(exponents[0]), exp(exponents[1]), exp(exponents[2]), exp(exponents[3]));
}

//@kernel attention
var<workgroup> shares: array<V, THREADS>;

// Combines a number for each row over the band. A barrier must lie between two calls.
fn over_band(work: Work, largest: bool, own: V) -> V {
    let first = work.band * BAND;
    shares[first + work.seat] = own;
    workgroupBarrier();
    var whole = shares[first];
    for (var seat = 1u; seat < BAND; seat++) {
        let share = shares[first + seat];
        whole = select(whole + share, max(whole, share), largest);
    }
    return whole;
}

fn query_side(second: bool, index: u32) -> V {
    return query_get(index);
}

fn result_set(result: u32, index: u32, rows: V) {
    out_set(index, rows);
}

// Attends to each part of `p.part_keys` keys on its own. The parts' results lie one after another.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    if group_index(place.group) >= p.groups {
        return;
    }
    var work = find_work(place);
    let end = min(work.end_column, (work.part + 1u) * p.part_keys);
    work.met.end = min(work.met.end, vec4(end));
    var largest = V(LOWEST);
    var own_total = V(0.0);
    for (var first = max(work.first_column, work.part * p.part_keys); first < end; first += COLUMNS) {
        let columns = Columns(first, min(COLUMNS, end - first));
        let scores = find_scores(work, columns).values;
        let seen = mask(work, columns, scores, LOWEST);
        let own_largest = max(max(seen[0], seen[1]), max(seen[2], seen[3]));
        let shift = over_band(work, true, max(largest, own_largest));
        let weights = mask(work, columns, exponentials(scores, shift), 0.0);
        let kept = decay(largest - shift);
        largest = shift;
        own_total = own_total * kept + (weights[0] + weights[1]) + (weights[2] + weights[3]);
        add_columns(work, true, columns, dropped(work, columns, weights), kept);
    }
    let total = over_band(work, false, own_total);
    // A row may see no key of a part, which then has no weight when the parts are merged.
    let divisor = select(total, ONES, total == V(0.0));
    let before = work.part * p.sizes.x * p.sizes.y * p.sizes.z * p.sizes.w;
    store(work, 0u, before * p.width + query_starts(work, p.out_strides, work.rows), 1.0 / divisor);
    // One thread writes the statistic of each row.
    if work.first_vector == 0u && work.seat < work.row_count {
        let at = before + query_starts(work, p.statistic_strides, work.rows);
        log_sum_exp_set(at[work.seat], (largest + log(divisor))[work.seat]);
    }
}

//@kernel attention_dquery attention_dkey
fn query_side(second: bool, index: u32) -> V {
    if second {
        return doutput_get(index);
    }
    return query_get(index);
}

// `attention_statistics` writes two for each query: the log-sum-exp, and then the mean.
fn four_statistics(at: vec4<u32>) -> V {
    return V(statistics_get(at.x), statistics_get(at.y), statistics_get(at.z), statistics_get(at.w));
}

//@kernel attention_dquery
fn result_set(result: u32, index: u32, rows: V) {
    var sum = rows;
    if p.accumulate != 0u {
        sum += dquery_get(index);
    }
    dquery_set(index, sum);
}

@compute @workgroup_size(THREADS)
fn main(place: Place) {
    if group_index(place.group) >= p.groups {
        return;
    }
    let work = find_work(place);
    let at = query_starts(work, p.statistic_strides, work.rows);
    let logs = four_statistics(at);
    let means = four_statistics(at + 1u);
    for (var first = work.first_column; first < work.end_column; first += COLUMNS) {
        let columns = Columns(first, min(COLUMNS, work.end_column - first));
        let scores = find_scores(work, columns);
        let factors = each_times(exponentials(scores.values, logs), scores.slopes);
        let dweights = dropped(work, columns, dot_products(work, true, columns));
        let dscores = each_times(factors, dweights - mat4x4(means, means, means, means));
        add_columns(work, false, columns, mask(work, columns, dscores, 0.0), ONES);
    }
    store(work, 0u, work.row_starts, V(p.scale));
}

//@kernel attention_dkey
const OWNS_KEYS = true;
const RESULTS = 2u;

fn result_set(result: u32, index: u32, rows: V) {
    var sum = rows;
    if result == 0u {
        if p.accumulate != 0u {
            sum += dkey_get(index);
        }
        dkey_set(index, sum);
    } else {
        if p.accumulate != 0u {
            sum += dvalue_get(index);
        }
        dvalue_set(index, sum);
    }
}

// The gradients of both keys and values.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    if group_index(place.group) >= p.groups {
        return;
    }
    let work = find_work(place);
    for (var first = work.first_column; first < work.end_column; first += COLUMNS) {
        let columns = Columns(first, min(COLUMNS, work.end_column - first));
        let queries = min(first + work.seat + BAND * LANE_NUMBERS, vec4(work.end_column - 1u));
        let at = query_starts(work, p.statistic_strides, queries);

        let scores = find_scores(work, columns);
        let logs = four_statistics(at);
        let weights = mat4x4(
            exp(scores.values[0] - logs.x),
            exp(scores.values[1] - logs.y),
            exp(scores.values[2] - logs.z),
            exp(scores.values[3] - logs.w),
        );
        let factors = each_times(weights, scores.slopes);
        add_columns(work, true, columns, mask(work, columns, dropped(work, columns, weights), 0.0), ONES);

        let dweights = dropped(work, columns, dot_products(work, true, columns));
        let means = four_statistics(at + 1u);
        let dscores = each_times(factors, dweights - mat4x4(means.xxxx, means.yyyy, means.zzzz, means.wwww));
        add_columns(work, false, columns, mask(work, columns, dscores, 0.0), ONES);
    }
    store(work, 0u, work.row_starts, V(p.scale));
    store(work, 1u, work.row_starts, ONES);
}

//@kernel attention_statistics attention_merge
// The sample, the key head, the query head of its group and the position of a row.
fn place_of_row(row: u32) -> vec4<u32> {
    let head = row / p.sizes.w;
    let key_head = head / p.sizes.z;
    return vec4(key_head / p.sizes.y, key_head % p.sizes.y, head % p.sizes.z, row % p.sizes.w);
}

//@kernel attention_statistics
// A team for each query. Beside its log-sum-exp goes the gradient of its weights, averaged with
// those weights, which is the dot product of its output and that output's gradient.
@compute @workgroup_size(THREADS)
fn main(member: Member) {
    let at = place_of_row(team_index(member));
    if at.x >= p.sizes.x {
        return;
    }
    let start = dot(at, p.out_strides);
    var share = 0.0;
    for (var index = team_lane(member); index < p.width; index += TEAM) {
        share += dot(output_get(start + index), doutput_get(start + index));
    }
    let mean = team_sum(member, share);
    if team_lane(member) == 0u {
        statistics_set(dot(at, p.statistic_strides), log_sum_exp_get(dot(at, p.log_sum_exp_strides)));
        statistics_set(dot(at, p.statistic_strides) + 1u, mean);
    }
}

//@kernel attention_merge
// Each thread merges one vector of `p.parts` results. If there are more `p.logs` than parts, the
// last is that of the result so far, which is in `out`.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let rows = p.sizes.x * p.sizes.y * p.sizes.z * p.sizes.w;
    let row = thread_index(place) / p.width;
    let index = thread_index(place) % p.width;
    if row >= rows {
        return;
    }
    let at = place_of_row(row);
    let out_index = dot(at, p.out_strides) + index;

    var largest = LOWEST;
    for (var part = 0u; part < p.logs; part++) {
        largest = max(largest, part_logs_get(part * rows + row));
    }
    var total = 0.0;
    var sum = V(0.0);
    for (var part = 0u; part < p.logs; part++) {
        let weight = decay(V(part_logs_get(part * rows + row) - largest));
        total += weight.x;
        if part < p.parts {
            sum += weight * part_outputs_get((part * rows + row) * p.width + index);
        } else {
            sum += weight * out_get(out_index);
        }
    }
    out_set(out_index, sum / total);
    if index == 0u {
        log_sum_exp_set(dot(at, p.statistic_strides), largest + log(total));
    }
}
