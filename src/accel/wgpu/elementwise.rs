//! Kernels that compute each element from the same element of strided operands.

use super::kernel::Kernel;
use super::operand::{Dims, Operand};
use super::source::{Form, Shader, shader};
use super::{Wgpu, WgpuView};
use crate::Result;
use crate::accel::shapes::rotary_sizes;
use crate::accel::{Binary, DType, Unary, merge_dims};
use crate::error::ensure;

/// The dimensions that a shader walks. The host loops over any more.
const RANK: usize = 4;

struct Map<'a, const N: usize> {
    shader: Shader,
    kernel: &'static str,
    /// The inputs, and then the outputs.
    operands: [(&'static str, WgpuView<'a>); N],
    inputs: usize,
    /// Whether the elements are u32s that must not pass through f32.
    ids: bool,
}

impl<const N: usize> Map<'_, N> {
    fn run(self, gpu: &Wgpu, arguments: impl Fn(Kernel) -> Kernel) -> Result<()> {
        let views = self.operands.map(|(_, view)| view);
        let shape = views[N - 1].shape;
        let mut operands = Vec::new();
        for view in views {
            ensure!(view.shape == shape, "wgpu", "shapes {:?} and {shape:?} differ", view.shape);
            operands.push(Operand::strided(view)?);
        }
        if shape.contains(&0) {
            return Ok(());
        }
        let (mut merged, all_strides) = merge_dims(shape, &views);
        let padding = RANK.saturating_sub(merged.len());
        merged.insert_from_slice(0, &[1; RANK][..padding]);
        for (operand, strides) in operands.iter_mut().zip(all_strides) {
            operand.strides = std::iter::repeat_n(0, padding).chain(strides).collect();
            operand.shape = merged.clone();
        }
        self.run_merged(gpu, &operands, &arguments)
    }

    fn run_merged(
        &self,
        gpu: &Wgpu,
        operands: &[Operand],
        arguments: &impl Fn(Kernel) -> Kernel,
    ) -> Result<()> {
        let shape = &operands[0].shape;
        let Ok(shape) = <[usize; RANK]>::try_from(&shape[..]) else {
            let dim = (0..shape.len()).min_by_key(|&dim| shape[dim]).unwrap_or_default();
            return (0..shape[dim]).try_for_each(|index| {
                let slices: Vec<_> =
                    operands.iter().map(|operand| slice(operand, dim, index)).collect();
                self.run_merged(gpu, &slices, arguments)
            });
        };
        gpu.each_window(
            shape,
            |window| std::array::from_fn(|index| operands[index].part(window)),
            |_, operands| self.dispatch(gpu, &operands, arguments),
        )
    }

    fn dispatch(
        &self,
        gpu: &Wgpu,
        operands: &[Operand; N],
        arguments: &impl Fn(Kernel) -> Kernel,
    ) -> Result<()> {
        let repeats = |index: usize| index < self.inputs && operands[index].strides[RANK - 1] == 0;
        let aligned = (0..N).all(|index| repeats(index) || operands[index].is_vectorizable());
        let lanes = if aligned && !self.ids { 4 } else { 1 };
        let mut shape = Dims::from(&operands[0].shape[..]);
        shape[RANK - 1] /= lanes;
        let rank = match shape[..] {
            [1, 1, 1, _] => 1,
            [1, 1, ..] => 2,
            _ => RANK,
        };
        let count = shape.iter().product();
        let mut kernel = gpu.kernel(self.shader, self.kernel, lanes).constant("RANK", rank);
        for (index, (operand, (name, _))) in operands.iter().zip(&self.operands).enumerate() {
            let form = match (self.ids, repeats(index) && lanes > 1) {
                (true, _) => Form::Ids,
                (_, true) => Form::Splats,
                _ => Form::Vectors,
            };
            kernel = kernel.bind(name, operand, form, index >= self.inputs).with_strides();
        }
        arguments(kernel.uints("shape", &shape, 1).uint("count", count)).run_threads(count)
    }
}

fn slice(operand: &Operand, dim: usize, index: usize) -> Operand {
    let mut slice = operand.narrow(dim, &(index..index + 1));
    slice.shape.remove(dim);
    slice.strides.remove(dim);
    slice
}

pub(super) fn fill(gpu: &Wgpu, value: f32, out: WgpuView) -> Result<()> {
    let (shader, operands) = (shader!("copy"), [("out", out)]);
    let map = Map { shader, kernel: "fill", operands, inputs: 0, ids: false };
    map.run(gpu, |kernel| kernel.float("value", value))
}

pub(super) fn copy(gpu: &Wgpu, x: WgpuView, out: WgpuView) -> Result<()> {
    let (operands, ids) = ([("x", x), ("out", out)], [x.dtype, out.dtype] == [DType::U32; 2]);
    Map { shader: shader!("copy"), kernel: "copy", operands, inputs: 1, ids }
        .run(gpu, |kernel| kernel)
}

pub(super) fn binary(gpu: &Wgpu, op: Binary, [a, b, out]: [WgpuView; 3]) -> Result<()> {
    let (shader, operands) = (shader!("binary"), [("a", a), ("b", b), ("out", out)]);
    let map = Map { shader, kernel: "binary", operands, inputs: 2, ids: false };
    map.run(gpu, |kernel| kernel.constant("OP", op as usize))
}

/// A kernel of `unary.wgsl`, whose first `inputs` operands are read and the rest written.
pub(super) fn unary<const N: usize>(
    gpu: &Wgpu,
    kernel: &'static str,
    op: Unary,
    operands: [(&'static str, WgpuView); N],
    inputs: usize,
) -> Result<()> {
    let (number, [first, second]) = op.encoded();
    Map { shader: shader!("unary"), kernel, operands, inputs, ids: false }.run(gpu, |kernel| {
        kernel.constant("OP", number).float("first", first).float("second", second)
    })
}

pub(super) fn rotary(gpu: &Wgpu, inverse: bool, [x, cos_sin, out]: [WgpuView; 3]) -> Result<()> {
    let shape @ [_, positions, _, width] = rotary_sizes(x)?;
    let halves =
        |operand: Operand| [0..width / 2, width / 2..width].map(|half| operand.narrow(3, &half));
    let cos_sin = Operand::dense(cos_sin, &[positions, width])?;
    let [cosines, sines] =
        halves(Operand { shape: shape.into(), strides: [0, width, 0, 1].into(), ..cos_sin });
    let ([low, high], [new_low, new_high]) =
        (halves(Operand::dense(x, &shape)?), halves(Operand::dense(out, &shape)?));
    let operands = [
        ("cosines", cosines.view()),
        ("sines", sines.view()),
        ("low", low.view()),
        ("high", high.view()),
        ("new_low", new_low.view()),
        ("new_high", new_high.view()),
    ];
    let map = Map { shader: shader!("rotary"), kernel: "rotary", operands, inputs: 4, ids: false };
    map.run(gpu, |kernel| kernel.float("direction", if inverse { -1.0 } else { 1.0 }))
}
