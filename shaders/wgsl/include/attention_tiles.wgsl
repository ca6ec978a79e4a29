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
//
// A kernel supplies `OWNS_KEYS`, `RESULTS`, `query_side` and `result_set`, and uses `mask`, `tanh`
// and `attention_decay`.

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
    let local_columns = columns.first + work.seat + BAND * LANE_NUMBERS;
    return mat4x4(
        select(V(0.0), numbers[0] * p.mask_scale, column_kept(work, local_columns.x)),
        select(V(0.0), numbers[1] * p.mask_scale, column_kept(work, local_columns.y)),
        select(V(0.0), numbers[2] * p.mask_scale, column_kept(work, local_columns.z)),
        select(V(0.0), numbers[3] * p.mask_scale, column_kept(work, local_columns.w)),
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
