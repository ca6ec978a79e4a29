// Attention, one tile of scores at a time.
//
// A workgroup owns some rows of one sample and one key head, and walks the columns that they meet.
// The rows are queries and the columns keys, or the reverse for the gradients of keys and values.
// The query heads that share a key head are interleaved, so that they share its tiles too.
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

struct Work {
    sample: u32,
    key_head: u32,
    // Which part of the keys it takes.
    part: u32,
    // The first vector of its results. Several workgroups share rows that are very wide.
    first_vector: u32,
    first_row: u32,
    last_row: u32,
    band: u32,
    seat: u32,
    // The thread's rows. All but the first `row_count` are past the end, and repeat the last.
    rows: vec4<u32>,
    row_count: u32,
    row_starts: vec4<u32>,
}

fn find_work(place: Place) -> Work {
    let all_rows = select(p.sizes.z * p.sizes.w, p.keys, OWNS_KEYS);
    let tiles = (all_rows + ROWS - 1u) / ROWS;
    var work: Work;
    var rest = group_index(place.group);
    // Under a causal mask the longest walks start first.
    work.first_row = select(tiles - 1u - rest % tiles, rest % tiles, OWNS_KEYS) * ROWS;
    work.last_row = min(work.first_row + ROWS, all_rows) - 1u;
    rest /= tiles;
    work.first_vector = rest % p.slices * CHUNKS * BAND;
    rest /= p.slices;
    work.key_head = rest % p.sizes.y;
    rest /= p.sizes.y;
    work.sample = rest % p.sizes.x;
    work.part = rest / p.sizes.x;

    work.band = place.lane / BAND;
    work.seat = place.lane % BAND;
    let rows = work.first_row + 4u * work.band + LANE_NUMBERS;
    work.rows = min(rows, vec4(work.last_row));
    work.row_count = min(4u, max(work.last_row + 1u, rows.x) - rows.x);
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

// For each query, the count of keys that it sees. The window's first query sees `p.first_reach` of
// the whole sequence, and `p.first_key` of those lie before the window.
fn reach(queries: vec4<u32>) -> vec4<u32> {
    let reaches = max(p.first_reach + queries / p.sizes.z, vec4(p.first_key));
    return min(reaches - p.first_key, vec4(p.keys));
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

// Whether dropout keeps the weight of each of the thread's rows for `column`.
fn column_kept(work: Work, column: u32) -> vec4<bool> {
    let queries = select(work.rows, vec4(column), OWNS_KEYS);
    let heads = work.key_head * p.whole_group + queries % p.sizes.z;
    let keys = select(vec4(column), work.rows, OWNS_KEYS);
    return mask_keeps(work.sample, heads * p.all_queries + queries / p.sizes.z, keys);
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

// Replaces the numbers of the keys that a row does not see with `hidden`.
fn mask(numbers: mat4x4<f32>, hidden: f32, first_key: u32, reaches: vec4<u32>) -> mat4x4<f32> {
    return mat4x4(
        select(V(hidden), numbers[0], vec4(first_key) < reaches),
        select(V(hidden), numbers[1], vec4(first_key + BAND) < reaches),
        select(V(hidden), numbers[2], vec4(first_key + 2u * BAND) < reaches),
        select(V(hidden), numbers[3], vec4(first_key + 3u * BAND) < reaches),
    );
}

fn exponentials(scores: mat4x4<f32>, shift: V) -> mat4x4<f32> {
    let exponents = scores - mat4x4(shift, shift, shift, shift);
    return mat4x4(exp(exponents[0]), exp(exponents[1]), exp(exponents[2]), exp(exponents[3]));
}

// Whether this thread writes the statistic of row `seat`, which no other then does.
fn keeps_statistic(work: Work) -> bool {
    return work.first_vector == 0u && work.seat < work.row_count;
}

//@kernel attention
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
    let work = find_work(place);
    let reaches = reach(work.rows);
    let end = min(reach(vec4(work.last_row)).x, (work.part + 1u) * p.part_keys);
    var largest = V(LOWEST);
    var own_total = V(0.0);
    for (var first = work.part * p.part_keys; first < end; first += COLUMNS) {
        let columns = Columns(first, min(COLUMNS, end - first));
        let scores = dot_products(work, false, columns) * p.scale;
        let seen = mask(scores, LOWEST, first + work.seat, reaches);
        let own_largest = max(max(seen[0], seen[1]), max(seen[2], seen[3]));
        let shift = over_band(work, true, max(largest, own_largest));
        let weights = mask(exponentials(scores, shift), 0.0, first + work.seat, reaches);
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
    if keeps_statistic(work) {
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

fn four_logs(at: vec4<u32>) -> V {
    return V(log_sum_exp_get(at.x), log_sum_exp_get(at.y), log_sum_exp_get(at.z), log_sum_exp_get(at.w));
}

//@kernel attention_dquery
fn result_set(result: u32, index: u32, rows: V) {
    var sum = rows;
    if p.accumulate != 0u {
        sum += dquery_get(index);
    }
    dquery_set(index, sum);
}

// The gradient of a row's weights, averaged with those weights.
fn mean_dweights(work: Work) -> V {
    var own = V(0.0);
    for (var index = work.seat; index < p.width; index += BAND) {
        let at = work.row_starts + index;
        own += V(
            dot(output_get(at.x), doutput_get(at.x)),
            dot(output_get(at.y), doutput_get(at.y)),
            dot(output_get(at.z), doutput_get(at.z)),
            dot(output_get(at.w), doutput_get(at.w)),
        );
    }
    return over_band(work, false, own);
}

// It also writes `means`, for `attention_dkey`.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    if group_index(place.group) >= p.groups {
        return;
    }
    let work = find_work(place);
    let at = query_starts(work, p.statistic_strides, work.rows);
    let logs = four_logs(at);
    let means = mean_dweights(work);
    if keeps_statistic(work) {
        means_set(at[work.seat], means[work.seat]);
    }
    let reaches = reach(work.rows);
    let end = reach(vec4(work.last_row)).x;
    for (var first = 0u; first < end; first += COLUMNS) {
        let columns = Columns(first, min(COLUMNS, end - first));
        let weights = exponentials(dot_products(work, false, columns) * p.scale, logs);
        let dweights = dropped(work, columns, dot_products(work, true, columns));
        let dscores = mat4x4(
            weights[0] * (dweights[0] - means),
            weights[1] * (dweights[1] - means),
            weights[2] * (dweights[2] - means),
            weights[3] * (dweights[3] - means),
        );
        add_columns(work, false, columns, mask(dscores, 0.0, first + work.seat, reaches), ONES);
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

// Replaces the numbers of the queries that do not see a row with 0.
fn mask(numbers: mat4x4<f32>, keys: vec4<u32>, reaches: vec4<u32>) -> mat4x4<f32> {
    return mat4x4(
        select(V(0.0), numbers[0], keys < reaches.xxxx),
        select(V(0.0), numbers[1], keys < reaches.yyyy),
        select(V(0.0), numbers[2], keys < reaches.zzzz),
        select(V(0.0), numbers[3], keys < reaches.wwww),
    );
}

// The gradients of both keys and values.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    if group_index(place.group) >= p.groups {
        return;
    }
    let work = find_work(place);
    let blind_positions = max(p.first_key + work.first_row + 1u, p.first_reach) - p.first_reach;
    let end = p.sizes.z * p.sizes.w;
    for (var first = min(blind_positions, p.sizes.w) * p.sizes.z; first < end; first += COLUMNS) {
        let columns = Columns(first, min(COLUMNS, end - first));
        let queries = min(first + work.seat + BAND * LANE_NUMBERS, vec4(end - 1u));
        let at = query_starts(work, p.statistic_strides, queries);
        let reaches = reach(queries);

        let scores = dot_products(work, false, columns) * p.scale;
        let logs = four_logs(at);
        let weights = mat4x4(
            exp(scores[0] - logs.x),
            exp(scores[1] - logs.y),
            exp(scores[2] - logs.z),
            exp(scores[3] - logs.w),
        );
        let seen = mask(dropped(work, columns, weights), work.rows, reaches);
        add_columns(work, true, columns, seen, ONES);

        let dweights = dropped(work, columns, dot_products(work, true, columns));
        let dscores = mat4x4(
            weights[0] * (dweights[0] - means_get(at.x)),
            weights[1] * (dweights[1] - means_get(at.y)),
            weights[2] * (dweights[2] - means_get(at.z)),
            weights[3] * (dweights[3] - means_get(at.w)),
        );
        add_columns(work, false, columns, mask(dscores, work.rows, reaches), ONES);
    }
    store(work, 0u, work.row_starts, V(p.scale));
    store(work, 1u, work.row_starts, ONES);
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
    let head = row / p.sizes.w;
    let key_head = head / p.sizes.z;
    let at = vec4(key_head / p.sizes.y, key_head % p.sizes.y, head % p.sizes.z, row % p.sizes.w);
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
