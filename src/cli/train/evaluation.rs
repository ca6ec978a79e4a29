//! The model's loss on data that it does not train on.

use serde::Serialize;

use super::batches::Batches;
use super::step::Stepper;
use crate::data::Sample;
use crate::{Result, Tensor, no_grad};

/// Over all the targets of the evaluation data.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Evaluation {
    pub eval_loss: f32,
    /// From 0 to 1, for a classifier.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_accuracy: Option<f64>,
}

impl Stepper<'_> {
    /// Every rank calls it, and gets the same.
    pub fn evaluate(&self, batches: &Batches) -> Result<Evaluation> {
        self.model.layer.eval();
        let own = no_grad(|| self.own_sums(batches));
        self.model.layer.train();
        let (own, targets) = own?;
        let own = if self.layout.is_tp_rank_0(self.mesh.rank()) { own } else { [0.0; 2] };
        let all = self.mesh.world().exchange(bytemuck::bytes_of(&own))?;
        let all =
            Vec::from_iter(all.iter().map(|own| bytemuck::pod_read_unaligned::<[f64; 2]>(own)));
        let [loss, right] =
            [0, 1].map(|at| all.iter().map(|own| own[at]).sum::<f64>() / targets as f64);
        Ok(Evaluation {
            eval_loss: loss as f32,
            eval_accuracy: self.model.language().is_none().then_some(right),
        })
    }

    /// This rank's loss and count of right answers, and the count of all ranks' targets.
    fn own_sums(&self, batches: &Batches) -> Result<([f64; 2], usize)> {
        let (mut sums, mut all_targets) = ([0.0; 2], 0);
        let (count, batch_size) = (batches.samples.len, self.settings.batch_size);
        for first in (0..count).step_by(batch_size) {
            let batch = batches.batch(first as u64, batch_size.min(count - first))?;
            all_targets += batch.size.targets;
            for index in 0..batches.micro_batch_count() {
                let micro_batch = batches.micro_batch(self.mesh.device(), &batch, index)?;
                let (loss, scores) = micro_batch.loss_sum(self.model)?;
                let chosen =
                    scores.as_ref().map(likeliest_classes).transpose()?.unwrap_or_default();
                let is_right = |(sample, class): &(&Sample, usize)| matches!(sample, Sample::Image { label, .. } if usize::from(*label) == *class);
                sums[0] += f64::from(loss.item()?);
                sums[1] += micro_batch.samples.iter().zip(chosen).filter(is_right).count() as f64;
            }
        }
        Ok((sums, all_targets))
    }
}

/// For each row of `scores`. Of equals, the first.
pub(super) fn likeliest_classes(scores: &Tensor) -> Result<Vec<usize>> {
    let best = |row: &[f32]| {
        (0..row.len()).fold(0, |best, at| if row[at] > row[best] { at } else { best })
    };
    Ok(scores.to_vec()?.chunks(scores.shape()[1]).map(best).collect())
}
