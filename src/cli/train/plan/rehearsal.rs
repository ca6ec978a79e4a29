//! Sets up one rank of a run on a mesh that holds only shapes.

use crate::Result;
use crate::accel::{Footprint, Trace};
use crate::cli::train::batches::{Batches, MOST_TOKENS};
use crate::cli::train::layout::Layout;
use crate::cli::train::settings::Settings;
use crate::cli::train::shares::Shares;
use crate::cli::train::step::Stepper;
use crate::data::{Dataset, Subset};
use crate::models::any::Config;
use crate::parallel::DeviceMesh;

/// All that decides a rank's memory, traffic and arithmetic.
#[derive(Clone)]
pub(super) struct Rehearsal {
    pub config: Config,
    /// Whether the model's matrices are bf16 in their files.
    pub is_bf16: bool,
    pub settings: Settings,
    pub layout: Layout,
    /// `None` for the largest.
    pub rank: Option<usize>,
    pub footprint: Footprint,
    pub unlike_devices: bool,
}

impl Rehearsal {
    pub fn shares(&self) -> Shares {
        self.settings.shares_among(self.layout.share_of(0).1)
    }

    /// The largest micro-batch that is of any use, and allowed.
    pub fn largest_micro_batch(&self) -> usize {
        self.shares().largest().min(MOST_TOKENS / self.settings.seq_len.max(1))
    }

    pub fn rank(&self) -> usize {
        self.rank.unwrap_or_else(|| self.layout.largest_rank(&self.shares()))
    }

    /// Gives `work` the stepper, its device, and how many micro-batches each of its own stands for.
    /// Those are all 1 unless it is `abridged`.
    pub fn run<T>(
        &self,
        abridged: bool,
        work: impl FnOnce(&mut Stepper, &Trace, Vec<u64>) -> Result<T>,
    ) -> Result<T> {
        let Self { config, settings, layout, footprint, .. } = self;
        let mut trace = Trace::new(footprint.rounding());
        trace.prefers_large_calls = footprint.is_cuda();
        let mesh =
            DeviceMesh::fake(trace.clone(), self.rank(), &layout.axes(), self.unlike_devices)?;
        let model = config.build(mesh.device())?;
        if self.is_bf16 {
            model.assume_bf16_file();
        }
        model.adapt(settings.lora.as_ref())?;
        let blank = Subset::whole(Dataset::Blank(settings.seq_len));
        let mut batches = Batches::new(blank, settings, layout.share_of(mesh.rank()))?;
        let repeats =
            if abridged { batches.abridge() } else { vec![1; batches.micro_batch_count()] };
        work(&mut Stepper::new(&mesh, *layout, settings, &batches, &model)?, &trace, repeats)
    }
}
