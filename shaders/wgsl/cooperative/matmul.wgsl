// Products on cooperative matrices, which a GPU multiplies on its matrix units.
//
// A workgroup takes a square tile of the result, and four of its subgroups take a quarter each. A
// quarter is FRAGMENTS by FRAGMENTS matrices of SIDE by SIDE sums. The host defines those numbers and
// the types, and repeats each line with `$i` for every fragment down, and with `$j` for every one across.
// If SCALED, the factors are f16, and each row of `a` and each column of `b` has a scale.

//@use f16_scaling
//@use matmul_block

fn quads_of(line_count: u32) -> u32 {
    return (line_count + 3u) / 4u;
}

//@kernel exponents exponents_of_blocks
const GROUP_QUADS = 4u;
const FINDERS = THREADS / GROUP_QUADS;

var<workgroup> found: array<vec4<u32>, THREADS>;

// Finds the largest exponent of each line. The first workgroups take `a`, and the rest `b`.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let index = group_index(place.group);
    if index < p.a_groups {
        a_find_exponents(index, place.lane, p.rows);
    } else {
        b_find_exponents(index - p.a_groups, place.lane, p.columns);
    }
}

//@kernel cooperative cooperative_of_blocks
//@use matmul_result_aligned

//@kernel cooperative_unaligned
//@use matmul_result_unaligned

//@kernel cooperative cooperative_unaligned cooperative_of_blocks
const QUARTERS = 4u;
const QUARTER_SIDE = FRAGMENTS * SIDE;
const TILE_SIDE = 2u * QUARTER_SIDE;
const TILE_QUADS = TILE_SIDE / 4u;
const FRAGMENT_QUADS = SIDE * SIDE / 4u;

struct Member {
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) lane: u32,
    @builtin(subgroup_id) subgroup: u32,
}

var<workgroup> results: array<f32, QUARTERS * SIDE * SIDE>;

// A quarter's first row and column in the tile.
fn corner_of(quarter: u32) -> vec2<u32> {
    return vec2(quarter / 2u, quarter % 2u) * QUARTER_SIDE;
}

// `coopLoadT` reads rows, and `coopLoad` columns.
fn a_fragment(row: u32, step: u32) -> Left {
    if A_DEPTH_IS_INNER {
        return coopLoadT<Left>(&a_panel[row * A_PITCH + step], A_PITCH);
    }
    return coopLoad<Left>(&a_panel[step * A_PITCH + row], A_PITCH);
}

fn b_fragment(column: u32, step: u32) -> Right {
    if B_DEPTH_IS_INNER {
        return coopLoad<Right>(&b_panel[column * B_PITCH + step], B_PITCH);
    }
    return coopLoadT<Right>(&b_panel[step * B_PITCH + column], B_PITCH);
}

// In two equal steps, since the whole factor may be past the range of f32.
fn scaled_back(sums: vec4<f32>, at: vec2<u32>) -> vec4<f32> {
    let both = a_tile_exponents[at.x / 4u][at.x % 4u] + b_tile_exponents[at.y / 4u];
    return sums * units_of(both / 2u) * units_of((both + 1u) / 2u);
}

// Writes one fragment of each quarter. Which lane holds which sum is the driver's secret, so they
// pass through workgroup memory. `first` is the tile's first quad, down and across.
fn finish(member: Member, batch: u32, first: vec2<u32>, fragment: vec2<u32>, sums: Sums) {
    workgroupBarrier();
    if member.subgroup < QUARTERS {
        coopStoreT(sums, &results[member.subgroup * SIDE * SIDE], SIDE);
    }
    workgroupBarrier();
    for (var quad = member.lane; quad < QUARTERS * FRAGMENT_QUADS; quad += THREADS) {
        let element = quad % FRAGMENT_QUADS * 4u;
        let at = corner_of(quad / FRAGMENT_QUADS) + fragment * SIDE + vec2(element / SIDE, element % SIDE);
        let slots = 4u * quad + LANE_NUMBERS;
        var values = vec4(results[slots.x], results[slots.y], results[slots.z], results[slots.w]);
        if SCALED {
            values = scaled_back(values, at);
        }
        let row = 4u * first.x + at.x;
        if row < p.rows {
            finish_row(batch * p.out_strides.y + row * p.out_strides.z, first.y + at.y / 4u, values);
        }
    }
}

// A driver may choose smaller subgroups than the host allowed for. The spare ones only move values.
@compute @workgroup_size(THREADS)
fn main(member: Member) {
    let index = group_index(member.group);
    let batch = index / p.tiles_across / p.tiles_down;
    if batch >= p.batch {
        return;
    }
    let first = vec2(index / p.tiles_across % p.tiles_down, index % p.tiles_across) * TILE_QUADS;
    if SCALED {
        a_fetch_exponents(member.lane, batch, first.x, p.rows);
        b_fetch_exponents(member.lane, batch, first.y, p.columns);
    }
    let corner = corner_of(member.subgroup);
    var sums_$i_$j = Sums();
    for (var k = 0u; k < p.depth; k += PANEL_DEPTH) {
        workgroupBarrier();
        a_stage(member.lane, batch, first.x, k, p.rows);
        b_stage(member.lane, batch, first.y, k, p.columns);
        workgroupBarrier();
        if member.subgroup < QUARTERS {
            for (var step = 0u; step < PANEL_DEPTH; step += SIDE) {
                let a_$i = a_fragment(corner.x + $iu * SIDE, step);
                let b_$j = b_fragment(corner.y + $ju * SIDE, step);
                sums_$i_$j = coopMultiplyAdd(a_$i, b_$j, sums_$i_$j);
            }
        }
    }
    finish(member, batch, first, vec2($iu, $ju), sums_$i_$j);
}

//@kernel exponents_of_blocks cooperative_of_blocks
// `b` is a quantised weight, whose rows are its lines or else its steps.
//@use quantized_blocks

fn stored_word(row: u32, index: u32) -> u32 {
    return b_get(row * p.b_strides.z + index);
}

fn b_step(quad: u32, k: u32) -> vec4<f32> {
    return select(vec4(0.0), decode(min(k, p.depth - 1u), quad), k < p.depth);
}

// As that of `matmul_operand.wgsl`.
fn b_block(batch: u32, quad: u32, k: u32, line_count: u32) -> Block {
    if B_READS == ALONG_DEPTH {
        let lines = min(quad * 4u + LANE_NUMBERS, vec4(line_count - 1u));
        let at = k / 4u;
        return transpose(Block(decode(lines.x, at), decode(lines.y, at), decode(lines.z, at), decode(lines.w, at)));
    }
    let clamped = min(quad, line_count / 4u - 1u);
    return Block(b_step(clamped, k), b_step(clamped, k + 1u), b_step(clamped, k + 2u), b_step(clamped, k + 3u));
}
