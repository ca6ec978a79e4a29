// Tiled products. Each thread keeps `DOWN` by `ACROSS` blocks of 4 by 4 sums in registers. So that
// no driver has to unroll them, the host repeats each line with `$i` for every block down, and with
// `$j` for every block across.
//
// Every tile makes each sum by one `fma` after another, so the choice of tile changes no bit.

//@use matmul_block

fn add_step(sums: Block, a: vec4<f32>, b: vec4<f32>) -> Block {
    return Block(fma(a.xxxx, b, sums[0]), fma(a.yyyy, b, sums[1]), fma(a.zzzz, b, sums[2]), fma(a.wwww, b, sums[3]));
}

// `quads` is the block's place in the result, down and across.
fn finish(batch: u32, quads: vec2<u32>, sums: Block) {
    var rest = sums;
    for (var row = quads.x * 4u; row < min(quads.x * 4u + 4u, p.rows); row++) {
        finish_row(batch * p.out_strides.y + row * p.out_strides.z, quads.y, rest[0]);
        rest = Block(rest[1], rest[2], rest[3], rest[3]);
    }
}

//@kernel matmul_direct matmul_staged
//@use matmul_result_aligned

//@kernel matmul_direct_unaligned matmul_staged_unaligned
//@use matmul_result_unaligned

//@kernel matmul_direct matmul_direct_unaligned
fn add_steps(sums: Block, a: Block, b: Block) -> Block {
    return add_step(add_step(add_step(add_step(sums, a[0], b[0]), a[1], b[1]), a[2], b[2]), a[3], b[3]);
}

// Each thread has a tile of its own, and reads the operands itself.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let index = thread_index(place);
    let batch = index / p.tiles_across / p.tiles_down;
    if batch >= p.batch {
        return;
    }
    let first = vec2(index / p.tiles_across % p.tiles_down * DOWN, index % p.tiles_across * ACROSS);
    var sums_$i_$j = Block();
    for (var k = 0u; k < p.depth; k += 4u) {
        let a_$i = a_block(batch, first.x + $iu, k, p.rows);
        let b_$j = b_block(batch, first.y + $ju, k, p.columns);
        sums_$i_$j = add_steps(sums_$i_$j, a_$i, b_$j);
    }
    finish(batch, first + vec2($iu, $ju), sums_$i_$j);
}

//@kernel matmul_staged matmul_staged_unaligned
const PANEL_DEPTH = 16u;
const A_QUADS = THREADS_DOWN * DOWN;
const B_QUADS = THREADS_ACROSS * ACROSS;
const A_LOADERS = A_QUADS * PANEL_DEPTH / 4u;
const B_LOADERS = B_QUADS * PANEL_DEPTH / 4u;
const_assert max(A_LOADERS, B_LOADERS) <= THREADS && A_QUADS % 8u == 0u && B_QUADS % 8u == 0u;

// A workgroup shares a tile, and a panel of each operand in its memory. It fetches the next panels
// while it multiplies these. A thread's blocks lie apart, so that neighbours have neighbouring ones.
@compute @workgroup_size(THREADS)
fn main(place: Place) {
    let index = group_index(place.group);
    let batch = index / p.tiles_across / p.tiles_down;
    if batch >= p.batch {
        return;
    }
    let first = vec2(index / p.tiles_across % p.tiles_down * A_QUADS, index % p.tiles_across * B_QUADS);
    let local_offset = vec2(place.lane / THREADS_ACROSS, place.lane % THREADS_ACROSS);
    // The first threads fetch `a`, and the last ones `b`.
    let loads_a = place.lane < A_LOADERS;
    let loads_b = place.lane >= THREADS - B_LOADERS;
    let a_own = a_share(place.lane % A_LOADERS);
    let b_own = b_share(place.lane % B_LOADERS);

    var sums_$i_$j = Block();
    for (var k = 0u; k < p.depth + PANEL_DEPTH; k += PANEL_DEPTH) {
        var a_next = Block();
        var b_next = Block();
        if loads_a && k + a_own.y < p.depth {
            a_next = a_block(batch, first.x + a_own.x, k + a_own.y, p.rows);
        }
        if loads_b && k + b_own.y < p.depth {
            b_next = b_block(batch, first.y + b_own.x, k + b_own.y, p.columns);
        }
        if k > 0u {
            for (var step = 0u; step < PANEL_DEPTH; step++) {
                let a_$i = a_panel[a_slot(local_offset.x + $iu * THREADS_DOWN, step)];
                let b_$j = b_panel[b_slot(local_offset.y + $ju * THREADS_ACROSS, step)];
                sums_$i_$j = add_step(sums_$i_$j, a_$i, b_$j);
            }
        }
        workgroupBarrier();
        if loads_a {
            a_stage(a_own, a_next);
        }
        if loads_b {
            b_stage(b_own, b_next);
        }
        workgroupBarrier();
    }
    finish(batch, first + local_offset + vec2($iu * THREADS_DOWN, $ju * THREADS_ACROSS), sums_$i_$j);
}
