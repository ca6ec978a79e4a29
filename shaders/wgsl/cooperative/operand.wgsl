// How a cooperative product scales and stages an operand. The host adds this once for each, with `a`
// or `b` for `$x` and `A` or `B` for `$X`.

//@kernel exponents exponents_of_blocks cooperative cooperative_unaligned cooperative_of_blocks
// A panel keeps the order of its operand, so that neighbours write neighbouring memory.
const $X_DEPTH_IS_INNER = $X_READS != ACROSS_LINES;

// The quad and the first step of the block that `loader` takes, among `quads` by `depths` blocks.
fn $x_share(loader: u32, quads: u32, depths: u32) -> vec2<u32> {
    if $X_DEPTH_IS_INNER {
        return vec2(loader / depths, loader % depths * 4u);
    }
    return vec2(loader % quads, loader / quads * 4u);
}

//@kernel exponents exponents_of_blocks
fn $x_find_exponents(group: u32, lane: u32, line_count: u32) {
    let quads = quads_of(line_count);
    let groups = (quads + GROUP_QUADS - 1u) / GROUP_QUADS;
    let batch = group / groups;
    if batch >= p.batch {
        return;
    }
    let first = group % groups * GROUP_QUADS;
    let share = $x_share(lane, GROUP_QUADS, FINDERS);
    var largest = vec4(LEAST_EXPONENT);
    for (var k = share.y; k < p.depth; k += 4u * FINDERS) {
        let block = $x_block(batch, first + share.x, k, line_count);
        largest = max(largest, max(finite_exponents(block[0]), finite_exponents(block[1])));
        largest = max(largest, max(finite_exponents(block[2]), finite_exponents(block[3])));
    }
    found[share.x * FINDERS + share.y / 4u] = largest;
    workgroupBarrier();
    if lane < GROUP_QUADS && first + lane < quads {
        largest = vec4(0u);
        for (var finder = 0u; finder < FINDERS; finder++) {
            largest = max(largest, found[lane * FINDERS + finder]);
        }
        $x_exponents_set(batch * quads + first + lane, vec4<f32>(largest));
    }
}

//@kernel cooperative cooperative_unaligned cooperative_of_blocks
const $X_PITCH = select(TILE_SIDE, PANEL_DEPTH, $X_DEPTH_IS_INNER) + PADDING;

var<workgroup> $x_panel: array<Factor, select(PANEL_DEPTH, TILE_SIDE, $X_DEPTH_IS_INNER) * $X_PITCH>;
var<workgroup> $x_tile_exponents: array<vec4<u32>, TILE_QUADS>;

fn $x_fetch_exponents(lane: u32, batch: u32, first: u32, line_count: u32) {
    let quads = quads_of(line_count);
    for (var quad = lane; quad < TILE_QUADS; quad += THREADS) {
        $x_tile_exponents[quad] = vec4<u32>($x_exponents_get(batch * quads + min(first + quad, quads - 1u)));
    }
}

fn $x_put(start: u32, values: vec4<f32>) {
    let factors = vec4<Factor>(values);
    $x_panel[start] = factors.x;
    $x_panel[start + 1u] = factors.y;
    $x_panel[start + 2u] = factors.z;
    $x_panel[start + 3u] = factors.w;
}

// Fills the panel with the tile's lines, from step `k` on.
fn $x_stage(lane: u32, batch: u32, first: u32, k: u32, line_count: u32) {
    for (var loader = lane; loader < TILE_QUADS * PANEL_DEPTH / 4u; loader += THREADS) {
        let share = $x_share(loader, TILE_QUADS, PANEL_DEPTH / 4u);
        var block = Block();
        if k + share.y < p.depth {
            block = $x_block(batch, first + share.x, k + share.y, line_count);
        }
        if SCALED {
            let scales = scales_of($x_tile_exponents[share.x]);
            block = Block(block[0] * scales, block[1] * scales, block[2] * scales, block[3] * scales);
        }
        var start = share.y * $X_PITCH + share.x * 4u;
        if $X_DEPTH_IS_INNER {
            block = transpose(block);
            start = share.x * 4u * $X_PITCH + share.y;
        }
        $x_put(start, block[0]);
        $x_put(start + $X_PITCH, block[1]);
        $x_put(start + 2u * $X_PITCH, block[2]);
        $x_put(start + 3u * $X_PITCH, block[3]);
    }
}
