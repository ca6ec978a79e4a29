//! What kernels run on: a card's stream, memory and modules.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};
use std::sync::Arc;

use smallvec::SmallVec;

use super::attention::FusedAttention;
use super::driver::{Context, Stream};
use super::libraries::driver::cuLaunchKernel;
use super::memory::Memory;
use super::modules::{Function, Kernel, Modules};
use super::operand::Argument;
use super::survey::Survey;
use crate::{Error, Result};

/// The [`Kernel`] `name` of `shaders/cuda/file.cu`.
macro_rules! kernel {
    ($file:literal, $name:expr) => {{
        let text =
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/cuda/", $file, ".cu"));
        $crate::accel::cuda::modules::Kernel { file: $file, text, name: $name }
    }};
}
pub(super) use kernel;

/// Queues `name` of `shaders/cuda/file.cu`: `launch!(gpu, "file", "name", grid, arguments…)`.
///
/// The [`Argument`]s have the types of the kernel's parameters, and keep it within its buffers.
macro_rules! launch {
    ($gpu:expr, $file:literal, $name:expr, $grid:expr $(, $argument:expr)* $(,)?) => {{
        let kernel = $crate::accel::cuda::runtime::kernel!($file, $name);
        $gpu.runtime.launch(kernel, $grid, &[$(&$argument),*])
    }};
}
pub(super) use launch;

/// The threads of a block, unless a kernel says otherwise.
pub(super) const BLOCK: usize = 256;
pub(super) const WARP: usize = 32;
/// Many times what fills a card. Beyond it, a thread takes several items.
const MOST_BLOCKS: usize = 1 << 14;

/// The blocks of a launch, and the threads of each. With no blocks, nothing runs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grid {
    pub blocks: [usize; 3],
    pub threads: [usize; 3],
}

impl Grid {
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self { blocks: [blocks, 1, 1], threads: [threads, 1, 1] }
    }

    /// For a kernel that loops with `EACH_ITEM`.
    pub fn items(count: usize) -> Self {
        Self::new(count.div_ceil(BLOCK).min(MOST_BLOCKS), count.next_multiple_of(WARP).min(BLOCK))
    }

    /// For a kernel that loops with `EACH_ROW`, over rows that each take `loads` loads. A block has
    /// at most [`BLOCK`] threads.
    pub fn rows(rows: usize, loads: usize) -> Self {
        let (team, teams) = match loads.div_ceil(4) {
            ..=WARP => (WARP, rows.clamp(1, 4)),
            threads => (threads.next_power_of_two().min(BLOCK), 1),
        };
        Self { blocks: [rows.div_ceil(teams).min(MOST_BLOCKS), 1, 1], threads: [team, teams, 1] }
    }
}

pub(super) struct Runtime {
    pub context: Arc<Context>,
    /// The stream on which it computes.
    pub stream: Arc<Stream>,
    pub memory: Arc<Memory>,
    pub modules: RefCell<Modules>,
    pub fused_attention: FusedAttention,
}

impl Runtime {
    pub fn new(local_rank: usize) -> Result<Self> {
        let chosen = Survey::get().choose(local_rank);
        let (card, nvrtc, architecture) =
            chosen.map_err(|why| Error::Input(format!("cannot use CUDA: {why}")))?;
        let context = Context::new(card.clone())?;
        let stream = Arc::new(Stream::new(&context)?);
        let modules = RefCell::new(Modules::new(&stream, nvrtc, architecture));
        let fused_attention = FusedAttention::new(architecture);
        Ok(Self { memory: Memory::new(&stream)?, context, stream, modules, fused_attention })
    }

    /// See [`launch!`].
    pub fn launch(&self, kernel: Kernel, grid: Grid, arguments: &[&dyn Argument]) -> Result<()> {
        if grid.blocks.contains(&0) {
            return self.context.enter();
        }
        let function = self.modules.borrow_mut().function(kernel)?;
        self.run(function, grid, arguments)
    }

    /// Like [`launch`](Self::launch), for a grid that has blocks.
    pub fn run(&self, function: Function, grid: Grid, arguments: &[&dyn Argument]) -> Result<()> {
        let Function { raw, name, shared_bytes: shared } = function;
        // The driver refuses a size that is too large, so it must not wrap.
        let narrow = |sizes: [usize; 3]| sizes.map(|size| size.try_into().unwrap_or(u32::MAX));
        let ([x, y, z], [width, height, depth]) = (narrow(grid.blocks), narrow(grid.threads));
        let mut pointers: SmallVec<[*mut c_void; 16]> =
            arguments.iter().map(|&argument| from_ref(argument).cast_mut().cast()).collect();
        let (stream, pointers) = (self.stream.raw, pointers.as_mut_ptr());
        // SAFETY: the driver copies the arguments before it returns, and they suit the kernel.
        self.context.call(name, || unsafe {
            cuLaunchKernel(raw, x, y, z, width, height, depth, shared, stream, pointers, null_mut())
        })
    }
}
