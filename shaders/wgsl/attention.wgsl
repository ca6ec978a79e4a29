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
//
// The kernels that walk tiles run with no bounds checks. `pipelines.rs` says what that rests on.
// For FXC, each loop that comes before a barrier is run by all threads, with its guards inside.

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
// The columns of a tile.
const TILE = 4u * BAND;
// Two tiles share each staging of the rows, unless the results leave no registers for their scores.
const TILES = select(2u, 1u, RESULTS * CHUNKS == 8u);
const COLUMNS = TILES * TILE;
const ONES = V(1.0);

// For each band, 32 vectors that each hold one number for every row: a chunk of the rows, or the
// weights of a tile's columns.
var<workgroup> row_tile: array<V, BANDS * TILE>;
// A chunk in each line. The halves are two tiles, or two chunks of one.
const HALF = TILE * BAND;
var<workgroup> column_tile: array<V, 2u * HALF>;

// These two swap vectors about within each 8, to keep neighbours out of each other's memory banks.
fn row_slot(work: Work, vector: u32) -> u32 {
    return work.band * TILE + (vector ^ (work.band & (BAND - 1u)));
}

fn column_slot(line: u32, vector: u32) -> u32 {
    return line * BAND + (vector ^ (line & (BAND - 1u)));
}

// For each half of `column_tile`.
struct Pair {
    low: mat4x4<f32>,
    high: mat4x4<f32>,
}

// A queue of `PAIRS` pairs of chunks for each result, of which only the front is worked on. It is
// no array, since one may not stay in registers. A matrix is a vector of each of 4 rows.
const PAIRS = CHUNKS / 2u;
const QUEUED = RESULTS * PAIRS;
const_assert QUEUED == 1u || QUEUED == 2u || QUEUED == 4u;
var<private> front_sums: Pair;
var<private> second_sums: Pair;
var<private> third_sums: Pair;
var<private> fourth_sums: Pair;

// Takes the front off the queue, and puts `sum` at its back.
fn send_to_back(sum: Pair) {
    if QUEUED == 1u {
        front_sums = sum;
    } else if QUEUED == 2u {
        front_sums = second_sums;
        second_sums = sum;
    } else {
        front_sums = second_sums;
        second_sums = third_sums;
        third_sums = fourth_sums;
        fourth_sums = sum;
    }
}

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

// By binary search. With no samples, all tokens belong together. It has one `return`, because FXC
// takes the result of several for uninitialised, and then refuses the barriers that depend on it.
fn find_samples(rows: vec4<u32>) -> Samples {
    var indices = vec4(0u);
    var tokens = Spans(vec4(0u), vec4(0xffffffffu));
    if p.samples > 0u {
        for (var step = 1u << firstLeadingBit(p.samples); step > 0u; step /= 2u) {
            let next = min(indices + step, vec4(p.samples - 1u));
            indices = select(indices, next, four_sample_starts(next) <= positions(rows));
        }
        tokens = Spans(four_sample_starts(indices), four_sample_starts(indices + 1u));
    }
    return Samples(indices, tokens);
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

// The columns from `first` on, which fill up to `TILES` tiles.
struct Columns {
    first: u32,
    count: u32,
}

// It may have no column.
fn tile_of(columns: Columns, tile: u32) -> Columns {
    let before = min(tile * TILE, columns.count);
    return Columns(columns.first + before, min(TILE, columns.count - before));
}

// What lies past the last column or the last vector is stale, and never reaches a result.
fn stage_columns(work: Work, second: bool, columns: Columns, first_vector: u32, first_slot: u32) {
    let index = first_vector + work.seat;
    for (var done = 0u; done < columns.count; done += BANDS) {
        let column = done + work.band;
        if column < columns.count && index < p.width {
            let staged = column_get(work, second, columns.first + column, index);
            column_tile[first_slot + column_slot(column, work.seat)] = staged;
        }
    }
}

fn stage_rows(work: Work, numbers: mat4x4<f32>) {
    let at = row_slot(work, work.seat) + BAND * LANE_NUMBERS;
    row_tile[at.x] = numbers[0];
    row_tile[at.y] = numbers[1];
    row_tile[at.z] = numbers[2];
    row_tile[at.w] = numbers[3];
}

// In this order each term is one fused multiply-add.
fn add_product(sum: V, a: mat4x4<f32>, b: V) -> V {
    return sum + a[0] * b.x + a[1] * b.y + a[2] * b.z + a[3] * b.w;
}

// Multiplies `rows` by the vector in `slot`, and by the same one of the thread's other 3 columns.
fn add_products(dots: mat4x4<f32>, rows: mat4x4<f32>, slot: u32) -> mat4x4<f32> {
    let at = slot + BAND * BAND * LANE_NUMBERS;
    return mat4x4(
        add_product(dots[0], rows, column_tile[at.x]),
        add_product(dots[1], rows, column_tile[at.y]),
        add_product(dots[2], rows, column_tile[at.z]),
        add_product(dots[3], rows, column_tile[at.w]),
    );
}

// For each tile, vector `j` holds the dot products of the thread's rows with column `seat + j·BAND`.
fn dot_products(work: Work, second: bool, columns: Columns) -> Pair {
    var dots = Pair();
    for (var first = 0u; first < p.width; first += BAND) {
        workgroupBarrier();
        if work.row_count > 0u && first + work.seat < p.width {
            stage_rows(work, transpose(rows_get(work, second, first + work.seat)));
        }
        stage_columns(work, second, columns, first, 0u);
        workgroupBarrier();
        for (var i = 0u; i < min(BAND, p.width - first); i++) {
            if work.row_count > 0u {
                let row = row_slot(work, i) + BAND * LANE_NUMBERS;
                let rows = mat4x4(row_tile[row.x], row_tile[row.y], row_tile[row.z], row_tile[row.w]);
                let slot = column_slot(work.seat, i);
                dots.low = add_products(dots.low, rows, slot);
                if TILES == 2u && columns.count > TILE {
                    dots.high = add_products(dots.high, rows, HALF + slot);
                }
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

fn find_scores(dots: mat4x4<f32>) -> Scores {
    let scaled = dots * p.scale;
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

fn weighted(term: V, weight: V) -> mat4x4<f32> {
    return mat4x4(term * weight.x, term * weight.y, term * weight.z, term * weight.w);
}

// Multiplies the rows of the queue's next result by `kept`, and adds a tile's weighted columns.
fn add_columns(work: Work, second: bool, columns: Columns, weights: mat4x4<f32>, kept: V) {
    for (var pair = 0u; pair < PAIRS; pair++) {
        let first = work.first_vector + pair * 2u * BAND;
        let has_high = first + BAND < p.width;
        var sum = front_sums;
        if first < p.width {
            workgroupBarrier();
            if pair == 0u {
                stage_rows(work, weights);
            }
            stage_columns(work, second, columns, first, 0u);
            if has_high {
                stage_columns(work, second, columns, first + BAND, HALF);
            }
            workgroupBarrier();
            sum = Pair(scale_rows(sum.low, kept), scale_rows(sum.high, kept));
            for (var column = 0u; column < columns.count; column++) {
                if work.row_count > 0u {
                    let weight = row_tile[row_slot(work, column)];
                    let slot = column_slot(column, work.seat);
                    sum.low += weighted(column_tile[slot], weight);
                    if has_high {
                        sum.high += weighted(column_tile[HALF + slot], weight);
                    }
                }
            }
        }
        send_to_back(sum);
    }
}

fn store_vector(work: Work, result: u32, starts: vec4<u32>, index: u32, rows: mat4x4<f32>) {
    var at = starts + index;
    var rest = rows;
    for (var row = 0u; row < work.row_count && index < p.width; row++) {
        result_set(result, at.x, rest[0]);
        at = at.yzww;
        rest = mat4x4(rest[1], rest[2], rest[3], rest[3]);
    }
}

// Hands each vector of the queue's next result, times its row's factor, to the kernel's `result_set`.
fn store(work: Work, result: u32, starts: vec4<u32>, factors: V) {
    for (var pair = 0u; pair < PAIRS; pair++) {
        let index = work.first_vector + pair * 2u * BAND + work.seat;
        let sum = front_sums;
        store_vector(work, result, starts, index, scale_rows(sum.low, factors));
        store_vector(work, result, starts, index + BAND, scale_rows(sum.high, factors));
        send_to_back(sum);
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
// Combines two numbers for each row over the band.
fn over_band(work: Work, largest: bool, own: mat2x4<f32>) -> mat2x4<f32> {
    workgroupBarrier();
    row_tile[row_slot(work, work.seat)] = own[0];
    row_tile[row_slot(work, work.seat) + BAND] = own[1];
    workgroupBarrier();
    var low = row_tile[row_slot(work, 0u)];
    var high = row_tile[row_slot(work, 0u) + BAND];
    for (var seat = 1u; seat < BAND; seat++) {
        let shares = mat2x4(row_tile[row_slot(work, seat)], row_tile[row_slot(work, seat) + BAND]);
        low = select(low + shares[0], max(low, shares[0]), largest);
        high = select(high + shares[1], max(high, shares[1]), largest);
    }
    return mat2x4(low, high);
}

fn largest_seen(work: Work, tile: Columns, scores: mat4x4<f32>) -> V {
    let seen = mask(work, tile, scores, LOWEST);
    return max(max(seen[0], seen[1]), max(seen[2], seen[3]));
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
        let dots = dot_products(work, false, columns);
        var scores = Pair(find_scores(dots.low).values, find_scores(dots.high).values);
        var tops = over_band(work, true, mat2x4(
            largest_seen(work, tile_of(columns, 0u), scores.low),
            largest_seen(work, tile_of(columns, 1u), scores.high),
        ));
        for (var index = 0u; index < TILES; index++) {
            let tile = tile_of(columns, index);
            if tile.count > 0u {
                let shift = max(largest, tops[0]);
                let weights = mask(work, tile, exponentials(scores.low, shift), 0.0);
                let kept = decay(largest - shift);
                largest = shift;
                own_total = own_total * kept + (weights[0] + weights[1]) + (weights[2] + weights[3]);
                add_columns(work, true, tile, dropped(work, tile, weights), kept);
            }
            scores.low = scores.high;
            tops[0] = tops[1];
        }
    }
    let total = over_band(work, false, mat2x4(own_total, own_total))[0];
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
        var dots = dot_products(work, false, columns);
        var dweights = dot_products(work, true, columns);
        for (var index = 0u; index < TILES; index++) {
            let tile = tile_of(columns, index);
            if tile.count > 0u {
                let scores = find_scores(dots.low);
                let factors = each_times(exponentials(scores.values, logs), scores.slopes);
                let centered = dropped(work, tile, dweights.low) - mat4x4(means, means, means, means);
                add_columns(work, false, tile, mask(work, tile, each_times(factors, centered), 0.0), ONES);
            }
            dots.low = dots.high;
            dweights.low = dweights.high;
        }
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

// Adds to the gradients of the values, and then to those of the keys.
fn add_tile(work: Work, tile: Columns, scores: Scores, dweights: mat4x4<f32>) {
    let queries = tile.first + min(work.seat + BAND * LANE_NUMBERS, vec4(tile.count - 1u));
    let at = query_starts(work, p.statistic_strides, queries);
    let logs = four_statistics(at);
    let means = four_statistics(at + 1u);
    let weights = mat4x4(
        exp(scores.values[0] - logs.x),
        exp(scores.values[1] - logs.y),
        exp(scores.values[2] - logs.z),
        exp(scores.values[3] - logs.w),
    );
    let centered = dropped(work, tile, dweights) - mat4x4(means.xxxx, means.yyyy, means.zzzz, means.wwww);
    let dscores = each_times(each_times(weights, scores.slopes), centered);
    add_columns(work, true, tile, mask(work, tile, dropped(work, tile, weights), 0.0), ONES);
    add_columns(work, false, tile, mask(work, tile, dscores, 0.0), ONES);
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
        var dots = dot_products(work, false, columns);
        var dweights = dot_products(work, true, columns);
        for (var index = 0u; index < TILES; index++) {
            let tile = tile_of(columns, index);
            if tile.count > 0u {
                add_tile(work, tile, find_scores(dots.low), dweights.low);
            }
            dots.low = dots.high;
            dweights.low = dweights.high;
        }
    }
    store(work, 1u, work.row_starts, ONES);
    store(work, 0u, work.row_starts, V(p.scale));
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
