//! One training step.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::batches::{Batch, Batches};
use super::evaluation::Evaluation;
use super::layout::Layout;
use super::position::Position;
use super::settings::Settings;
use crate::models::any::Model;
use crate::nn::Param;
use crate::optim::AdamW;
use crate::parallel::{DataParallel, DeviceMesh, clip_grad_norm};
use crate::{Result, Tensor};

/// A line of `metrics.jsonl`. JSON has no NaN or infinity, so those are written as null.
#[derive(Clone, Debug, Serialize)]
pub(super) struct StepReport {
    pub step: u64,
    pub loss: f32,
    pub grad_norm: f32,
    pub lr: f64,
    pub tokens: usize,
    pub step_seconds: f64,
    pub peak_bytes: u64,
    /// The most that any rank's pool holds, if one tells.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_bytes: Option<u64>,
    /// What the largest rank sent, if its transport counts that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub comm_bytes: Option<u64>,
    /// The gradient was not finite, so nothing changed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skipped: bool,
    /// How long training stood still for checkpoints after this step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint_seconds: Option<f64>,
    #[serde(flatten)]
    pub evaluation: Option<Evaluation>,
}

pub(super) struct Stepper<'a> {
    pub mesh: &'a DeviceMesh,
    pub layout: Layout,
    pub settings: &'a Settings,
    pub batches: &'a Batches,
    pub model: &'a Model,
    /// The trainable parameters.
    pub params: Vec<Param>,
    pub optimizer: AdamW,
    /// The wrapping, if its reductions are to wait for the last micro-batch.
    pub deferring: Option<DataParallel>,
    /// The time that this rank computed in each step that was asked to measure it.
    pub busy_times: Vec<Duration>,
}

impl<'a> Stepper<'a> {
    /// Spreads `model` over `mesh`.
    pub fn new(
        mesh: &'a DeviceMesh,
        layout: Layout,
        settings: &'a Settings,
        batches: &'a Batches,
        model: &'a Model,
    ) -> Result<Self> {
        let deferring = Some(layout.apply(mesh, model)?).filter(|_| layout.holds_whole_gradients());
        let params = Vec::from_iter(model.trained().into_iter().map(|(_, own)| own));
        let (optimizer, busy_times) = (settings.optimizer(&params), Vec::new());
        Ok(Self {
            mesh,
            layout,
            settings,
            batches,
            model,
            params,
            optimizer,
            deferring,
            busy_times,
        })
    }

    /// Takes the step after `position`. Every rank gets the same report, but for the time.
    pub fn take(&mut self, position: Position, measures_busy: bool) -> Result<StepReport> {
        let (started, step) = (Instant::now(), position.step + 1);
        let sent_before = self.mesh.world().bytes_sent();
        let batch = self.batches.batch(position.samples, self.settings.batch_size)?;
        let pass = || self.accumulate_gradients(step, &batch);
        let own_loss = if measures_busy {
            let (loss, busy) = self.mesh.busy_time(pass)?;
            self.busy_times.push(busy);
            loss
        } else {
            pass()?
        };
        let grad_norm = clip_grad_norm(&self.params, self.settings.clip)?;
        let factor = self.settings.schedule().factor(step);
        self.optimizer.set_rate_factor(factor);
        self.optimizer.step()?;
        self.optimizer.zero_grad();

        // Reading the loss waits for the device, and so for the whole step.
        let own_loss = f64::from(own_loss.item()?);
        let counts = self.layout.is_tp_rank_0(self.mesh.rank());
        let sent =
            self.mesh.world().bytes_sent().zip(sent_before).map(|(now, before)| now - before);
        let memory = self.mesh.device().memory();
        let own = [
            if counts { own_loss } else { 0.0 },
            memory.peak_bytes as f64,
            sent.unwrap_or(0) as f64,
            memory.held_bytes.unwrap_or(0) as f64,
        ];
        let all = self.mesh.world().exchange(bytemuck::bytes_of(&own))?;
        let all: Vec<[f64; 4]> = all.iter().map(|own| bytemuck::pod_read_unaligned(own)).collect();
        let (loss, peak_bytes) =
            all.iter().fold((0.0, 0), |(loss, peak), own| (loss + own[0], peak.max(own[1] as u64)));
        Ok(StepReport {
            step,
            loss: loss as f32,
            grad_norm,
            lr: self.settings.lr * factor,
            tokens: batch.size.targets,
            step_seconds: started.elapsed().as_secs_f64(),
            peak_bytes,
            held_bytes: all.iter().map(|own| own[3] as u64).max().filter(|&bytes| bytes > 0),
            comm_bytes: sent.map(|_| all[self.layout.largest_rank(&self.batches.shares)][2] as u64),
            skipped: !grad_norm.is_finite(),
            checkpoint_seconds: None,
            evaluation: None,
        })
    }

    /// Better shares, going by each rank's quickest measured step. Every rank calls it.
    pub fn hint(&self) -> Result<Option<String>> {
        let own = self.busy_times.iter().min().copied().unwrap_or_default().as_nanos() as u64;
        let mut busy = vec![Duration::ZERO; self.batches.shares.count()];
        for (rank, theirs) in self.mesh.world().exchange(&own.to_le_bytes())?.iter().enumerate() {
            let slowest = &mut busy[self.layout.share_of(rank).0];
            *slowest = Duration::from_nanos(bytemuck::pod_read_unaligned(theirs)).max(*slowest);
        }
        Ok(self.batches.shares.hint(&busy))
    }

    /// Returns this rank's part of the batch's mean loss.
    fn accumulate_gradients(&self, step: u64, batch: &Batch) -> Result<Tensor> {
        let (device, count) = (self.mesh.device(), self.batches.micro_batch_count());
        let mut total = Tensor::zeros(device, &[])?;
        for index in 0..count {
            if let Some(wrapping) = &self.deferring {
                wrapping.defer_reduction(index + 1 < count);
            }
            let micro_batch = self.batches.micro_batch(device, batch, index)?;
            device.start_batch(step, micro_batch.first_sample);
            let (loss, _) = micro_batch.loss_sum(self.model)?;
            let loss = loss.scale((batch.size.targets as f64).recip() as f32)?;
            loss.backward()?;
            total = total.add(&loss.detach())?;
        }
        Ok(total)
    }
}
