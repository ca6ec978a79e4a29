//! Rotary position embedding.

use super::operand::{Operand, dims, lanes_for};
use super::source::shader;
use super::{Wgpu, WgpuView};
use crate::Result;
use crate::error::ensure;

pub(super) fn rotary(gpu: &Wgpu, inverse: bool, [x, turns, out]: [WgpuView; 3]) -> Result<()> {
    let shape @ [batch, positions, heads, width] = dims(x)?;
    ensure!(width % 2 == 0, "rotary", "the head width {width} is odd");
    let (x, out) = (Operand::dense(x, &shape)?, Operand::dense(out, &shape)?);
    let turns = Operand::dense(turns, &[positions, 2, width / 2])?;
    gpu.each_window(
        [batch, positions, heads],
        |window| [x.part(window), turns.narrow(0, &window[1]), out.part(window)],
        |[_, positions, heads], [x, turns, out]| {
            let lanes = lanes_for([&x, &turns, &out]);
            let count = x.numel() / 2 / lanes;
            (gpu.kernel(shader!("rotary"), "rotary", lanes).input("x", &x).with_strides())
                .input("turns", &turns)
                .output("out", &out)
                .uint("count", count)
                .uint("positions", positions.len())
                .uint("heads", heads.len())
                .uint("half_width", width / 2 / lanes)
                .float("direction", if inverse { -1.0 } else { 1.0 })
                .run_threads(count)
        },
    )
}
