//! Convolution, as matrix products with bounded chunks of patches.

use std::ops::Range;

use super::frame::{Frame, Region, shape_of};
use super::operand::{GpuBuffer, Operand};
use crate::Result;
use crate::accel::{Accelerator, Binary, DType, Geometry, Reduction, Target, View};

/// A back end that can gather patches.
pub(crate) trait Patcher: Accelerator<Buffer: GpuBuffer> + Sized {
    /// The rows of a chunk's scratch lie a multiple of this many values apart.
    const ALIGNMENT: usize;

    /// The most values in the patches or results of a chunk, unless one window has more.
    fn most_values(&self) -> usize;

    /// The type in which to hold the factors of a product of these two.
    fn factor_dtype(a: DType, b: DType) -> DType;

    /// A matrix product whose result may have gaps between its rows, if `ALIGNMENT` is not 1.
    fn multiply(&self, [a, b, out]: [&Operand<Self::Buffer>; 3], accumulate: bool) -> Result<()> {
        self.matmul(a.view(), b.view(), Target { view: out.view(), accumulate })
    }

    /// Fills the patches of `chunk` from the whole input.
    fn unfold(&self, chunk: &Chunk<Self::Buffer>, x: &Operand<Self::Buffer>) -> Result<()>;

    /// Adds each element of the patches to the element of the whole f32 `dx` that it stands for.
    fn fold(&self, chunk: &Chunk<Self::Buffer>, dx: &Operand<Self::Buffer>) -> Result<()>;
}

/// A box of a convolution's windows whose patches fit in bounded scratch.
pub(crate) struct Chunk<B> {
    pub geometry: Geometry,
    /// Over the input's channels.
    pub frame: Frame,
    groups: Range<usize>,
    /// Scratch, `[groups, inputs·taps, windows]`.
    pub patches: Operand<B>,
    /// Scratch, `[groups, outputs, windows]`.
    results: Operand<B>,
}

impl<B: GpuBuffer> Chunk<B> {
    /// Its box of the whole result.
    fn result_region(&self) -> Region {
        let (mut region, outputs) = (self.frame.windows.clone(), self.geometry.outputs);
        region[1] = self.groups.start * outputs..self.groups.end * outputs;
        region
    }

    /// Its results, shaped like [that box](Self::result_region).
    fn result_images(&self) -> Operand<B> {
        let shape @ [_, _, rows, columns] = shape_of(&self.result_region());
        let strides = [rows * columns, self.results.strides[1], columns, 1];
        Operand { shape: shape.into(), strides: strides.into(), ..self.results.clone() }
    }
}

/// `0..len` in the fewest ranges of at most `most`, of nearly one size.
pub(crate) fn even_pieces(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let size = len.div_ceil(len.div_ceil(most));
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

/// Calls `run` on chunks that cover the result. All use the same scratch, whose patches and
/// results have these `dtypes`.
fn each_chunk<G: Patcher>(
    gpu: &G,
    geometry: Geometry,
    dtypes: [DType; 2],
    run: impl Fn(&Chunk<G::Buffer>) -> Result<()>,
) -> Result<()> {
    let Geometry { batch, groups, inputs, outputs, axes } = geometry;
    if batch == 0 || outputs == 0 {
        return Ok(());
    }
    let depth = inputs * geometry.taps();
    let mut room = gpu.most_values() / depth.max(outputs);
    // Whole rows come first, then whole images, and only then more groups.
    let most = [axes[1].windows, axes[0].windows, batch, groups].map(|len| {
        let most = room.clamp(1, len);
        room /= len;
        most
    });
    // Padding would multiply the size of a very short row.
    let pitch = |windows: usize| {
        if windows < G::ALIGNMENT { windows } else { windows.next_multiple_of(G::ALIGNMENT) }
    };
    let room_of_row = most[3] * pitch(most[..3].iter().product());
    let patches = Operand::scratch(gpu, dtypes[0], &[depth * room_of_row])?;
    let results = Operand::scratch(gpu, dtypes[1], &[outputs * room_of_row])?;
    let whole = Frame::whole(axes, batch, groups * inputs);

    let run_box = |groups: &Range<usize>, [images, rows, columns]: [&Range<usize>; 3]| {
        let windows = images.len() * rows.len() * columns.len();
        let [patches, results] = [(&patches, depth), (&results, outputs)].map(|(all, rows)| {
            let shape = [groups.len(), rows, pitch(windows)];
            all.narrow(0, &(0..shape.iter().product())).reshaped(&shape).narrow(2, &(0..windows))
        });
        let channels = groups.start * inputs..groups.end * inputs;
        let frame = whole.reading([images.clone(), channels, rows.clone(), columns.clone()]);
        run(&Chunk { geometry, frame, groups: groups.clone(), patches, results })
    };
    for groups in even_pieces(groups, most[3]) {
        for images in even_pieces(batch, most[2]) {
            for rows in even_pieces(axes[0].windows, most[1]) {
                for columns in even_pieces(axes[1].windows, most[0]) {
                    run_box(&groups, [&images, &rows, &columns])?;
                }
            }
        }
    }
    Ok(())
}

pub(crate) fn dense<B: GpuBuffer>(view: View<B>) -> Result<Operand<B>> {
    Operand::dense(view, view.shape)
}

/// A weight or its gradient, as `[groups, outputs, depth]`.
pub(crate) fn by_group<B: GpuBuffer>(weight: View<B>, geometry: Geometry) -> Result<Operand<B>> {
    Operand::dense(weight, &[geometry.groups, geometry.outputs, geometry.inputs * geometry.taps()])
}

pub(crate) fn forward<G: Patcher>(
    gpu: &G,
    geometry: Geometry,
    [x, weight, out]: [&Operand<G::Buffer>; 3],
    bias: Option<Operand<G::Buffer>>,
) -> Result<()> {
    let bias =
        bias.map(|bias| Operand { shape: out.shape.clone(), strides: [0, 1, 0, 0].into(), ..bias });
    each_chunk(gpu, geometry, [G::factor_dtype(x.dtype, weight.dtype), DType::F32], |chunk| {
        gpu.unfold(chunk, x)?;
        gpu.multiply([&weight.narrow(0, &chunk.groups), &chunk.patches, &chunk.results], false)?;
        let (sums, out) = (chunk.result_images(), out.part(&chunk.result_region()));
        match bias.as_ref().map(|bias| bias.part(&chunk.result_region())) {
            Some(bias) => gpu.binary(Binary::Add, sums.view(), bias.view(), out.view()),
            None => gpu.copy(sums.view(), out.view()),
        }
    })
}

pub(crate) fn input_gradient<G: Patcher>(
    gpu: &G,
    geometry: Geometry,
    [weight, dy, dx]: [&Operand<G::Buffer>; 3],
    accumulate: bool,
) -> Result<()> {
    let dtypes = [DType::F32, G::factor_dtype(weight.dtype, dy.dtype)];
    sum_into(gpu, dx, accumulate, |dx| {
        each_chunk(gpu, geometry, dtypes, |chunk| {
            gpu.copy(dy.part(&chunk.result_region()).view(), chunk.result_images().view())?;
            let weight = weight.narrow(0, &chunk.groups).swapped(1, 2);
            gpu.multiply([&weight, &chunk.results, &chunk.patches], false)?;
            gpu.fold(chunk, dx)
        })
    })
}

pub(crate) fn weight_gradient<G: Patcher>(
    gpu: &G,
    geometry: Geometry,
    [x, dy, dweight]: [&Operand<G::Buffer>; 3],
    accumulate: bool,
) -> Result<()> {
    sum_into(gpu, dweight, accumulate, |dweight| {
        each_chunk(gpu, geometry, [G::factor_dtype(x.dtype, dy.dtype); 2], |chunk| {
            gpu.unfold(chunk, x)?;
            gpu.copy(dy.part(&chunk.result_region()).view(), chunk.result_images().view())?;
            let patches = chunk.patches.clone().swapped(1, 2);
            gpu.multiply([&chunk.results, &patches, &dweight.narrow(0, &chunk.groups)], true)
        })
    })
}

/// Lets `add` add to `out` many times, from zeros unless `accumulate`.
fn sum_into<G: Patcher>(
    gpu: &G,
    out: &Operand<G::Buffer>,
    accumulate: bool,
    add: impl FnOnce(&Operand<G::Buffer>) -> Result<()>,
) -> Result<()> {
    out.update_in_f32(gpu, accumulate, |out| {
        if !accumulate {
            gpu.fill(0.0, out.view())?;
        }
        add(out)
    })
}

/// Sums `sums`, which has a row for each image, into the gradient of a depthwise weight.
pub(crate) fn sum_images<G: Patcher>(
    gpu: &G,
    sums: &Operand<G::Buffer>,
    dweight: &Operand<G::Buffer>,
    accumulate: bool,
) -> Result<()> {
    let sums = sums.reshaped(&[1, sums.shape[0], dweight.numel()]);
    let dweight = dweight.reshaped(&[1, dweight.numel()]);
    if !accumulate {
        return gpu.reduce(Reduction::Sum, sums.view(), dweight.view());
    }
    let total = Operand::scratch(gpu, DType::F32, &dweight.shape)?;
    gpu.reduce(Reduction::Sum, sums.view(), total.view())?;
    gpu.binary(Binary::Add, dweight.view(), total.view(), dweight.view())
}
