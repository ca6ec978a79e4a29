//! Finds the blocks that a graph repeats, such as a model's layers.

use std::collections::HashMap;
use std::ops::Range;

use super::Operation;

/// Consecutive numbered siblings that do the same arithmetic. One is drawn for all.
pub(super) struct Fold {
    /// Each block's operations.
    pub blocks: Vec<Range<usize>>,
    /// The one that is drawn. At either end, FSDP gathers less.
    pub shown: usize,
    pub title: String,
}

/// `model.layers.3.mlp` gives `model.layers.`, `3` and `.mlp`.
pub(super) fn split_at_number(module: &str) -> Option<(&str, &str, &str)> {
    let mut start = 0;
    for part in module.split('.') {
        if !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()) {
            return Some((&module[..start], part, &module[start + part.len()..]));
        }
        start += part.len() + 1;
    }
    None
}

fn within_block(operation: &Operation) -> &str {
    split_at_number(&operation.module).map_or("", |(_, _, rest)| rest)
}

pub(super) fn folds(operations: &[Operation]) -> Vec<Fold> {
    let block_of = |index: usize| {
        let operation = &operations[index];
        split_at_number(&operation.module)
            .map(|(parent, number, _)| (operation.pass_id(), parent, number))
    };
    let indices = Vec::from_iter(0..operations.len());
    let runs = indices.chunk_by(|&a, &b| block_of(a) == block_of(b));
    let runs = Vec::from_iter(runs.map(|run| run[0]..run[0] + run.len()));
    let arithmetic = |block: &Range<usize>| {
        let heavy = operations[block.clone()].iter().filter(|operation| operation.flops > 0.0);
        Vec::from_iter(heavy.map(|operation| {
            (within_block(operation), operation.name, operation.flops, &operation.outputs[0].shape)
        }))
    };
    let are_alike = |a: &Range<usize>, b: &Range<usize>| {
        let siblings =
            block_of(a.start).zip(block_of(b.start)).is_some_and(|(a, b)| (a.0, a.1) == (b.0, b.1));
        siblings && !arithmetic(a).is_empty() && arithmetic(a) == arithmetic(b)
    };
    let fold = |blocks: &[Range<usize>]| {
        let (shown, count) = ((blocks.len() - 1) / 2, blocks.len());
        let [(_, parent, first), (.., middle), (.., last)] =
            [0, shown, count - 1].map(|block| block_of(blocks[block].start)).map(Option::unwrap);
        let title = format!("{count} × {parent}{first} to {last} (number {middle} shown)");
        Fold { blocks: blocks.into(), shown, title }
    };
    runs.chunk_by(are_alike).filter(|blocks| blocks.len() > 1).map(fold).collect()
}

impl Fold {
    pub fn span(&self) -> Range<usize> {
        self.blocks[0].start..self.blocks[self.blocks.len() - 1].end
    }

    /// For each operation of any block, the one in its place in the drawn block, if there is one.
    pub fn counterparts(&self, operations: &[Operation]) -> HashMap<usize, usize> {
        let places = |block: &Range<usize>| {
            let mut counts = HashMap::new();
            Vec::from_iter(block.clone().map(|index| {
                let kind = (within_block(&operations[index]), operations[index].name);
                let count = counts.entry(kind).and_modify(|count| *count += 1).or_insert(0);
                ((kind, *count), index)
            }))
        };
        let drawn: HashMap<_, _> = places(&self.blocks[self.shown]).into_iter().collect();
        let all = self.blocks.iter().flat_map(places);
        all.filter_map(|(place, index)| Some((index, *drawn.get(&place)?))).collect()
    }
}
