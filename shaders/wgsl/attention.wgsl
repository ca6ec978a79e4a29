// Attention and its gradients. `include/attention_tiles.wgsl` describes the tiles that they walk.

//@use attention_decay
//@use mask
//@use tanh
//@use attention_tiles

//@kernel attention attention_dquery
const OWNS_KEYS = false;
const RESULTS = 1u;

fn exponentials(scores: mat4x4<f32>, shift: V) -> mat4x4<f32> {
    let exponents = scores - mat4x4(shift, shift, shift, shift);
    return mat4x4(exp(exponents[0]), exp(exponents[1]), exp(exponents[2]), exp(exponents[3]));
}

//@kernel attention
// Combines two numbers for each row over the band.
fn over_band(work: Work, largest: bool, local: mat2x4<f32>) -> mat2x4<f32> {
    workgroupBarrier();
    row_tile[row_slot(work, work.seat)] = local[0];
    row_tile[row_slot(work, work.seat) + BAND] = local[1];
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
