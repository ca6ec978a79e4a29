//! Combines the ranks' figures for a step or an evaluation, in one exchange.

use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable};

use super::report::Metrics;
use crate::parallel::Axis;
use crate::{Device, Result};

/// The figures that every objective has.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ScalarTotals {
    /// These two are summed over the ranks.
    pub loss: f64,
    pub input_tokens: u64,
    /// Each of these three is the largest of any rank.
    pub peak_bytes: u64,
    pub held_bytes: u64,
    pub sent_bytes: u64,
}

#[derive(Default)]
pub(super) struct RankTotals {
    pub scalars: ScalarTotals,
    /// Summed over the ranks.
    pub metrics: Metrics,
}

impl RankTotals {
    /// Every rank calls it, and gets the same.
    pub fn over_ranks(&self, world: &Axis) -> Result<Self> {
        let mut all = Self::default();
        for message in world.exchange(&self.encode())? {
            let Self { scalars, metrics } = Self::decode(&message);
            all.scalars = ScalarTotals {
                loss: all.scalars.loss + scalars.loss,
                input_tokens: all.scalars.input_tokens + scalars.input_tokens,
                peak_bytes: all.scalars.peak_bytes.max(scalars.peak_bytes),
                held_bytes: all.scalars.held_bytes.max(scalars.held_bytes),
                sent_bytes: all.scalars.sent_bytes.max(scalars.sent_bytes),
            };
            for (name, sum) in metrics {
                *all.metrics.entry(name).or_default() += sum;
            }
        }
        Ok(all)
    }

    pub fn count_memory_of(&mut self, device: &Device) {
        let (memory, ScalarTotals { peak_bytes, held_bytes, .. }) =
            (device.memory(), &mut self.scalars);
        *peak_bytes = (memory.peak_bytes as u64).max(*peak_bytes);
        *held_bytes = (memory.held_bytes.unwrap_or(0) as u64).max(*held_bytes);
    }

    /// `None` if the inputs are not ids.
    pub fn input_tokens(&self) -> Option<u64> {
        Some(self.scalars.input_tokens).filter(|&count| count > 0)
    }

    /// The metrics, each divided by the count of `targets`.
    pub fn mean_metrics(&self, targets: usize) -> Metrics {
        let mean = |(name, sum): (&String, &f64)| (name.clone(), sum / targets.max(1) as f64);
        self.metrics.iter().map(mean).collect()
    }

    /// The figures' bytes, and then the metrics as JSON. Those travel as bits, since JSON has no NaN.
    fn encode(&self) -> Vec<u8> {
        let mut message = bytemuck::bytes_of(&self.scalars).to_vec();
        if !self.metrics.is_empty() {
            let bits = self.metrics.iter().map(|(name, sum)| (name, sum.to_bits()));
            message.extend(serde_json::json!(BTreeMap::from_iter(bits)).to_string().bytes());
        }
        message
    }

    fn decode(message: &[u8]) -> Self {
        let Some((scalars, metrics)) = message.split_at_checked(size_of::<ScalarTotals>()) else {
            return Self::default();
        };
        let bits: BTreeMap<String, u64> = match metrics {
            [] => BTreeMap::new(),
            json => serde_json::from_slice(json).unwrap_or_default(),
        };
        Self {
            scalars: bytemuck::pod_read_unaligned(scalars),
            metrics: bits.into_iter().map(|(name, sum)| (name, f64::from_bits(sum))).collect(),
        }
    }
}
