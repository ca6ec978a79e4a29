//! Which stage has each block and each parameter of a model.

use std::collections::{BTreeSet, HashMap};

use crate::error::ensure;
use crate::nn::{Embedding, Entry, Layer, Param};
use crate::parallel::selection::Selector;
use crate::tensor::chunk_sizes;
use crate::{Error, Result};

pub(super) struct Block {
    pub name: String,
    pub layer: Layer,
    pub stage: usize,
    /// The stage that goes on from its output.
    pub next_stage: usize,
}

pub(super) struct Partition {
    pub blocks: Vec<Block>,
    /// By each parameter's id, the stages that use it.
    users: HashMap<*const (), BTreeSet<usize>>,
    stages: usize,
}

impl Partition {
    /// `counts` has the blocks of each of the `stages`, or is empty for an even cut.
    pub fn new(
        model: &Layer,
        selectors: &[Selector],
        counts: &[usize],
        stages: usize,
    ) -> Result<Self> {
        let named = outermost_blocks(model, selectors)?;
        let counts = checked_counts(counts, named.len(), stages)?;
        let stage_of_each =
            counts.iter().enumerate().flat_map(|(stage, &count)| std::iter::repeat_n(stage, count));
        let block = |((name, layer), stage)| Block { name, layer, stage, next_stage: stage };
        let mut blocks = Vec::from_iter(named.into_iter().zip(stage_of_each).map(block));
        if let Some(last) = blocks.last_mut() {
            last.next_stage = stages - 1;
        }

        // What lies between two blocks belongs to the earlier one's stage.
        let mut users: HashMap<_, BTreeSet<usize>> = HashMap::new();
        let (mut upcoming, mut latest) = (blocks.iter().peekable(), None);
        model.walk("", &mut |name, entry| match entry {
            Entry::Layer(_) => latest = upcoming.next_if(|block| block.name == name).or(latest),
            Entry::Param(param) => {
                let stage = match latest {
                    None => 0,
                    Some(block) if is_inside(name, &block.name) => block.stage,
                    Some(block) => block.next_stage,
                };
                users.entry(param.id()).or_default().insert(stage);
            }
        });
        Ok(Self { blocks, users, stages })
    }

    /// The stages that store `param`. A scalar has no empty form, so all store it.
    pub fn holders(&self, param: &Param) -> Vec<usize> {
        match self.users.get(&param.id()) {
            Some(users) if !param.shape().is_empty() => users.iter().copied().collect(),
            _ => (0..self.stages).collect(),
        }
    }
}

/// The names of the blocks that a pipeline with these `patterns` would find in `model`.
pub(crate) fn pipeline_blocks(model: &Layer, patterns: &[String]) -> Vec<String> {
    let selectors = Vec::from_iter(patterns.iter().cloned().map(Selector::Name));
    outermost_blocks(model, &selectors).into_iter().flatten().map(|(name, _)| name).collect()
}

fn is_inside(name: &str, layer: &str) -> bool {
    name.strip_prefix(layer).is_some_and(|rest| rest.starts_with('.'))
}

/// An embedding can be a unit of FSDP, but its input is ids, from which no stage can go on.
fn outermost_blocks(model: &Layer, selectors: &[Selector]) -> Result<Vec<(String, Layer)>> {
    let mut blocks: Vec<(String, Layer)> = Vec::new();
    model.walk("", &mut |name, entry| {
        if let Entry::Layer(layer) = entry
            && selectors.iter().any(|selector| selector.matches(name, layer))
            && layer.downcast::<Embedding>().is_none()
            && !blocks.last().is_some_and(|(outer, _)| is_inside(name, outer))
        {
            blocks.push((name.into(), layer.clone()));
        }
    });
    ensure!(!blocks.is_empty(), "Pipeline", "it has no blocks to cut between; name the model's");
    let mut first_names = HashMap::new();
    for (name, layer) in &blocks {
        let first = first_names.entry(layer.id()).or_insert(name);
        ensure!(
            *first == name,
            "Pipeline",
            "the blocks `{first}` and `{name}` are one layer; make two that share their parameters"
        );
    }
    Ok(blocks)
}

fn checked_counts(counts: &[usize], blocks: usize, stages: usize) -> Result<Vec<usize>> {
    if counts.is_empty() {
        return Ok(chunk_sizes(blocks, stages));
    }
    let total = counts.iter().copied().fold(0, usize::saturating_add);
    if (counts.len(), total) != (stages, blocks) {
        return Err(Error::Input(format!(
            "the pipeline's stages are {counts:?}; give {stages} counts that add up to the model's \
             {blocks} blocks"
        )));
    }
    Ok(counts.into())
}
