//! Trains a [`Net`] on a layout, and compares all that comes of it with one plain rank.

use gradmesh::nn::Param;
use gradmesh::optim::{AdamW, Sgd};
use gradmesh::parallel::{DataParallel, clip_grad_norm};
use gradmesh::{IGNORED_TARGET, Result, Tensor};

use super::layout::{Layout, Rank};
use super::net::{Net, NetShape};
use crate::support::assert_close;

const TOLERANCE: f32 = 2e-5;

/// One call's worth of a batch.
#[derive(Clone, Copy, Debug, Default)]
pub struct MicroBatch {
    pub tokens: usize,
    /// Whether every target is ignored.
    pub masked: bool,
    /// As for [`Net::skip`].
    pub skipped: u32,
}

impl MicroBatch {
    /// For a rank that has run out. It uses no block, or it would give unused ones a gradient.
    const NOTHING: Self = Self { tokens: 0, masked: false, skipped: u32::MAX };

    pub fn of(tokens: usize) -> Self {
        Self { tokens, ..Self::default() }
    }

    pub fn skipping(self, skipped: u32) -> Self {
        Self { skipped, ..self }
    }
}

/// How a rank gets through its micro-batches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Accumulation {
    EachInTurn,
    /// As above, reducing only in the last backward.
    Deferred,
    OneBackward,
    /// Every forward, and then a backward for each.
    ForwardsFirst,
}

#[derive(Clone, Debug)]
pub struct Training {
    pub net: NetShape,
    /// Each step's micro-batches, which are dealt to the ranks.
    pub steps: Vec<Vec<MicroBatch>>,
    pub accumulation: Accumulation,
    pub clip: f32,
    /// Beginnings of parameters' names.
    pub frozen: Vec<&'static str>,
    pub adam: bool,
}

/// Named values: each step's loss, norm and gradients, and the first and last parameters.
#[derive(Debug, Default, PartialEq)]
pub struct Outcome(Vec<(String, Vec<f32>)>);

impl Outcome {
    pub fn get(&self, name: &str) -> Option<&[f32]> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, values)| &values[..])
    }

    fn add_values(&mut self, when: &str, params: &[(String, Param)]) -> Result<()> {
        for (name, param) in params {
            self.0.push((format!("{when} {name}"), param.full_value()?.to_vec()?));
        }
        Ok(())
    }

    fn names(&self) -> Vec<&str> {
        self.0.iter().map(|(name, _)| &name[..]).collect()
    }
}

impl Training {
    /// Three steps, each with micro-batches like `batch`.
    pub fn on(batch: impl IntoIterator<Item = MicroBatch>) -> Self {
        Self {
            net: NetShape::default(),
            steps: vec![Vec::from_iter(batch); 3],
            accumulation: Accumulation::EachInTurn,
            clip: f32::INFINITY,
            frozen: Vec::new(),
            adam: false,
        }
    }

    /// Checks every layout, and returns the reference's outcome.
    pub fn check_all(&self) -> Outcome {
        self.check(&Layout::all())
    }

    pub fn check(&self, layouts: &[Layout]) -> Outcome {
        let plain = Self { accumulation: Accumulation::EachInTurn, ..self.clone() };
        let reference = Layout::REFERENCE.run(|rank| plain.train(rank)).remove(0);
        for layout in layouts {
            let outcomes = layout.run(|rank| self.train(rank));
            assert_eq!(outcomes[0].names(), reference.names());
            for ((name, found), (_, expected)) in outcomes[0].0.iter().zip(&reference.0) {
                assert_close(name, found, expected, TOLERANCE);
            }
            assert!(
                outcomes.iter().all(|outcome| *outcome == outcomes[0]),
                "the ranks' bits differ"
            );
        }
        reference
    }

    fn train(&self, rank: &Rank) -> Result<Outcome> {
        let net = Net::new(rank.device(), &self.net);
        let wrapping = rank.wrap(&net.model)?;
        let (named, params) = (net.model.named_parameters(), net.model.parameters());
        for (name, param) in &named {
            param.set_trainable(!self.frozen.iter().any(|start| name.starts_with(start)));
        }
        let mut sgd = Sgd::new(params.clone(), 0.1).momentum(0.9).weight_decay(0.1);
        // A large eps, since Adam would otherwise magnify the rounding of tiny gradients.
        let mut adam = AdamW::new(params.clone(), 0.01).eps(1e-3);

        let mut outcome = Outcome::default();
        outcome.add_values("first", &named)?;
        for step in 0..self.steps.len() {
            let loss = self.accumulate(rank, &net, wrapping.as_ref(), step)?;
            outcome.0.push((format!("loss {step}"), vec![rank.sum_over_shares(loss)?]));
            for (name, param) in &named {
                if let Some(gradient) = param.full_grad()? {
                    outcome.0.push((format!("gradient {step} {name}"), gradient.to_vec()?));
                }
            }
            outcome.0.push((format!("norm {step}"), vec![clip_grad_norm(&params, self.clip)?]));
            if self.adam { adam.step() } else { sgd.step() }?;
            sgd.zero_grad();
        }
        outcome.add_values("last", &named)?;
        Ok(outcome)
    }

    /// Leaves the step's gradients in the parameters, and returns this rank's part of its loss.
    fn accumulate(
        &self,
        rank: &Rank,
        net: &Net,
        wrapping: Option<&DataParallel>,
        step: usize,
    ) -> Result<f32> {
        let batch = &self.steps[step];
        let targets: usize = batch
            .iter()
            .filter(|micro_batch| !micro_batch.masked)
            .map(|micro_batch| micro_batch.tokens)
            .sum();
        let seeded: Vec<(MicroBatch, usize)> = batch.iter().copied().zip(3 * step..).collect();
        let turns = rank.dealt(&seeded);
        let (mut total, mut waiting) = (0.0, Vec::new());
        for (turn, dealt) in turns.iter().enumerate() {
            let (micro_batch, seed) = dealt.copied().unwrap_or((MicroBatch::NOTHING, 0));
            let loss =
                self.loss_sum(rank, net, micro_batch, seed)?.scale(1.0 / targets.max(1) as f32)?;
            total += loss.item()?;
            if let (Accumulation::Deferred, Some(wrapping)) = (self.accumulation, wrapping) {
                wrapping.defer_reduction(turn + 1 < turns.len());
            }
            match self.accumulation {
                Accumulation::EachInTurn | Accumulation::Deferred => rank.backward(&loss)?,
                Accumulation::OneBackward | Accumulation::ForwardsFirst => waiting.push(loss),
            }
        }
        if self.accumulation == Accumulation::OneBackward {
            waiting = vec![Tensor::stack(&waiting, 0)?.sum()?];
        }
        waiting.iter().try_for_each(|loss| rank.backward(loss))?;
        Ok(total)
    }

    fn loss_sum(
        &self,
        rank: &Rank,
        net: &Net,
        micro_batch: MicroBatch,
        seed: usize,
    ) -> Result<Tensor> {
        let id = |place: usize| ((seed + place * (place + 1) / 2) % self.net.vocabulary) as u32;
        let ids: Vec<u32> = (0..micro_batch.tokens).map(id).collect();
        let target = |place| if micro_batch.masked { IGNORED_TARGET } else { id(place + 1) };
        let targets: Vec<u32> = (0..micro_batch.tokens).map(target).collect();
        net.skip(micro_batch.skipped);
        let logits =
            net.model.forward(&Tensor::from_ids(rank.device(), &ids, &[micro_batch.tokens])?)?;
        logits
            .cross_entropy_each(&Tensor::from_ids(rank.device(), &targets, &[micro_batch.tokens])?)?
            .sum()
    }
}
