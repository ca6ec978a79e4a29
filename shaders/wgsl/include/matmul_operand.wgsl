// How tiles read an operand, `[batch, lines, depth]`. The host adds this once for each, with `a` or
// `b` for `$x` and `A` or `B` for `$X`. A quad is 4 lines, and a block is 4 steps of one quad.

fn $x_step(start: u32, lines: vec4<u32>, k: u32) -> vec4<f32> {
    let at = start + min(k, p.depth - 1u) * p.$x_strides.w + lines;
    var values = $x_get(at.x);
    if $X_READS == SCALARS {
        values = vec4(values.x, $x_get(at.y).x, $x_get(at.z).x, $x_get(at.w).x);
    }
    return select(vec4(0.0), values, k < p.depth);
}

// Lines past the end repeat earlier ones, and their results are dropped. Steps past it are 0.
fn $x_block(batch: u32, quad: u32, k: u32, line_count: u32) -> Block {
    let start = batch * p.$x_strides.y;
    var lines = min(quad * 4u + LANE_NUMBERS, vec4(line_count - 1u)) * p.$x_strides.z;
    if $X_READS == ALONG_DEPTH {
        let at = start + lines + k / 4u;
        return transpose(Block($x_get(at.x), $x_get(at.y), $x_get(at.z), $x_get(at.w)));
    } else {
        if $X_READS == ACROSS_LINES {
            lines = vec4(min(quad, line_count / 4u - 1u));
        }
        return Block(
            $x_step(start, lines, k),
            $x_step(start, lines, k + 1u),
            $x_step(start, lines, k + 2u),
            $x_step(start, lines, k + 3u),
        );
    }
}

//@kernel matmul_staged matmul_staged_unaligned
var<workgroup> $x_panel: array<vec4<f32>, PANEL_DEPTH * $X_QUADS>;

// The quad and the first step of the panel's block that `loader` fetches. Neighbours fetch
// neighbouring memory.
fn $x_share(loader: u32) -> vec2<u32> {
    let along_depth = $X_READS == ALONG_DEPTH || ($X_READS == SCALARS && p.$x_strides.w < p.$x_strides.z);
    return select(
        vec2(loader % $X_QUADS, loader / $X_QUADS * 4u),
        vec2(loader / (PANEL_DEPTH / 4u), loader % (PANEL_DEPTH / 4u) * 4u),
        along_depth,
    );
}

// Swaps quads about, so that 8 neighbours use distinct banks whether they differ in quad or in block.
fn $x_slot(quad: u32, step: u32) -> u32 {
    return step * $X_QUADS + (quad ^ (step / 4u * 2u));
}

fn $x_stage(share: vec2<u32>, block: Block) {
    let slot = $x_slot(share.x, share.y);
    $x_panel[slot] = block[0];
    $x_panel[slot + $X_QUADS] = block[1];
    $x_panel[slot + 2u * $X_QUADS] = block[2];
    $x_panel[slot + 3u * $X_QUADS] = block[3];
}
