// Attention on cooperative matrices, with no scores in device memory and no atomics.
//
// A workgroup keeps ROWS tokens of one head as matrices in registers, and tiles of COLUMNS other tokens
// stream past. Forward and the queries' gradient keep queries, and the other gradients keep keys. Which
// lane holds which sum is the driver's secret, so each product's results pass through workgroup memory
// to the ROW_THREADS threads of their row. Those hold the running sums in f32, which lets every token,
// and every row of every tile's weights, have its own scale.
//
// The host repeats each line with `$i` for every matrix along a head's width. `p.column_step` is
// SIDE, but no constant: unrolling those loops too would take a software driver minutes.

//@use f16_scaling
//@use mask
//@use tanh

const SUBGROUPS = 4u;
const ROWS = SUBGROUPS * SIDE;
const QUADS = WIDTH / 4u;
// The threads that share a row, and the quads of it that each has: of a tile, and of a head.
const ROW_THREADS = THREADS / ROWS;
const TILE_SHARE = COLUMNS / 4u / ROW_THREADS;
const HEAD_SHARE = QUADS / ROW_THREADS;
// The threads that stage one token.
const TOKEN_THREADS = THREADS / COLUMNS;
const TOKEN_SHARE = (QUADS + TOKEN_THREADS - 1u) / TOKEN_THREADS;
// The columns of results that workgroup memory holds at once: two tiles of dots, or part of a head.
const RESULT_COLUMNS = 2u * COLUMNS;
// Padding moves rows to other banks, and keeps them at multiples of 16 bytes, as Vulkan requires.
const PANEL_PITCH = WIDTH + 8u;
const WEIGHT_PITCH = COLUMNS + 8u;
const RESULT_PITCH = RESULT_COLUMNS + 4u;
const_assert ROWS <= 2u * COLUMNS;

// Two tiles of tokens, each in its slot, and what a scaled 1 stands for in each token.
var<workgroup> panel: array<f16, 2u * COLUMNS * PANEL_PITCH>;
var<workgroup> units: array<f32, 2u * COLUMNS>;
var<workgroup> weights: array<f16, ROWS * WEIGHT_PITCH>;
var<workgroup> results: array<f32, ROWS * RESULT_PITCH>;

// A thread's share of a row. Quad `n` of it is quad `part + n * ROW_THREADS` of the row.
alias TileShare = array<vec4<f32>, TILE_SHARE>;
alias HeadShare = array<vec4<f32>, HEAD_SHARE>;

struct Member {
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) subgroup_size: u32,
    @builtin(subgroup_invocation_id) lane: u32,
}

// A thread's place, and its workgroup's work. Tokens count from the start of their sample.
struct Work {
    subgroup: u32,
    // Neighbours are in one subgroup.
    thread: u32,
    row: u32,
    part: u32,
    entry: u32,
    head: u32,
    // The sample's place in the dropout mask, its first token in the entry, and its lengths.
    sample: u32,
    start: u32,
    queries: u32,
    keys: u32,
    first_row: u32,
}

var<private> work: Work;

// Each of `heads` has a workgroup for each tile. Says whether this one has any work.
fn take_work(member: Member, heads: u32) -> bool {
    let index = p.first_group + group_index(member.group);
    let head = index / p.tile_count;
    let tile = 5u * (index % p.tile_count);
    let thread = member.subgroup * member.subgroup_size + member.lane;
    work = Work(
        member.subgroup, thread, thread / ROW_THREADS, thread % ROW_THREADS, head / heads, head % heads,
        head / heads + tiles_get(tile), tiles_get(tile + 1u), tiles_get(tile + 2u), tiles_get(tile + 3u),
        tiles_get(tile + 4u),
    );
    return index < p.end_group;
}

// One head's tokens of the sample, in an operand. The start and the pitch count quads.
struct Tokens {
    start: u32,
    pitch: u32,
    count: u32,
}

fn query_tokens(head: u32) -> Tokens {
    return Tokens(((work.entry * p.queries + work.start) * p.heads + head) * QUADS, p.heads * QUADS, work.queries);
}

fn key_tokens(head: u32) -> Tokens {
    return Tokens(((work.entry * p.keys + work.start) * p.kv_heads + head) * QUADS, p.kv_heads * QUADS, work.keys);
}

// Where a query is in `log_sum_exp` and `means`. One past the end stands for the last.
fn statistic_of(head: u32, query: u32) -> u32 {
    return (work.entry * p.heads + head) * p.queries + work.start + min(query, work.queries - 1u);
}

// The visible scores: row `r` sees the columns from `r + low` up to `r + high`.
struct Band {
    rows: i32,
    columns: i32,
    low: i32,
    high: i32,
}

fn visible_keys() -> Band {
    let queries = i32(work.queries);
    let keys = i32(work.keys);
    if p.causal == 0u {
        return Band(queries, keys, -queries, keys);
    }
    return Band(queries, keys, keys - queries + 1 - i32(p.window), keys - queries + 1);
}

// The first column that the workgroup's rows see, and the end of the last.
fn seen_columns(band: Band) -> vec2<u32> {
    let last_row = min(i32(work.first_row + ROWS), band.rows) - 1;
    return vec2<u32>(max(vec2(i32(work.first_row) + band.low, min(last_row + band.high, band.columns)), vec2(0)));
}

// The columns of quad `n` of this thread's share of a tile, counted from `first`.
fn columns_of(first: u32, n: u32) -> vec4<u32> {
    return first + 4u * (work.part + n * ROW_THREADS) + LANE_NUMBERS;
}

fn is_visible(band: Band, columns: vec4<u32>) -> vec4<bool> {
    let row = i32(work.first_row + work.row);
    let at = vec4<i32>(columns);
    return (at >= vec4(row + band.low)) & (at < vec4(min(row + band.high, band.columns)));
}

// The largest of the values of `threads` neighbours.
fn shared_max(given: f32, threads: u32) -> f32 {
    var largest = given;
    for (var reach = 1u; reach < threads; reach *= 2u) {
        largest = max(largest, subgroupShuffleXor(largest, reach));
    }
    return largest;
}

fn row_sum(given: f32) -> f32 {
    var sum = given;
    for (var reach = 1u; reach < ROW_THREADS; reach *= 2u) {
        sum += subgroupShuffleXor(sum, reach);
    }
    return sum;
}

fn shared_exponent(exponents: vec4<u32>, threads: u32) -> vec4<u32> {
    return vec4(u32(shared_max(f32(lane_max(exponents)), threads)));
}

// Scales the tile of tokens from `first` on into a slot of the panel. Those past the end are zeros.
fn stage(operand: u32, tokens: Tokens, first: u32, slot: u32) {
    let token = work.thread / TOKEN_THREADS;
    var quads = array<vec4<f32>, TOKEN_SHARE>();
    var exponents = vec4(LEAST_EXPONENT);
    for (var n = 0u; n < TOKEN_SHARE; n++) {
        let quad = work.thread % TOKEN_THREADS + n * TOKEN_THREADS;
        if quad < QUADS && first + token < tokens.count {
            quads[n] = operand_get(operand, tokens.start + (first + token) * tokens.pitch + quad);
        }
        exponents = max(exponents, finite_exponents(quads[n]));
    }
    exponents = shared_exponent(exponents, TOKEN_THREADS);
    if work.thread % TOKEN_THREADS == 0u {
        units[slot * COLUMNS + token] = units_of(exponents).x;
    }
    for (var n = 0u; n < TOKEN_SHARE; n++) {
        let quad = work.thread % TOKEN_THREADS + n * TOKEN_THREADS;
        if quad < QUADS {
            let factors = vec4<f16>(quads[n] * scales_of(exponents));
            let at = (slot * COLUMNS + token) * PANEL_PITCH + 4u * quad;
            panel[at] = factors.x;
            panel[at + 1u] = factors.y;
            panel[at + 2u] = factors.z;
            panel[at + 3u] = factors.w;
        }
    }
}

// Stages the workgroup's rows of an operand for `kept_matrix`, and gives the unit of this thread's.
fn stage_rows(operand: u32, tokens: Tokens) -> f32 {
    workgroupBarrier();
    for (var slot = 0u; slot < ROWS / COLUMNS; slot++) {
        stage(operand, tokens, work.first_row + slot * COLUMNS, slot);
    }
    workgroupBarrier();
    return units[work.row];
}

// A spare subgroup repeats another's rows, and stores nothing.
fn kept_matrix(index: u32) -> Left {
    return coopLoadT<Left>(&panel[work.subgroup % SUBGROUPS * SIDE * PANEL_PITCH + index * SIDE], PANEL_PITCH);
}

// Part `index` of SIDE tokens of the panel, as the right factor of their dot products.
fn token_matrix(first_token: u32, index: u32) -> Right {
    return coopLoad<Right>(&panel[first_token * PANEL_PITCH + index * SIDE], PANEL_PITCH);
}

fn store_results(column: u32, sums: Sums) {
    coopStoreT(sums, &results[work.subgroup * SIDE * RESULT_PITCH + column], RESULT_PITCH);
}

fn own_results(columns: vec4<u32>) -> vec4<f32> {
    let at = work.row * RESULT_PITCH + columns;
    return vec4(results[at.x], results[at.y], results[at.z], results[at.w]);
}

fn units_at(tokens: vec4<u32>) -> vec4<f32> {
    return vec4(units[tokens.x], units[tokens.y], units[tokens.z], units[tokens.w]);
}

// Quad `n` of this thread's dot products with the tokens of a slot. `unit` is that of its row.
fn own_dots(slot: u32, n: u32, unit: f32) -> vec4<f32> {
    let columns = columns_of(slot * COLUMNS, n);
    return own_results(columns) * unit * units_at(columns);
}

fn scores_of(dots: vec4<f32>) -> vec4<f32> {
    if SOFT_CAP {
        return p.soft_cap * hyperbolic_tangent(dots * (p.scale / p.soft_cap));
    }
    return dots * p.scale;
}

// What dropout multiplies weights by.
fn dropout_factors(head: u32, queries: vec4<u32>, keys: vec4<u32>) -> vec4<f32> {
    if DROPOUT {
        return select(vec4(0.0), vec4(p.mask_scale), mask_keeps(vec4(work.sample), head * p.mask_rows + queries, keys));
    }
    return vec4(1.0);
}

// Adds to each row of `sums` the tokens of a slot, each times its one of `factors`.
fn add_products(sums: ptr<function, HeadShare>, factors: TileShare, slot: u32) {
    var in_units = factors;
    var exponents = vec4(LEAST_EXPONENT);
    for (var n = 0u; n < TILE_SHARE; n++) {
        in_units[n] *= units_at(columns_of(slot * COLUMNS, n));
        exponents = max(exponents, finite_exponents(in_units[n]));
    }
    exponents = shared_exponent(exponents, ROW_THREADS);
    for (var n = 0u; n < TILE_SHARE; n++) {
        let scaled = vec4<f16>(in_units[n] * scales_of(exponents));
        let at = work.row * WEIGHT_PITCH + columns_of(0u, n);
        weights[at.x] = scaled.x;
        weights[at.y] = scaled.y;
        weights[at.z] = scaled.z;
        weights[at.w] = scaled.w;
    }
    for (var first = 0u; first < WIDTH; first += RESULT_COLUMNS) {
        let count = min(RESULT_COLUMNS, WIDTH - first);
        workgroupBarrier();
        if work.subgroup < SUBGROUPS {
            for (var column = 0u; column < count; column += p.column_step) {
                var product = Sums();
                for (var token = 0u; token < COLUMNS; token += SIDE) {
                    let left = coopLoadT<Left>(&weights[work.subgroup * SIDE * WEIGHT_PITCH + token], WEIGHT_PITCH);
                    let right = coopLoadT<Right>(&panel[(slot * COLUMNS + token) * PANEL_PITCH + first + column], PANEL_PITCH);
                    product = coopMultiplyAdd(left, right, product);
                }
                store_results(column, product);
            }
        }
        workgroupBarrier();
        for (var n = 0u; n < count / 4u / ROW_THREADS; n++) {
            (*sums)[first / 4u / ROW_THREADS + n] += own_results(columns_of(0u, n)) * units_of(exponents);
        }
    }
}

// Where quad `n` of this thread's share of its row is in an operand.
fn place_of(tokens: Tokens, n: u32) -> u32 {
    return tokens.start + min(work.first_row + work.row, tokens.count - 1u) * tokens.pitch
        + work.part + n * ROW_THREADS;
}

const QUERY = 0u;
const KEY = 1u;
const VALUE = 2u;
const DOUTPUT = 3u;

//@kernel cooperative_attention
// Under every score, and finite, so that no infinities are subtracted.
const LOWEST = -1e38;

fn operand_get(operand: u32, index: u32) -> vec4<f32> {
    switch operand {
        case QUERY: { return query_get(index); }
        case KEY: { return key_get(index); }
        default: { return value_get(index); }
    }
}

// A query's sums are rescaled whenever its largest score grows.
@compute @workgroup_size(THREADS)
fn main(member: Member) {
    if !take_work(member, p.heads) {
        return;
    }
    let queries = query_tokens(work.head);
    let keys = key_tokens(work.head / (p.heads / p.kv_heads));
    let query = work.first_row + work.row;
    let unit = stage_rows(QUERY, queries);
    let query_$i = kept_matrix($iu);
    workgroupBarrier();

    let band = visible_keys();
    let seen = seen_columns(band);
    var output = HeadShare();
    var largest = LOWEST;
    var total = 0.0;
    for (var first = seen.x; first < seen.y; first += COLUMNS) {
        stage(KEY, keys, first, 0u);
        stage(VALUE, keys, first, 1u);
        workgroupBarrier();
        if work.subgroup < SUBGROUPS {
            for (var column = 0u; column < COLUMNS; column += p.column_step) {
                var dots = Sums();
                dots = coopMultiplyAdd(query_$i, token_matrix(column, $iu), dots);
                store_results(column, dots);
            }
        }
        workgroupBarrier();

        var share: TileShare;
        var shift = largest;
        for (var n = 0u; n < TILE_SHARE; n++) {
            let scores = select(vec4(LOWEST), scores_of(own_dots(0u, n, unit)), is_visible(band, columns_of(first, n)));
            shift = max(shift, max(max(scores.x, scores.y), max(scores.z, scores.w)));
            share[n] = scores;
        }
        shift = shared_max(shift, ROW_THREADS);
        let shrink = exp(largest - shift);
        largest = shift;
        total *= shrink;
        for (var n = 0u; n < HEAD_SHARE; n++) {
            output[n] *= shrink;
        }
        for (var n = 0u; n < TILE_SHARE; n++) {
            let columns = columns_of(first, n);
            let terms = select(vec4(0.0), exp(share[n] - shift), is_visible(band, columns));
            total += lane_sum(terms);
            share[n] = terms * dropout_factors(work.head, vec4(query), columns);
        }
        add_products(&output, share, 1u);
    }

    let denominator = row_sum(total);
    if query >= work.queries {
        return;
    }
    if work.part == 0u {
        log_sum_exp_set(statistic_of(work.head, query), largest + log(denominator));
    }
    for (var n = 0u; n < HEAD_SHARE; n++) {
        output_set(place_of(queries, n), output[n] / denominator);
    }
}

//@kernel cooperative_dquery cooperative_dkeys
fn operand_get(operand: u32, index: u32) -> vec4<f32> {
    switch operand {
        case QUERY: { return query_get(index); }
        case KEY: { return key_get(index); }
        case VALUE: { return value_get(index); }
        default: { return doutput_get(index); }
    }
}

// The gradients of dot products. `dweights` are those of their weights before dropout, and `means`
// the means of those under the softmax.
fn dot_gradients(scores: vec4<f32>, terms: vec4<f32>, dweights: vec4<f32>, means: vec4<f32>) -> vec4<f32> {
    let gradients = terms * (dweights - means) * p.scale;
    if SOFT_CAP {
        let squashed = scores / p.soft_cap;
        return gradients * (1.0 - squashed * squashed);
    }
    return gradients;
}

//@kernel cooperative_dquery
// It also writes `means`, so it runs before the kernel of the keys.
@compute @workgroup_size(THREADS)
fn main(member: Member) {
    if !take_work(member, p.heads) {
        return;
    }
    let queries = query_tokens(work.head);
    let keys = key_tokens(work.head / (p.heads / p.kv_heads));
    let query = work.first_row + work.row;
    let query_unit = stage_rows(QUERY, queries);
    let query_$i = kept_matrix($iu);
    let doutput_unit = stage_rows(DOUTPUT, queries);
    let doutput_$i = kept_matrix($iu);
    workgroupBarrier();

    var mean = 0.0;
    for (var n = 0u; n < HEAD_SHARE; n++) {
        mean += dot(output_get(place_of(queries, n)), doutput_get(place_of(queries, n)));
    }
    mean = row_sum(mean);
    let shift = log_sum_exp_get(statistic_of(work.head, query));

    let band = visible_keys();
    let seen = seen_columns(band);
    var dquery = HeadShare();
    for (var first = seen.x; first < seen.y; first += COLUMNS) {
        stage(KEY, keys, first, 0u);
        stage(VALUE, keys, first, 1u);
        workgroupBarrier();
        if work.subgroup < SUBGROUPS {
            for (var column = 0u; column < COLUMNS; column += p.column_step) {
                var dots = Sums();
                var dweights = Sums();
                dots = coopMultiplyAdd(query_$i, token_matrix(column, $iu), dots);
                dweights = coopMultiplyAdd(doutput_$i, token_matrix(COLUMNS + column, $iu), dweights);
                store_results(column, dots);
                store_results(COLUMNS + column, dweights);
            }
        }
        workgroupBarrier();

        var share: TileShare;
        for (var n = 0u; n < TILE_SHARE; n++) {
            let columns = columns_of(first, n);
            let scores = scores_of(own_dots(0u, n, query_unit));
            let dweights = own_dots(1u, n, doutput_unit) * dropout_factors(work.head, vec4(query), columns);
            let gradients = dot_gradients(scores, exp(scores - shift), dweights, vec4(mean));
            share[n] = select(vec4(0.0), gradients, is_visible(band, columns));
        }
        add_products(&dquery, share, 0u);
    }

    if query >= work.queries {
        return;
    }
    if work.part == 0u {
        means_set(statistic_of(work.head, query), mean);
    }
    for (var n = 0u; n < HEAD_SHARE; n++) {
        dquery_set(place_of(queries, n), dquery[n]);
    }
}

//@kernel cooperative_dkeys
// The queries of every head that these keys serve stream past, so no two workgroups add to one sum.
@compute @workgroup_size(THREADS)
fn main(member: Member) {
    if !take_work(member, p.kv_heads) {
        return;
    }
    let keys = key_tokens(work.head);
    let key = work.first_row + work.row;
    let key_unit = stage_rows(KEY, keys);
    let key_$i = kept_matrix($iu);
    let value_unit = stage_rows(VALUE, keys);
    let value_$i = kept_matrix($iu);
    workgroupBarrier();

    let of_queries = visible_keys();
    let band = Band(of_queries.columns, of_queries.rows, 1 - of_queries.high, 1 - of_queries.low);
    let seen = seen_columns(band);
    let group = p.heads / p.kv_heads;
    var dkey = HeadShare();
    var dvalue = HeadShare();
    for (var head = work.head * group; head < (work.head + 1u) * group; head++) {
        for (var first = seen.x; first < seen.y; first += COLUMNS) {
            stage(QUERY, query_tokens(head), first, 0u);
            stage(DOUTPUT, query_tokens(head), first, 1u);
            workgroupBarrier();
            if work.subgroup < SUBGROUPS {
                for (var column = 0u; column < COLUMNS; column += p.column_step) {
                    var dots = Sums();
                    var dweights = Sums();
                    dots = coopMultiplyAdd(key_$i, token_matrix(column, $iu), dots);
                    dweights = coopMultiplyAdd(value_$i, token_matrix(COLUMNS + column, $iu), dweights);
                    store_results(column, dots);
                    store_results(COLUMNS + column, dweights);
                }
            }
            workgroupBarrier();

            var kept_weights: TileShare;
            var gradients: TileShare;
            for (var n = 0u; n < TILE_SHARE; n++) {
                let columns = columns_of(first, n);
                var shifts: vec4<f32>;
                var means: vec4<f32>;
                for (var lane = 0u; lane < 4u; lane++) {
                    shifts[lane] = log_sum_exp_get(statistic_of(head, columns[lane]));
                    means[lane] = means_get(statistic_of(head, columns[lane]));
                }
                let scores = scores_of(own_dots(0u, n, key_unit));
                let terms = exp(scores - shifts);
                let kept = dropout_factors(head, columns, vec4(key));
                let visible = is_visible(band, columns);
                kept_weights[n] = select(vec4(0.0), terms * kept, visible);
                gradients[n] = select(vec4(0.0), dot_gradients(scores, terms, own_dots(1u, n, value_unit) * kept, means), visible);
            }
            add_products(&dvalue, kept_weights, 1u);
            add_products(&dkey, gradients, 0u);
        }
    }

    if key >= work.keys {
        return;
    }
    for (var n = 0u; n < HEAD_SHARE; n++) {
        dkey_set(place_of(keys, n), dkey[n]);
        dvalue_set(place_of(keys, n), dvalue[n]);
    }
}
