//! Gathers the patches of a chunk, and spreads their gradients.

use crate::Result;
use crate::accel::DType;
use crate::accel::gpu::convolution::{Chunk, Patcher};
use crate::accel::gpu::frame::{Frame, shape_of};
use crate::accel::gpu_scratch::WGPU_PATCH_VALUES;
use crate::accel::wgpu::operand::Operand;
use crate::accel::wgpu::sliding::within;
use crate::accel::wgpu::source::shader;
use crate::accel::wgpu::{Wgpu, WgpuBuffer};

/// The taps that one thread of `unfold` copies.
const PIECE: usize = 16;

/// The patches of some of a chunk's windows, `[taps, images, channels, rows, columns]`.
fn patches_of(chunk: &Chunk<WgpuBuffer>, frame: &Frame) -> Operand {
    let [images, channels, rows, columns] = shape_of(&chunk.frame.windows);
    let (taps, windows) = (chunk.geometry.taps(), images * rows * columns);
    let all = Operand {
        shape: [taps, images, channels, rows, columns][..].into(),
        strides: [windows, rows * columns, taps * windows, columns, 1][..].into(),
        ..chunk.patches.clone()
    };
    let ranges = within(&frame.windows, &chunk.frame.windows);
    (1..).zip(&ranges).fold(all, |part, (dim, range)| part.narrow(dim, range))
}

impl Patcher for Wgpu {
    const ALIGNMENT: usize = 1;

    fn most_values(&self) -> usize {
        WGPU_PATCH_VALUES.min(self.window_bytes() / size_of::<f32>())
    }

    fn factor_dtype(_: DType, _: DType) -> DType {
        DType::F32
    }

    fn unfold(&self, chunk: &Chunk<WgpuBuffer>, x: &Operand) -> Result<()> {
        let cut = |frame: &Frame| [x.part(&frame.places), patches_of(chunk, frame)];
        chunk.frame.share_windows(self, cut, |frame, [x, patches]| {
            let mut shape = shape_of(&frame.windows);
            shape[0] *= chunk.geometry.taps().div_ceil(PIECE);
            (frame.kernel(self, shader!("convolution"), "unfold", &shape))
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

    fn fold(&self, chunk: &Chunk<WgpuBuffer>, dx: &Operand) -> Result<()> {
        let cut = |frame: &Frame| [dx.part(&frame.places), patches_of(chunk, frame)];
        chunk.frame.share_places(self, cut, |frame, [dx, patches]| {
            (frame.kernel(self, shader!("convolution"), "fold", &dx.shape))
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
