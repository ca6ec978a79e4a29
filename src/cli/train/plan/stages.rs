//! Cuts a model's layers into a pipeline's stages.

use super::step_model::{StepModel, layer_ranges};
use super::workload::StageWork;

/// Halving a range so often leaves a millionth of it.
const BISECTIONS: usize = 20;

/// By how many bytes a dry run of a stage exceeded the model's estimate.
#[derive(Clone, Copy)]
pub(super) struct Excess {
    pub stage: usize,
    /// In a micro-batch of that dry run.
    pub samples: usize,
    pub bytes: f64,
}

/// Chooses cuts for a model whose memory is known to be low by `excesses`.
pub(super) struct Cutter<'a> {
    pub model: StepModel<'a>,
    pub excesses: &'a [Excess],
}

impl Cutter<'_> {
    /// The share of its memory that the fullest rank of `stage` takes, and that rank's place among
    /// the stage's workers.
    pub fn fullest(&self, stage: usize, work: &StageWork) -> (f64, usize) {
        let workers = self.model.placement.stages[stage].workers.iter().enumerate();
        let loads = workers.map(|(index, worker)| {
            let samples = self.model.samples_at_once(worker) as f64;
            // A smaller micro-batch gets the benefit of the doubt, until its own dry run.
            let scaled = |excess: &Excess| match excess.samples {
                0 => excess.bytes,
                tried => excess.bytes * (samples / tried as f64).min(1.0),
            };
            let excesses = self.excesses.iter().filter(|excess| excess.stage == stage);
            let bytes = self.model.least_bytes(stage, work, worker)
                + excesses.map(scaled).fold(0.0, f64::max);
            (bytes / worker.hardware.memory as f64, index)
        });
        loads.fold((0.0, 0), |fullest, load| if load.0 > fullest.0 { load } else { fullest })
    }

    fn has_room(&self, stage: usize, work: &StageWork) -> bool {
        self.fullest(stage, work).0 <= 1.0
    }

    pub fn fits(&self, cut: &[usize]) -> bool {
        let mut stages = layer_ranges(cut).enumerate();
        stages.all(|(stage, layers)| self.has_room(stage, &self.model.work(stage, layers)))
    }

    /// Of the cuts that fit, one whose slowest stage is the fastest.
    pub fn balanced(&self) -> Option<Vec<usize>> {
        self.minimising(|stage, work| match self.has_room(stage, work) {
            true => self.model.busy_seconds(stage, work),
            false => f64::INFINITY,
        })
    }

    /// The cut that comes nearest to fitting.
    pub fn least_full(&self) -> Option<Vec<usize>> {
        self.minimising(|stage, work| self.fullest(stage, work).0)
    }

    /// Moves layers between neighbours while that shortens the whole step. With few micro-batches,
    /// the sum of the stages' times counts as well as the slowest.
    pub fn refined(&self, mut cut: Vec<usize>) -> Vec<usize> {
        let mut seconds = self.model.seconds(&cut);
        let mut has_improved = true;
        while std::mem::take(&mut has_improved) {
            for (from, to) in (1..cut.len()).flat_map(|next| [(next - 1, next), (next, next - 1)]) {
                let Some(fewer) = cut[from].checked_sub(1) else { continue };
                let mut moved = cut.clone();
                (moved[from], moved[to]) = (fewer, cut[to] + 1);
                let then = if self.fits(&moved) { self.model.seconds(&moved) } else { seconds };
                if then < seconds * 0.999 {
                    (cut, seconds, has_improved) = (moved, then, true);
                }
            }
        }
        cut
    }

    /// The cut with the least largest `cost` of a stage, which must grow with the stage's layers.
    fn minimising(&self, cost: impl Fn(usize, &StageWork) -> f64) -> Option<Vec<usize>> {
        let (mut best, mut high) = self.filled_up_to(f64::MAX, &cost)?;
        let mut low = 0.0;
        for _ in 0..if best.len() > 1 { BISECTIONS } else { 0 } {
            match self.filled_up_to((low + high) / 2.0, &cost) {
                Some(better) => (best, high) = better,
                None => low = (low + high) / 2.0,
            }
        }
        Some(best)
    }

    /// Gives each stage the layers that keep its `cost` within `limit`. The last goes first, since
    /// it holds the fewest micro-batches. Returns the cut and its largest cost, if no layer is left.
    fn filled_up_to(
        &self,
        limit: f64,
        cost: impl Fn(usize, &StageWork) -> f64,
    ) -> Option<(Vec<usize>, f64)> {
        let mut cut = vec![0; self.model.layout.pp];
        let (mut left, mut largest) = (self.model.workload.layers(), 0.0f64);
        for stage in (0..cut.len()).rev() {
            // The first stage must take all that are left.
            let taken = if stage == 0 { left } else { 0 };
            let mut work = self.model.work(stage, 0..taken);
            (cut[stage], left) = (taken, left - taken);
            largest = largest.max(Some(cost(stage, &work)).filter(|&cost| cost <= limit)?);
            while left > 0 {
                let more = self.model.workload.with_layer(work, left - 1);
                let then = cost(stage, &more);
                if then > limit {
                    break;
                }
                (work, largest, left) = (more, largest.max(then), left - 1);
                cut[stage] += 1;
            }
        }
        Some((cut, largest))
    }
}
