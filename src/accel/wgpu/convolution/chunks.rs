//! Boxes of a convolution's windows whose patches fit in bounded scratch.

use std::ops::Range;

use crate::Result;
use crate::accel::wgpu::Wgpu;
use crate::accel::wgpu::operand::Operand;
use crate::accel::wgpu::sliding::{Frame, Region, shape_of, within};
use crate::accel::wgpu::source::shader;
use crate::accel::{DType, Geometry};

/// The most values in the patches or results of a chunk, unless one window has more. It also keeps
/// the windows over one element, which a thread of `fold` loops over, within its square root.
const MOST_VALUES: usize = 1 << 24;
/// The taps that one thread of `unfold` copies.
const PIECE: usize = 16;

pub(super) struct Chunk<'a> {
    gpu: &'a Wgpu,
    geometry: Geometry,
    /// Over the input's channels.
    frame: Frame,
    pub groups: Range<usize>,
    /// Scratch, `[groups, inputs·taps, windows]`.
    pub patches: Operand,
    /// Scratch, `[groups, outputs, windows]`.
    pub results: Operand,
}

/// `0..len` in the fewest ranges of at most `most`, of nearly one size.
fn even_pieces(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let size = len.div_ceil(len.div_ceil(most));
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

/// Calls `run` on chunks that cover the result. All use the same scratch.
pub(super) fn each_chunk(
    gpu: &Wgpu,
    geometry: Geometry,
    run: impl Fn(&Chunk) -> Result<()>,
) -> Result<()> {
    let Geometry { batch, groups, inputs, outputs, axes } = geometry;
    if batch == 0 || outputs == 0 {
        return Ok(());
    }
    let depth = inputs * geometry.taps();
    let mut room = MOST_VALUES.min(gpu.window_bytes() / size_of::<f32>()) / depth.max(outputs);
    // Whole rows come first, then whole images, and only then more groups.
    let most = [axes[1].windows, axes[0].windows, batch, groups].map(|len| {
        let most = room.clamp(1, len);
        room /= len;
        most
    });
    let scratch = |rows: usize| gpu.scratch(DType::F32, &[rows * most.iter().product::<usize>()]);
    let (patches, results) = (scratch(depth)?, scratch(outputs)?);
    let whole = Frame::whole(axes, batch, groups * inputs);

    let run_box = |groups: &Range<usize>, [images, rows, columns]: [&Range<usize>; 3]| {
        let windows = images.len() * rows.len() * columns.len();
        let [patches, results] = [(&patches, depth), (&results, outputs)].map(|(all, rows)| {
            let shape = [groups.len(), rows, windows];
            all.narrow(0, &(0..shape.iter().product())).reshaped(&shape)
        });
        let channels = groups.start * inputs..groups.end * inputs;
        let frame = whole.reading([images.clone(), channels, rows.clone(), columns.clone()]);
        run(&Chunk { gpu, geometry, frame, groups: groups.clone(), patches, results })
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

impl Chunk<'_> {
    /// Its box of the whole result.
    pub fn result_region(&self) -> Region {
        let (mut region, outputs) = (self.frame.windows.clone(), self.geometry.outputs);
        region[1] = self.groups.start * outputs..self.groups.end * outputs;
        region
    }

    /// Its results, shaped like [that box](Self::result_region).
    pub fn result_images(&self) -> Operand {
        let shape @ [images, _, rows, columns] = shape_of(&self.result_region());
        let strides = [rows * columns, images * rows * columns, columns, 1];
        Operand { shape: shape.into(), strides: strides.into(), ..self.results.clone() }
    }

    /// The patches of some of its windows, `[taps, images, channels, rows, columns]`.
    fn patches_of(&self, frame: &Frame) -> Operand {
        let [images, channels, rows, columns] = shape_of(&self.frame.windows);
        let (taps, windows) = (self.geometry.taps(), images * rows * columns);
        let all = Operand {
            shape: [taps, images, channels, rows, columns][..].into(),
            strides: [windows, rows * columns, taps * windows, columns, 1][..].into(),
            ..self.patches.clone()
        };
        let own = within(&frame.windows, &self.frame.windows);
        (1..).zip(&own).fold(all, |part, (dim, range)| part.narrow(dim, range))
    }

    /// Fills its patches from the whole input.
    pub fn unfold(&self, x: &Operand) -> Result<()> {
        let cut = |frame: &Frame| [x.part(&frame.places), self.patches_of(frame)];
        self.frame.share_windows(self.gpu, cut, |frame, [x, patches]| {
            let mut shape = shape_of(&frame.windows);
            shape[0] *= self.geometry.taps().div_ceil(PIECE);
            (frame.kernel(self.gpu, shader!("convolution"), "unfold", &shape))
                .constant("PIECE", PIECE)
                .input("x", &x)
                .with_strides()
                .output("patches", &patches)
                .with_strides()
                .uint("images", x.shape[0])
                .uint("tap_pitch", patches.strides[0])
                .run_threads(shape.iter().product())
        })
    }

    /// Adds each element of its patches to the element of the whole `dx` that it stands for.
    pub fn fold(&self, dx: &Operand) -> Result<()> {
        let cut = |frame: &Frame| [dx.part(&frame.places), self.patches_of(frame)];
        self.frame.share_places(self.gpu, cut, |frame, [dx, patches]| {
            (frame.kernel(self.gpu, shader!("convolution"), "fold", &dx.shape))
                .input("patches", &patches)
                .with_strides()
                .output("dx", &dx)
                .with_strides()
                .uint("tap_pitch", patches.strides[0])
                .uint("accumulate", 1)
                .run_threads(dx.numel())
        })
    }
}
